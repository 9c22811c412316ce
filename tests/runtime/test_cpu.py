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
from roundhouse.runtime.batch import INITIAL, Batch, Chunk
from roundhouse.runtime.cache import BLOCK_SIZE
from roundhouse.runtime.cpu import compile_ahead, isa, kernel_cache
from roundhouse.runtime.cpu.attention_tiles import cut_attention
from roundhouse.runtime.cpu.structs import TILE_FIELDS, TURNED_OUTPUTS
from roundhouse.weights.formats import FORMATS
from roundhouse.weights.gguf_types import GGUF_TYPES
from tests import gradients
from tests.checkpoints import (
    INT8_ERROR,
    files_of,
    logits_of,
    make_adapter,
    make_model,
    median_error,
    open_runner,
    reference,
    reference_logits,
    some_tokens,
    with_int16_cache,
)
from tests.families import make_family, make_mxfp4
from tests.integers import decoded, product, rounded, transposed_product, unrotated
from tests.servers import COMMAND, environment

HERE = [each.name for each in isa.runnable()]
# AVX-512's tile shapes and VNNI's way of summing, in this processor's instructions, so that they run on every machine.
WIDE = dataclasses.replace(
    isa.runnable()[0], name="wide-tiles", int_rows=6, int_panels=2, float_rows=8, plain_dots=True
)


# Each takes a while to compile. The usual run takes those whose tiles and instructions differ most.
PATHS = [pytest.param(each, marks=[pytest.mark.long] * (each != HERE[0])) for each in HERE]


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
    assert median_error(logits_of(open_runner(windowed, cache, "cpu fp32i8"), tokens), expected) < INT8_ERROR
    quantized = logits_of(with_int16_cache(windowed, cache), tokens)
    assert np.linalg.norm(quantized - expected) / np.linalg.norm(expected) < 0.005


def test_experts_in_mxfp4_on_each_path(forced, tmp_path, cache):
    folder, tokens = make_mxfp4(tmp_path), some_tokens(60)
    exact, narrow = (
        logits_of(open_runner(folder, cache, each), tokens, 7) for each in ("torch-cpu fp32", "cpu fp32i8")
    )
    assert median_error(narrow, exact) < INT8_ERROR


@pytest.mark.parametrize("name", ["int8", "int6", "int4"])
def test_integer_products_are_exact_where_their_sums_are_largest(forced, name, cache):
    """Each row of activations lies along a row of weights, flat or peaked, so that any bound too loose overflows."""
    rng, stored, width = np.random.default_rng(0), FORMATS[name].integers, 176
    shapes = [np.ones(width), *(np.arange(width) % period < 2 for period in (4, 8, 16, 64)), rng.random(width)]
    weights = np.array([each * signs for each in shapes for signs in (1, -1, *rng.choice([-1, 1], (9, width)))])[:64]
    weights = unrotated(np.pad(weights, ((0, 0), (0, 16))), stored).astype(np.float32)
    packed = FORMATS[name].pack(weights.reshape(4, 16, -1))
    held = decoded(packed, stored)
    for rows in (1, 2, 3, 4, 7, 64):
        x = (held[:rows] + rng.normal(0, 1e-3, (rows, 192))).astype(np.float32)
        x[:, width:] = 0
        expected = rounded(x, stored) @ held.T
        found = product(name, packed, x[:, :width], cache)
        assert np.abs(found - expected).max() < 1e-3 * np.abs(expected).max()  # a tie may round either way
    check_transposed(name, packed, held, cache)


def check_transposed(name, packed, weights, cache):
    """Both of its factors are rounded to 8 bits. Some rows lie along the weights' columns, where sums are largest."""
    noise = np.random.default_rng(0).normal(size=(9, len(weights)))
    x = np.vstack([noise, weights.T[:8], np.sign(weights.T[:8]), noise[:1] * 0 + 1]).astype(np.float32)
    error = transposed_product(name, packed, weights.shape[1], x, cache) - x @ weights
    sizes = np.linalg.norm(x, axis=1) * np.linalg.norm(weights) / len(weights) ** 0.5
    assert (np.linalg.norm(error, axis=1) <= 0.03 * sizes).all()


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=[pytest.mark.long] * (each not in ("Q4_K", "Q6_K", "Q8_0"))) for each in GGUF_TYPES],
)
def test_the_kernels_use_the_very_weights_that_the_gguf_package_reads(forced, name, cache):
    """Random blocks, and some whose codes and scales are all as large as they can be."""
    rng, kind, stored = np.random.default_rng(0), GGUF_TYPES[name], GGUF_TYPES[name].integers
    width = 512 if stored.two_levels else 480
    raw = rng.integers(0, 256, (64, width // kind.size * kind.block.itemsize), np.uint8)
    raw[:12] = np.array([0, 0xFF, 0x77, 0x7F, 0x80, 0x88], np.uint8).repeat(2)[:, None]
    for field in {"scale", "minimum", "exponent"} & set(kind.block.names):
        values = raw.view(kind.block)[field]
        values[:] = rng.integers(120, 128, values.shape) if field == "exponent" else rng.normal(0, 0.01, values.shape)
    expected = gguf.dequantize(raw, gguf.GGMLQuantizationType[name])
    np.testing.assert_allclose(kind.floats(raw), expected, rtol=1e-6, atol=1e-7)
    packed = kind.pack(raw.reshape(4, 16, -1))
    assert packed.size / 512 < (1.2 if name == "Q2_K" else 1.06) * raw.size / width  # whose 4-bit scales get a byte
    each_weight = product(name.lower(), packed, np.eye(width, dtype=np.float32), cache).T
    np.testing.assert_allclose(each_weight, expected, rtol=1e-5, atol=1e-6 * np.abs(expected).max())
    for rows in (1, 2, 3, 4, 7, 64):
        x = (np.sign(expected[:rows]) + rng.normal(0, 0.05, (rows, width))).astype(np.float32)
        wanted = rounded(np.pad(x, ((0, 0), (0, -width % 64))), stored)[:, :width] @ expected.T
        found = product(name.lower(), packed, x, cache)
        assert (np.abs(found - wanted).max(0) <= 1e-3 * np.abs(expected).sum(1)).all()
    check_transposed(name.lower(), packed, expected, cache)


@pytest.mark.parametrize("strategy", ["cpu fp32", "cpu fp32i8"])
def test_gradients_on_each_path_with_more_outputs_than_are_turned_at_once(forced, strategy, tmp_path, cache):
    folder = make_model(tmp_path, gain=0.25, num_hidden_layers=2, intermediate_size=TURNED_OUTPUTS // 2 + 80)
    backprop, adapter = gradients.opened(folder, cache, strategy)
    found = gradients.cosine(gradients.gradient(backprop, adapter)[1], gradients.expected(folder, adapter)[1])
    assert found > (0.99 if strategy.endswith("i8") else 0.99999)


@pytest.mark.parametrize(
    ("name", "peer", "share"), [("int8", "Q8_0", 1.6), ("int6", "Q5_0", 0.4), ("int4", "Q4_0", 0.75)]
)
def test_how_well_weights_are_fitted_against_ggufs_types(name, peer, share):
    weights = np.random.default_rng(0).standard_t(8, (64, 256)).astype(np.float32)
    ours = decoded(FORMATS[name].pack(weights.reshape(4, 16, 256)), FORMATS[name].integers)
    theirs = gguf.dequantize(gguf.quantize(weights, kind := gguf.GGMLQuantizationType[peer]), kind)
    assert np.square(ours - weights).sum() < share * np.square(theirs - weights).sum()


@pytest.mark.parametrize("kind", ["qwen3", "windows"])
@pytest.mark.parametrize(("opening", "tolerance"), [(open_runner, 1e-5), (with_int16_cache, 5e-4)])
def test_attention_over_several_segments_is_right_however_it_is_cut(forced, kind, opening, tolerance, tmp_path, cache):
    settings = {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1} if kind == "windows" else {}
    folder = make_model(tmp_path, "qwen3", num_hidden_layers=2, head_dim=32, max_position_embeddings=999, **settings)
    threads, tokens = [1], some_tokens(803)
    runner = opening(folder, cache, threads=lambda: threads[0])
    whole, expected = logits_of(runner, tokens), reference_logits(reference(folder), tokens)
    assert np.linalg.norm(whole - expected) < tolerance * np.linalg.norm(expected)
    for threads[0], step in ((2, 1), (3, 5), (2, 16), (5, 17), (2, 301)):
        assert logits_of(runner, tokens, step).tobytes() == whole.tobytes()


def test_a_long_sequence_that_decodes_alone_has_a_task_for_each_segment():
    lone = Batch([Chunk([0], 8000, range(501), 1)])
    tiles, partials = cut_attention(lone, 4, None, 64, 6, 1536)
    assert (len(tiles) // TILE_FIELDS, partials) == (32, [0, 32])
    assert cut_attention(lone, 4, 1000, 64, 6, 1536)[1] == [0, 5]
    assert cut_attention(lone, 4, None, 64, 6, 31)[1] == [0, 1]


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


TARGETS = {
    "avx2": ("x86_64-unknown-linux-gnu", ["vpmaddwd", "vpmaddubsw", "%ymm", "vcvtph2ps", "vfmadd", "vpshufb"]),
    "avx-vnni": ("x86_64-unknown-linux-gnu", ["{vex}\tvpdpwssd", "{vex}\tvpdpbusd", "%ymm"]),
    "avx512": ("x86_64-unknown-linux-gnu", ["vpmaddwd", "vpmaddubsw", "%zmm"]),
    "avx512-vnni": ("x86_64-unknown-linux-gnu", ["vpdpwssd", "vpdpbusd", "%zmm"]),
    "neon-dot": ("aarch64-unknown-linux-gnu", ["fmla", "smull", "fcvtl", "sdot", "tbl"]),
}


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.long
def test_every_path_compiles_to_its_instructions(name):
    triple, instructions = TARGETS[name]
    if triple.startswith("x86") and "avx2" not in HERE:
        pytest.skip("Numba compiles for its host first, so x86 intrinsics need an x86 host")
    kernels = ("quantize_int8", "linear_int4", "linear_float16", "attend_int16")  # the others have no choices to make
    with kernel_cache.compiler(isa.ISAS[name], triple, assembly=True) as compile_kernel:
        assembly = b"".join(map(compile_kernel, kernels)).decode()
    assert [each for each in instructions if each not in assembly] == []


def test_only_what_a_model_needs_is_compiled_and_a_download_starts_on_that(tiny, cache, monkeypatch):
    asked, build = [], kernel_cache.build
    monkeypatch.setattr(kernel_cache, "build", lambda *given: asked.append(given[1]) or build(*given))
    open_runner(tiny, cache, "cpu fp32i8")
    assert asked == [compile_ahead.USUAL]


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
    packed.rename(outdated := packed.with_name(f"packed-{'0' * 32}.bin"))
    packed.write_bytes(whole[: len(whole) // 2] + b"rot" * 99 + whole[len(whole) // 2 + 297 :])
    assert (logits_of(open_runner(tiny, own), some_tokens(9)) == expected).all() and packed.read_bytes() == whole
    assert not outdated.exists()
