"""How close a step comes to what the machine can do, and how its time grows.

python -m benchmarks.limits [SOURCE [BITS]]    with BITS, only one sequence at so many

Each figure is the best of several tries, which alternate with those of its limit.
"""

import itertools
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from benchmarks.quality import open_runner
from roundhouse.core.system import machine
from roundhouse.generation.model_runner import ModelRunner
from roundhouse.runtime.batch import Chunk
from roundhouse.runtime.cache import BLOCK_SIZE
from roundhouse.weights.packed_weights import PackedWeights
from roundhouse.weights.parameters import Linear

_TRIES = 15


def fastest(*works: Callable[[], object], tries: int = _TRIES) -> list[float]:
    def seconds(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return np.min([[seconds(work) for work in works] for _ in range(tries)], axis=0).tolist()


@numba.njit(nogil=True)
def _read(words: np.ndarray) -> int:
    """Four streams at once, which reads faster than one."""
    total, quarter = 0, len(words) // 4
    a, b, c, d = words[:quarter], words[quarter:], words[2 * quarter :], words[3 * quarter :]
    for i in range(quarter):
        total += a[i] + b[i] + c[i] + d[i]
    return total


def decoding(runner: ModelRunner, sequences: int, context: int) -> Callable[[], object]:
    """A step on blocks that are in memory. What they hold makes no difference to its time."""
    count = context // BLOCK_SIZE + 1
    tables = [list(range(index * count, (index + 1) * count)) for index in range(sequences)]
    blocks = [block for table in tables for block in table]
    for start in range(0, len(blocks), 128):
        runner.forward([Chunk([5], 0, [block], 0) for block in blocks[start : start + 128]])
    tokens, states = itertools.count(300), max(1, runner.plan.cache_sizes.states)  # new tokens go to other experts
    return lambda: runner.forward(
        [Chunk([next(tokens)], context, each, 1, state=n % states) for n, each in enumerate(tables)]
    )


def active_bytes(runner: ModelRunner, context: int) -> float:
    """That one token must read: its weights, of the experts only those that it chooses, and its caches."""
    [plan], (experts, chosen) = runner.plan.stages, runner.plan.model.experts
    routed = [each for each in plan.weights() if isinstance(each, Linear) and each.experts]
    every, sparse = (
        PackedWeights(plan.checkpoint, each, plan.segment.quantization).resident for each in (plan.weights(), routed)
    )
    caches = context * plan.unit_bytes.blocks / BLOCK_SIZE + plan.unit_bytes.states
    return every - sparse * (1 - chosen / experts) + caches


def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct", bits: str | None = None) -> None:
    cores, memory = machine.cores(), np.ones(2**26, np.int64)
    with ThreadPoolExecutor(cores) as pool:

        def read() -> object:
            return list(pool.map(_read, np.array_split(memory, cores)))

        for quantization in [f"i{bits}"] if bits else ["i4", "i8"]:
            runner = open_runner(source, f"cpu fp32{quantization}", 2**32)
            [plan], size = runner.plan.stages, active_bytes(runner, 128)
            step, reading = fastest(decoding(runner, 1, 128), read, tries=4 * _TRIES)
            bandwidth = memory.nbytes / reading
            print(
                f"{quantization}, one sequence: {1 / step:.1f} tokens a second, {size / step / 1e9:.1f} GB/s, "
                f"{size / step / bandwidth:.0%} of the {bandwidth / 1e9:.1f} at which the cores read memory"
            )
    if bits:
        return
    contexts = (128, 1000, 2000, 4000, 8000)
    for context, step in zip(
        contexts, steps := fastest(*(decoding(runner, 1, each) for each in contexts)), strict=True
    ):
        least = steps[0] + (context - contexts[0]) * plan.unit_bytes.blocks / BLOCK_SIZE / bandwidth
        print(f"context {context}: {1e3 * step:.1f} ms a token; {1e3 * least:.1f} if attention only had to read")
    crowds = (1, 4, 16, 64, 160)
    for count, step in zip(crowds, fastest(*(decoding(runner, each, 128) for each in crowds), tries=6), strict=True):
        print(f"{count} sequences: {1e3 * step / count:.2f} ms a token, {count / step:.0f} a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
