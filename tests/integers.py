"""The integer formats in plain NumPy, and their kernels on bare matrices."""

from types import SimpleNamespace

import numpy as np

from roundhouse.runtime.cpu import isa
from roundhouse.runtime.cpu.executor import Executor
from roundhouse.runtime.cpu.graph import Graph
from roundhouse.runtime.cpu.kernel_cache import KernelLibrary
from roundhouse.runtime.cpu.structs import GROUP_WORDS, TURNED, TURNED_OUTPUTS
from roundhouse.weights.bfloat16 import widen
from roundhouse.weights.formats import FORMATS
from roundhouse.weights.memory_map import address
from roundhouse.weights.quantize import NARROW_STARTS

HADAMARD = np.array([[(-1) ** (row & column).bit_count() for column in range(64)] for row in range(64)])


def unrotated(matrix, stored):
    return (matrix.reshape(-1, 64) @ HADAMARD).reshape(matrix.shape) if stored.rotated else matrix


def decoded(packed, stored):
    """[output][input], from [panel][group][bytes]."""
    panels, groups, _ = packed.shape
    lines = packed[..., : stored.value_bytes].reshape(panels, groups, -1, 16, 4).astype(int)
    if stored.bits == 4:
        values = np.array(stored.table)[np.stack([lines & 15, lines >> 4], 3)]
    elif stored.bits == 6:
        threes = [lines[:, :, index::3] for index in range(3)]
        fourth = sum(each >> 6 << 2 * index for index, each in enumerate(threes))
        values = np.stack([*(each & 63 for each in threes), fourth], 3) - 32
    else:
        values = lines - 128
    scales = widen(packed[..., stored.value_bytes :].copy().view(np.uint16)).reshape(panels, -1, 1, 16, 1)
    weights = values.reshape(panels, -1, stored.scaled // 4, 16, 4) * scales
    return unrotated(weights.transpose(0, 3, 1, 2, 4).reshape(16 * panels, -1), stored)


def rounded(x, stored):
    """Activations as a product sees them."""
    groups = unrotated(x.astype(float), stored).reshape(-1, 2, 8, 2, 2)
    peaks = np.maximum(abs(groups).max((1, 2, 3, 4)), abs(groups.sum(4)).max((1, 2, 3)))
    steps = np.maximum(peaks / 127, np.sqrt((groups**2).sum((2, 4)).max((1, 2))) / 179)[:, None] + 1e-30
    return unrotated((np.rint(groups.reshape(-1, 64) / steps) * steps).reshape(x.shape), stored) / 64**stored.rotated


def product(name, packed, x, cache):
    graph, panels, groups, stored = Graph(len(x)), len(packed), -(-x.shape[1] // 64), FORMATS[name].integers
    rows, out = graph.input(x.shape[1]), graph.new(16 * panels, False, 0)
    narrow = graph.interleaved(rows, groups * GROUP_WORDS)
    graph.add("quantize_int8", rows, out=narrow, part=stored.rotated, parts=stored.needs)
    graph.add(f"linear_{name}", narrow, out=out, span=out.width, weight=address(packed))
    graph.need_scratch(groups * stored.unpacked.group_bytes)
    return _run(graph, rows, out, x, cache)


def transposed_product(name, packed, width, x, cache):
    """Of a matrix with so many inputs."""
    graph = Graph(len(x))
    rows, out = graph.input(x.shape[1]), graph.new(-(-width // 64) * 64, False, 0)
    narrow, runs = graph.interleaved(rows, -(-x.shape[1] // 64) * GROUP_WORDS), out.width // 32
    graph.add("quantize_int8", rows, out=narrow, parts=NARROW_STARTS)
    graph.add(f"transposed_{name}", narrow, out=out, repeat=runs, part=runs, span=width, weight=address(packed))
    if FORMATS[name].integers.rotated:
        graph.add("rotate", out, out=out)
    graph.need_scratch(64 * 32 + 2 * TURNED_OUTPUTS // 64 * TURNED.group_bytes // 4)
    return _run(graph, rows, out, x, cache)[:, :width]


def _run(graph, rows, out, x, cache):
    host = SimpleNamespace(cache=cache, cores=2, threads=lambda: 1, report=lambda _: None)
    library = KernelLibrary(isa.choose(), graph.kernels, host)
    graph.finish(library.addresses, out)
    graph.view(rows)[:] = x
    Executor(library, graph).run(len(graph), {"positions": range(len(x)), "picked": []}, 1)
    return graph.view(out)
