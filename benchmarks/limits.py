"""How close a step comes to what the machine can do, and how its time grows.

python -m benchmarks.limits [SOURCE [BITS]]    with BITS, only one sequence and a prompt at so many

Each figure is the median of several tries, which alternate with those of its limit.
"""

import ctypes
import itertools
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from llvmlite import binding as llvm

from benchmarks.quality import open_runner
from roundhouse.core.system import machine
from roundhouse.generation.model_runner import ModelRunner
from roundhouse.runtime.batch import INITIAL, Chunk
from roundhouse.runtime.cache import BLOCK_SIZE
from roundhouse.runtime.cpu import isa
from roundhouse.weights.packed_weights import PackedWeights
from roundhouse.weights.parameters import Linear

_TRIES = 15


def typical(*works: Callable[[], object], tries: int = _TRIES) -> list[float]:
    def seconds(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return np.median([[seconds(work) for work in works] for _ in range(tries)], axis=0).tolist()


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


def active_weights(runner: ModelRunner) -> float:
    """That a prompt's token is multiplied by. Of the last layer it needs only the queries, keys and values."""
    [plan], (_, chosen) = runner.plan.stages, runner.plan.model.experts
    linears = [[each for each in layer.weights() if isinstance(each, Linear)] for layer in plan.layers]
    used = [*itertools.chain(*linears[:-1]), linears[-1][0]]
    return sum(each.inputs * each.outputs * (chosen if each.experts else 1) for each in used)


def bare_loop(turns: int = 20_000_000) -> tuple[int, Callable[[int], None]]:
    """An x86 processor's quickest int8 products, on registers alone: how many, and what makes them."""
    chosen = isa.choose()
    kind, size = ("zmm", 64) if "avx512bw" in chosen.features else ("ymm", 32)
    step = "vpmaddubsw %R14, %R15, %R13; vpaddw %R13, %RN, %RN"
    if "vnni" in chosen.name:
        step = "{vex} " * (size == 32) + "vpdpbusd %R14, %R15, %RN"
    body = "; ".join(step.replace("R", kind).replace("N", str(n)) for n in range(12))
    machine_code = isa.target_machine(chosen, llvm.get_process_triple())
    llvm.initialize_native_asmparser()
    text = f"1: {body}; dec %rdi; jnz 1b; vzeroupper".replace("{", "$(").replace("}", "$)")
    module = f'define void @bare(i64 %n) {{ call void asm sideeffect "{text}", "{{rdi}}"(i64 %n) ret void }}'
    jit = llvm.create_mcjit_compiler(llvm.parse_assembly(module), machine_code)
    jit.finalize_object()
    return 12 * size * turns, lambda _: ctypes.CFUNCTYPE(None, ctypes.c_int64)(jit.get_function_address("bare"))(turns)


def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct", bits: str | None = None) -> None:
    cores, memory = machine.cores(), np.ones(2**26, np.int64)
    with ThreadPoolExecutor(cores) as pool:

        def read() -> object:
            return list(pool.map(_read, np.array_split(memory, cores)))

        for quantization in [f"i{bits}"] if bits else ["i4", "i8"]:
            runner = open_runner(source, f"cpu fp32{quantization}", 2**32)
            [plan], size = runner.plan.stages, active_bytes(runner, 128)
            step, reading = typical(decoding(runner, 1, 128), read, tries=4 * _TRIES)
            bandwidth = memory.nbytes / reading
            print(
                f"{quantization}, one sequence: {1 / step:.1f} tokens a second, {size / step / 1e9:.1f} GB/s, "
                f"{size / step / bandwidth:.0%} of the {bandwidth / 1e9:.1f} at which the cores read memory"
            )
    needed = (count := runner.plan.prefill) * active_weights(runner)
    prompt, (products, loop) = Chunk(range(300, 300 + count), 0, range(count), 0, state_source=INITIAL), bare_loop()
    with ThreadPoolExecutor(cores) as pool:
        step, looping = typical(lambda: runner.forward([prompt]), lambda: list(pool.map(loop, range(cores))), tries=5)
    rate, limit = needed / step / 1e9, cores * products / looping / 1e9
    print(
        f"{quantization}, a prompt: {count / step:.0f} tokens a second, {rate:.0f} G products a second, "
        f"{rate / limit:.0%} of the {limit:.0f} of a bare loop"
    )
    if bits:
        return
    contexts = (128, 1000, 2000, 4000, 8000)
    for context, step in zip(
        contexts, steps := typical(*(decoding(runner, 1, each) for each in contexts)), strict=True
    ):
        least = steps[0] + (context - contexts[0]) * plan.unit_bytes.blocks / BLOCK_SIZE / bandwidth
        print(f"context {context}: {1e3 * step:.1f} ms a token; {1e3 * least:.1f} if attention only had to read")
    crowds = (1, 4, 16, 64, 160)
    for count, step in zip(crowds, typical(*(decoding(runner, each, 128) for each in crowds), tries=6), strict=True):
        print(f"{count} sequences: {1e3 * step / count:.2f} ms a token, {count / step:.0f} a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
