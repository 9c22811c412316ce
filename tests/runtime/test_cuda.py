"""The Triton kernels: on a GPU if there is one, otherwise in Triton's interpreter, and compiled for GPUs."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch

from roundhouse.core.errors import ModelError
from roundhouse.core.requests import Generate, Sampling
from roundhouse.generation.sampling.sampler import Sampler
from roundhouse.runtime.batch import Chunk
from roundhouse.runtime.torch.rwkv import scan
from roundhouse.runtime.torch.sampling import sample_on_device
from tests.checkpoints import (
    GEMMA,
    LONGROPE,
    files_of,
    logits_of,
    make_adapter,
    make_model,
    open_runner,
    picture_error,
    reference,
    reference_logits,
    some_tokens,
)
from tests.families import FAMILIES
from tests.servers import environment
from tests.steps import Bench, answer

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter also computes the padding

DEVICE = "cuda" if torch.cuda.is_available() else "torch-cpu"
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 48}


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter takes milliseconds for each."""
    monkeypatch.setattr("roundhouse.runtime.cuda.stage._PROGRAMS", 4)
    monkeypatch.setattr("roundhouse.runtime.cuda.step_inputs._GRAPHED", 8)


def fast(folder, cache, strategy=f"{DEVICE} fp32"):
    runner = open_runner(folder, cache, strategy, 2**20, options={"custom_cuda": True})
    assert runner.backend.count("Triton") == strategy.count(DEVICE)
    return runner


def error(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("kind", "settings", "strategy", "tolerance"),
    [
        ("qwen2", SMALL | {"num_attention_heads": 6, "num_key_value_heads": 2}, f"{DEVICE} fp32i8", 2e-5),
        ("gemma3_text", GEMMA | SMALL, f"{DEVICE} fp32", 2e-5),
        ("phi3", LONGROPE | {"num_hidden_layers": 1}, f"{DEVICE} fp16", 0.01),
        *(
            pytest.param(FAMILIES[name][0], FAMILIES[name][1] | SMALL, f"{DEVICE} fp32", 2e-5, marks=pytest.mark.long)
            for name in ("granite3", "ministral3")
        ),
        ("llama", SMALL, f"{DEVICE} fp32 *1 -> cpu fp32 *1 -> {DEVICE} fp32", 2e-5),
    ],
)
def test_prompts_and_padded_steps_on_scattered_blocks(kind, settings, strategy, tolerance, tmp_path, cache):
    model, runner = reference(make_model(tmp_path, kind, **settings)), fast(tmp_path, cache, strategy)
    long, short, blocks = some_tokens(41, 1), some_tokens(19, 2), [9, 2, 7]
    short[:16] = long[:16]  # whose block is shared in the step that fills it
    steps = [
        [Chunk(long[:36], 0, blocks, 2), Chunk(short[16:18], 16, [9, 0], 0)],
        [Chunk(short[18:], 18, [9, 0], 1), Chunk(long[36:40], 36, blocks, 3)],
        [Chunk(long[40:], 40, blocks, 1)],
    ]
    rows = reference_logits(model, long)
    expected = np.vstack([rows[34:36], reference_logits(model, short)[-1:], rows[37:]])
    assert error(np.vstack([runner.forward(step).copy() for step in steps]), expected) < tolerance


def test_embeddings_and_a_mask_go_in_and_hidden_states_come_out(tmp_path, cache):
    folder = make_model(tmp_path, **SMALL | {"num_hidden_layers": 1})
    assert picture_error(fast(folder, cache), reference(folder)) < 2e-5


def test_a_lone_sequence_is_cut_into_stretches(tmp_path, cache):
    folder, tokens = make_model(tmp_path, **SMALL | {"num_hidden_layers": 1}), some_tokens(130)
    runner = fast(folder, cache)
    assert len(runner.forward([Chunk(tokens[:129], 0, range(9), 0)])) == 0
    logits = runner.forward([Chunk(tokens[129:], 129, range(9), 1)])
    assert error(logits, reference_logits(reference(folder), tokens)[-1:]) < 2e-5


def test_adapters_of_different_ranks_share_a_step(tmp_path, cache):
    base = make_model(tmp_path / "base", **SMALL | {"num_hidden_layers": 1})
    folders = [make_adapter(tmp_path / "a", base, r=20), make_adapter(tmp_path / "b", base, target_modules=["v_proj"])]
    plain, runner, tokens = open_runner(base, cache), fast(base, cache), some_tokens(19)
    expected = [
        logits_of(plain, tokens, adapter=each and plain.attach(*files_of(each, cache))[0]) for each in (*folders, None)
    ]
    adapters = [each and runner.attach(*files_of(each, cache))[0] for each in (*folders, None)]
    for start, stop in ((0, 18), (18, 19)):
        chunks = [Chunk(tokens[start:stop], start, [i, 5 + i], 1, each) for i, each in enumerate(adapters)]
        assert error(runner.forward(chunks), np.array([each[stop - 1] for each in expected])) < 2e-5


def test_if_the_kernels_fail_plain_pytorch_serves(tiny, cache, monkeypatch, caplog):
    monkeypatch.setattr("roundhouse.runtime.cuda.kernels.norm", None)
    runner, tokens = open_runner(tiny, cache, f"{DEVICE} fp32", 2**20, options={"custom_cuda": True}), some_tokens(9)
    assert "Triton" not in runner.backend and "do not run here" in caplog.text
    assert error(logits_of(runner, tokens), reference_logits(reference(tiny), tokens)) < 2e-5


def test_a_fault_that_lasts_is_not_hidden_by_plain_pytorch(tiny, cache, monkeypatch):
    monkeypatch.setattr("roundhouse.runtime.cuda.kernels.norm", None)
    monkeypatch.setattr("roundhouse.runtime.cuda.stage.lasting_fault", lambda: "an illegal memory access")
    with pytest.raises(ModelError, match=r"illegal memory access.*custom_cuda=false"):
        fast(tiny, cache)


def test_no_step_after_the_warm_up_needs_another_compiled_kernel(tiny, adapters, cache, monkeypatch):
    """Triton compiles anew for each constant, and for each integer that is 1 or divisible by 16, or pointer that is."""
    from roundhouse.runtime.cuda import kernels

    runner, variants, rng = fast(tiny, cache, f"{DEVICE} fp32i8"), set(), np.random.default_rng(0)

    class Recorded:
        def __init__(self, name):
            self.name, self.parameters = name, inspect.signature(getattr(kernels, name).fn).parameters

        def __getitem__(self, _):
            return lambda *given, **_: variants.add((self.name, *map(self.kind, self.parameters.values(), given)))

        def kind(self, parameter, value):
            if "constexpr" in str(parameter.annotation):
                return value
            number = value.data_ptr() if torch.is_tensor(value) else value
            return parameter.name in ("rows", "part") or (number == 1, number % 16 == 0)

    for name in ("norm", "glu", "rope", "store", "attend", "join", "int8_product", "lora_down", "lora_up"):
        monkeypatch.setattr(kernels, name, Recorded(name))
    [stage] = runner._stages
    stage._step.graphed = 32
    stage.warm_up(every_shape=True)
    adapter, _ = runner.attach(*files_of(adapters[0], cache))
    compiled = set(variants)
    for _ in range(40):
        lengths = rng.choice([1, 1, 1, 2, 15, 16, 40], rng.integers(1, 6))
        runner.forward([Chunk([3] * n, 0, range(3), rng.integers(n + 1), rng.choice([None, adapter])) for n in lengths])
    assert variants == compiled and len(compiled) > 12


def test_the_device_draws_the_samplers_tokens():
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(300, 500)) * rng.uniform(0.5, 5, (300, 1))).astype(np.float32)
    choices = {"temperature": [0, 0.5, 1.5], "top_k": [0, 1, 40, 900], "top_p": [0, 0.5, 0.9, 1], "min_p": [0, 0.05]}
    samplers = [
        Sampler(Sampling(**{name: each[rng.integers(len(each))] for name, each in choices.items()}, seed=seed), [], 0)
        for seed in range(300)
    ]
    rows, logits[1, 7] = [None, *(each.sampling_row(0) for each in samplers[1:])], np.nan
    results = sample_on_device(torch.from_numpy(logits).to(DEVICE.removeprefix("torch-")), rows)
    np.testing.assert_array_equal(results[:2], logits[:2])
    assert results[2:] == [each.pick(row) for each, row in zip(samplers[2:], logits[2:], strict=True)]


def test_requests_get_the_same_answers_from_the_devices_draws(tiny, cache):
    from tests.generation.test_spec_decode import proposer

    settings = [{"temperature": 0}, {"temperature": 0.3, "top_p": 0.9}, {"temperature": 1, "presence_penalty": -2}]
    requests = [Generate(prompts=["ab" * 9], max_tokens=40, sampling=Sampling(**each, seed=1)) for each in settings]
    host, device = (
        Bench(tiny, cache, each, f"{DEVICE} fp32", options={"custom_cuda": False})
        for each in (None, proposer(tiny, cache))
    )
    host.runner.samples, device.runner.samples = False, True
    streams = [[bench.add(request)[1] for request in requests] for bench in (host, device)]
    host.finish(), device.finish()
    assert list(map(answer, streams[0])) == list(map(answer, streams[1]))
    assert streams[1][1][-1].accepted_tokens > 0


def test_rwkvs_scan():
    from roundhouse.runtime.cuda import rwkv

    with torch.device(DEVICE.removeprefix("torch-")):
        for count in (4, 6):
            state, inputs = torch.randn(2, 3, 12, 12), [torch.randn(2, 5, 3, 12) * 0.4 for _ in range(count)]
            torch.testing.assert_close(rwkv.scan(state, inputs), scan(state, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.long
def test_the_launches_of_a_step_compile_for_a_gpu(home):
    env = environment(home, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(home / "triton"))
    result = subprocess.run([sys.executable, "-m", "tests.triton_build", home], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    names = "_scan attend glu int8_product join lora_down lora_up norm rope store"
    assert sorted(set(result.stdout.split())) == names.split()
