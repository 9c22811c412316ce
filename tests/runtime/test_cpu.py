"""The `cpu` back end on every instruction set: run where this processor can, compiled where it cannot."""

import dataclasses
import random
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
import torch

from roundhouse.core.errors import ModelError
from roundhouse.runtime.batch import INITIAL, Chunk
from roundhouse.runtime.cache import BLOCK_SIZE
from roundhouse.runtime.cpu import isa, kernel_cache
from roundhouse.weights.bfloat16 import widen
from roundhouse.weights.quantize import to_int4
from tests.checkpoints import (
    FOUR_BITS,
    files_of,
    logits_of,
    make_adapter,
    make_model,
    open_runner,
    reference,
    reference_logits,
    some_tokens,
)
from tests.families import make_family, make_mxfp4
from tests.servers import COMMAND, environment

HERE = [each.name for each in isa.runnable()]
# AVX-512's tile shapes with this processor's instructions, so that their indexing runs on every machine.
WIDE = dataclasses.replace(isa.runnable()[0], name="wide-tiles", int_rows=6, int_panels=4, float_rows=8)


# Each takes a while to compile. The usual run takes those whose tiles and instructions differ most.
PATHS = [pytest.param(each, marks=[pytest.mark.long] * (each not in (HERE[0], "avx2"))) for each in HERE]


@pytest.fixture(params=[*PATHS, *[WIDE.name] * ("avx512" not in HERE)])
def forced(request, monkeypatch):
    monkeypatch.setitem(isa.ISAS, WIDE.name, WIDE)
    monkeypatch.setenv("ROUNDHOUSE_ISA", request.param)
    return request.param


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    settings = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1, "head_dim": 32}
    return make_model(
        tmp_path_factory.mktemp("windowed"), "qwen3", attention_bias=True, dtype=torch.float16, **settings
    )


@pytest.fixture(scope="module", params=["windowed", "qwen3.5-moe", "mxfp4"])
def adapted(request, tmp_path_factory, windowed):
    """A model and an adapter, which between them use most kernels."""
    base, plain = windowed, windowed
    if request.param == "mxfp4":
        base, plain = (
            make_mxfp4(tmp_path_factory.mktemp("base")),
            make_family(tmp_path_factory.mktemp("plain"), "gpt-oss"),
        )
    elif request.param != "windowed":
        base = plain = make_family(tmp_path_factory.mktemp("base"), request.param)
    stacks = {} if base is windowed else {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    return base, make_adapter(tmp_path_factory.mktemp("adapter"), plain, r=20, **stacks)


def test_each_path_is_right(forced, windowed, cache):
    tokens = some_tokens(100)
    expected, runner = reference_logits(reference(windowed), tokens), open_runner(windowed, cache)
    assert runner.backend == f"cpu ({forced})"
    np.testing.assert_allclose(logits_of(runner, tokens), expected, atol=5e-4)
    quantized = logits_of(open_runner(windowed, cache, "cpu fp32i8"), tokens)
    assert np.linalg.norm(quantized - expected) / np.linalg.norm(expected) < 0.005


def test_experts_in_mxfp4_on_each_path(forced, tmp_path, cache):
    folder, tokens = make_mxfp4(tmp_path), some_tokens(60)
    exact, narrow = (
        logits_of(open_runner(folder, cache, each), tokens, 7) for each in ("torch-cpu fp32", "cpu fp32i8")
    )
    assert np.median(np.linalg.norm(narrow - exact, axis=1) / np.linalg.norm(exact, axis=1)) < 0.03


def on_int4_grid(matrix):
    """Whole steps, with -8 of them once in every block; the step's sign and size change from block to block."""
    steps = (matrix * 16).round().clamp(-7, 7)
    steps[:, ::32] = -8
    sizes = torch.randint(12, 20, steps[:, ::32].shape) * (torch.randint(2, steps[:, ::32].shape) * 2 - 1) / 512
    return steps * sizes.repeat_interleave(32, 1)[:, : steps.shape[1]]


def test_four_bits_on_each_path(forced, tmp_path, cache):
    """The weights fit 4 bits exactly, so the reference needs only its activations rounded as the kernels round them."""

    def rounded(_, inputs):
        blocks = torch.nn.functional.pad(inputs[0], (0, -inputs[0].shape[-1] % 32)).unflatten(-1, (-1, 32))
        step = blocks.abs().amax(-1, keepdim=True) / 127
        return ((blocks / step).round() * step).flatten(-2)[..., : inputs[0].shape[-1]]

    model, tokens = reference(make_model(tmp_path, "qwen2", grid=on_int4_grid, num_hidden_layers=1)), some_tokens(100)
    exact = reference_logits(model, tokens)
    for name, module in model.named_modules():
        if FOUR_BITS.search(name):
            module.register_forward_pre_hook(rounded)
    expected, logits = reference_logits(model, tokens), logits_of(open_runner(tmp_path, cache, "cpu fp32i4"), tokens, 7)
    # The float16 cache tips a few roundings the other way; still, it must be far nearer than rounding is to none.
    assert np.linalg.norm(logits - expected) < 0.75 * np.linalg.norm(exact - expected) < 0.02 * np.linalg.norm(exact)


def test_four_bits_fit_weights_better_than_ggufs_q4_0():
    weights = np.random.default_rng(0).standard_t(8, (64, 256)).astype(np.float32)
    blocks = to_int4(weights.reshape(4, 16, 256)).reshape(4, 8, -1)
    lines, scales = blocks[..., :256].reshape(4, 8, 4, 16, 4), widen(blocks[..., 256:].copy().view(np.uint16))
    steps = np.concatenate([lines & 15, lines >> 4], -1).astype(np.float32) - 8
    ours = (steps * scales[:, :, None, :, None]).transpose(0, 3, 1, 2, 4).reshape(weights.shape)
    theirs = gguf.dequantize(gguf.quantize(weights, kind := gguf.GGMLQuantizationType.Q4_0), kind)
    assert np.square(ours - weights).sum() < 0.92 * np.square(theirs - weights).sum()


@pytest.mark.parametrize("strategy", ["cpu fp32", "cpu fp32i8", "cpu fp32i4"])
def test_logits_are_bit_identical_in_any_batch(forced, strategy, adapted, cache):
    rng, threads, (base, adapter) = random.Random(0), [1], adapted
    runner = open_runner(base, cache, strategy, threads=lambda: threads[0])
    adapters = [None, runner.attach(*files_of(adapter, cache))[0]] * 3
    sequences = [some_tokens(rng.randrange(1, 120), seed) for seed in range(6)]
    alone = [logits_of(runner, tokens, 1, each) for tokens, each in zip(sequences, adapters, strict=True)]
    for _ in range(8 if base.name.startswith("windowed") else 3):
        free = rng.sample(range(60), 60)  # with earlier rounds' leftovers in them
        blocks, done = [free[8 * index : 8 * index + 8] for index in range(6)], [0] * 6
        while unfinished := [index for index in range(6) if done[index] < len(sequences[index])]:
            threads[0], batch = rng.choice([1, 2, 3, 5]), []
            for index in rng.sample(unfinished, rng.randint(1, len(unfinished))):
                part = sequences[index][done[index] : done[index] + rng.choice([1, 1, 2, 7, 16, 33, 50])]
                chunk = Chunk(part, done[index], blocks[index], rng.randint(0, len(part)), adapters[index], state=index)
                batch.append((index, dataclasses.replace(chunk, state_source=None if done[index] else INITIAL)))
                done[index] += len(part)
            expected = np.vstack([alone[index][chunk.end - chunk.logits : chunk.end] for index, chunk in batch])
            assert runner.forward([chunk for _, chunk in batch]).tobytes() == expected.tobytes()


FOREIGN = "neon-dot" if "avx512-vnni" in HERE else "avx512-vnni"
TARGETS = {
    "avx2": ("x86_64-unknown-linux-gnu", ["vpmaddwd", "vpmaddubsw", "%ymm", "vcvtph2ps", "vfmadd", "vpshufb"]),
    "avx512": ("x86_64-unknown-linux-gnu", ["vpmaddwd", "vpmaddubsw", "%zmm"]),
    "avx512-vnni": ("x86_64-unknown-linux-gnu", ["vpdpwssd", "vpdpbusd", "%zmm"]),
    "neon-dot": ("aarch64-unknown-linux-gnu", ["fmla", "smull", "fcvtl", "sdot", "tbl"]),
}


@pytest.mark.parametrize("name", [pytest.param(each, marks=[pytest.mark.long] * (each != FOREIGN)) for each in TARGETS])
def test_every_path_compiles_to_its_instructions(name):
    triple, instructions = TARGETS[name]
    if triple.startswith("x86") and "avx2" not in HERE:
        pytest.skip("Numba compiles for its host first, so x86 intrinsics need an x86 host")
    assembly = kernel_cache.compile_kernels(isa.ISAS[name], triple, lambda _: None, assembly=True).decode()
    assert [each for each in instructions if each not in assembly] == []


def test_a_path_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_ISA", "avx1024")
    with pytest.raises(ModelError, match="portable"):
        isa.choose()


def test_the_kernel_cache_is_keyed_by_every_source(tmp_path):
    sources = shutil.copytree(Path(kernel_cache.__file__).parent, tmp_path / "cpu")
    keys = {kernel_cache.cache_key(each, "triple", sources) for each in isa.ISAS.values()}
    edited = [sources / "structs.py", *sources.glob("kernels/*.py")]
    for path in edited:
        path.write_text(path.read_text() + "\n")
        keys.add(kernel_cache.cache_key(isa.ISAS["avx2"], "triple", sources))
    assert len(keys) == len(isa.ISAS) + len(edited)


@pytest.mark.long
def test_concurrent_first_starts_build_once_and_damage_is_rebuilt(tiny, tmp_path):
    def start():
        arguments = [*COMMAND, "run", str(tiny), "Hello", "--max-tokens", "20"]
        return subprocess.Popen(arguments, env=environment(tmp_path), stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    answers, logs = zip(*[process.communicate() for process in [start() for _ in range(3)]], strict=True)
    assert len(set(answers)) == 1 and answers[0].strip()
    for task in (b"Compiling kernels", b"Packing weights"):  # a slow one is shown again, with its share
        assert sum(task in log for log in logs) == 1
    assert start().communicate() == (answers[0], b"")
    for path in [*tmp_path.rglob("*.o"), *tmp_path.rglob("packed-*.bin")]:
        path.write_bytes(path.read_bytes()[:-50])
    answer, log = start().communicate()
    assert answer == answers[0] and b"Compiling kernels" in log and b"Packing weights" in log


def test_the_cpu_path_imports_neither_torch_nor_numba():
    script = """
import sys, roundhouse.api.app, roundhouse.cli.server.process
assert not {"torch", "numba", "numpy"} & set(sys.modules)
import roundhouse.engines.text.blueprint, roundhouse.runtime.cpu.stage
assert not {"torch", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_kv_memory_is_taken_only_as_it_is_used(tiny, cache):
    before = psutil.Process().memory_info().rss
    runner = open_runner(tiny, cache, kv_cache=2**32)
    logits_of(runner, some_tokens(20 * BLOCK_SIZE))
    assert runner.plan.cache_sizes.blocks > 300_000
    assert psutil.Process().memory_info().rss - before < 2**32 / 20


def test_changed_bytes_in_packed_weights_are_packed_again(tiny, tmp_path, cache):
    (own := tmp_path / "cache").mkdir()
    (own / "kernels").symlink_to(cache / "kernels")
    expected = logits_of(open_runner(tiny, own), some_tokens(9))
    [packed] = own.glob("derived/*/packed-*.bin")
    whole = packed.read_bytes()
    packed.unlink()
    packed.write_bytes(whole[: len(whole) // 2] + b"rot" * 99 + whole[len(whole) // 2 + 297 :])
    assert (logits_of(open_runner(tiny, own), some_tokens(9)) == expected).all() and packed.read_bytes() == whole
