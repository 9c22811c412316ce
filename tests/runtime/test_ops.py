"""The contract of each operation and each weight format, on each back end, against NumPy."""

import math
from dataclasses import dataclass
from typing import Any, get_args

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from roundhouse.core.strategy import parse
from roundhouse.runtime.architecture import Architecture, Head
from roundhouse.runtime.batch import INITIAL, Batch, Chunk
from roundhouse.runtime.cache import CacheSizes, KVCache, RecurrentState
from roundhouse.runtime.cpu.stage import CpuStage
from roundhouse.runtime.ops import DECAY_7, Activation, Attention, Convolution, DeltaRule, Ops, Recurrence, Routing
from roundhouse.runtime.rope import Rope
from roundhouse.runtime.stage import StagePlan
from roundhouse.runtime.torch.stage import TorchStage
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.formats import FORMATS
from roundhouse.weights.parameters import Embedding, LayerNorm, Linear, Norm, Vector
from roundhouse.weights.quantize import INT4
from tests.checkpoints import host_for

ROWS, SIZE = 21, 64
NORM, LAYER_NORM, VECTOR = Norm("norm", 32, 1e-5), LayerNorm("layer_norm", SIZE, 1e-5), Vector("vector", SIZE)
MIXED = ("float32", "float16", "bfloat16", "int8", "int6", "int4", "mxfp4")
PARTS = Linear(SIZE, tuple((name, 48) for name in MIXED), bias=True)
ROPE, KV = Rope((1, 0.5, 0.25, 0.1), 1, 99, 16, 99), KVCache(0, 2, 16, 5)
AVERAGE = Recurrence("average", 4, 2, 16, VECTOR)
rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, SIZE)).astype(np.float32)
CONVOLUTION, RULE = Convolution(Vector("kernel", 4 * SIZE), SIZE), DeltaRule(Vector("rule", 4), 1, 16, 2, 32)
SINKS, BIAS, EXPERT = Vector("sinks", 4), Vector("bias", 5), Linear(SIZE, (("expert{}", SIZE),), bias=True, experts=5)
WORDS = Embedding("words", 1, SIZE)
WEIGHTS = [NORM, LAYER_NORM, VECTOR, PARTS, CONVOLUTION.kernel, RULE.settings, SINKS, BIAS, EXPERT]
W = {name: rng.normal(size=shape) for each in (WORDS, *WEIGHTS) for name, shape in each.tensors()}
for name in MIXED:  # values of the 4-bit table, which the other formats hold nearly or exactly too
    W[f"{name}.weight"] = rng.choice(INT4.table, (48, SIZE)) / 128
    W[f"{name}.weight"][:, ::32] = INT4.table[0] / 128
W["int6.weight"] = rng.integers(-32, 32, (48, SIZE)) / 64
W["int6.weight"][:, 0] = -0.5
MXFP4 = rng.integers(0, 256, (48, 2, 17), np.uint8)  # in GGUF's layout, which its library decodes
MXFP4[..., 0], MXFP4[0, :, 1:] = rng.integers(120, 128, (48, 2)), 0x77  # the largest codes, which must not overflow
W["mxfp4.weight"], W["rule"] = gguf.dequantize(MXFP4.reshape(48, -1), gguf.GGMLQuantizationType.MXFP4), abs(W["rule"])
X[2, :32] = 3 + X[2, :32] / 100
A, B = np.hsplit(X.astype(float), 2)
AGE = np.arange(ROWS)[:, None] - np.arange(ROWS)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def rotated():
    heads, turns = X.reshape(ROWS, -1, 16), np.exp(1j * np.outer(range(ROWS), ROPE.frequencies))[:, None]
    pairs = (heads[..., :4] + 1j * heads[..., 4:8]) * turns
    return np.concatenate([pairs.real, pairs.imag, heads[..., 8:]], -1).reshape(ROWS, -1)


def attended(cap=None, sinks=-np.inf):
    keys, values = (each.reshape(ROWS, 2, 16).repeat(2, 1) for each in (A, B))
    scores = np.einsum("qhd,khd->hqk", X.reshape(ROWS, 4, 16), keys) / 4
    weights = np.exp(cap * np.tanh(scores / cap) if cap else scores) * ((AGE >= 0) & (AGE < 5))
    return np.einsum("hqk,khd->qhd", weights / (weights.sum(2).T + np.exp(sinks)).T[..., None], values).reshape(
        ROWS, -1
    )


def mixed(scores, ranked, normalized=True, scales=1):
    weights = scores * (ranked >= np.sort(ranked)[:, -2:-1])
    weights = weights / (weights.sum(1, keepdims=True) if normalized else 1) * scales
    return sum(weights[:, [n]] * (X @ W[f"expert{n}.weight"].T + W[f"expert{n}.bias"]) / 16 for n in range(5))


def experts(**routing):
    def run(ops, x):
        return ops.experts(
            x, ops.split(x, [5, 59])[0], Routing(2, **routing), lambda x: ops.scale(ops.linear(x, EXPERT)[0], 1 / 16)
        )

    return run


def recalled():
    query, key = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in np.hsplit(A, 2))
    decays, state, results = (
        np.exp(-W["rule"][:2] * np.logaddexp(0, X[:, 34:36] + W["rule"][2:])),
        np.zeros((2, 16, 32)),
        [],
    )
    for q, k, v, rate, decay in zip(query, key, HEADS, sigmoid(X[:, 32:34]), decays, strict=True):
        forgetting = decay[:, None, None] * (np.eye(16) - rate[:, None, None] * np.outer(k, k))
        state = forgetting @ state + np.einsum("h,k,hv->hkv", rate, k, v)
        results.append((q @ state).ravel() / 4)
    return np.array(results)


def delta_rule(ops, x):
    query, key, rate, time_step, _ = ops.split(x, [16, 16, 2, 2, 28])
    return ops.delta_rule(RULE, query, key, x, rate, time_step)


def averaged():
    (decay, bonus), age = np.split(W["vector"], 2), AGE[..., None]
    return (softmax(np.where(age < 0, -np.inf, A + np.where(age == 0, bonus, (age - 1) * decay)), 1) * B).sum(1)


def halves(ops, x):
    return ops.split(x, [32, 32])


ACTIVATIONS = {
    "gelu": X * (1 + np.vectorize(math.erf)(X / 2**0.5)) / 2,
    "gelu_tanh": X / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (X + 0.044715 * X**3))),
    "silu": X * sigmoid(X),
    "sigmoid": sigmoid(X),
    "tanh": np.tanh(X),
    "squared_relu": np.maximum(X, 0) ** 2,
    "decay6": np.exp(-np.exp(X)),
    "decay7": np.exp(DECAY_7 * sigmoid(X)),
}
HEADS = X.reshape(ROWS, 2, 32)
CASES = {
    "rms_norm": (
        lambda ops, x: ops.rms_norm(x, NORM),
        (HEADS / np.sqrt((HEADS**2).mean(-1, keepdims=True) + 1e-5) * W["norm.weight"]).reshape(ROWS, -1),
    ),
    "layer_norm": (
        lambda ops, x: ops.layer_norm(x, LAYER_NORM),
        ((X.T - X.mean(1)) / np.sqrt(X.var(1) + 1e-5)).T * W["layer_norm.weight"] + W["layer_norm.bias"],
    ),
    "linear": (lambda ops, x: ops.linear(x, PARTS)[1], X @ W["float16.weight"].T + W["float16.bias"]),
    "split": (lambda ops, x: halves(ops, x)[1], B),
    "add": (lambda ops, x: ops.add(*halves(ops, x)), A + B),
    "multiply": (lambda ops, x: ops.multiply(*halves(ops, x)), A * B),
    "mix": (lambda ops, x: ops.mix(*halves(ops, x), halves(ops, x)[0]), A + (B - A) * A),
    "constant": (lambda ops, x: ops.add(x, ops.constant(VECTOR)), X + W["vector"]),
    "swiglu": (lambda ops, x: ops.swiglu(*halves(ops, x)), A * sigmoid(A) * B),
    "geglu": (
        lambda ops, x: ops.geglu(*halves(ops, x)),
        A / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (A + 0.044715 * A**3))) * B,
    ),
    **{
        f"activate {name}": (lambda ops, x, name=name: ops.activate(x, name), each)
        for name, each in ACTIVATIONS.items()
    },
    "rope": (lambda ops, x: ops.rope(x, ROPE), rotated()),
    "attend": (lambda ops, x: ops.attend(x, *halves(ops, x), Attention(4, KV)), attended()),
    "shift": (lambda ops, x: ops.shift(x, "last"), np.vstack([np.zeros(SIZE), X[:-1]])),
    "recur": (lambda ops, x: ops.recur(AVERAGE, *halves(ops, x)), averaged()),
    "attend with a cap and sinks": (
        lambda ops, x: ops.attend(x, *halves(ops, x), Attention(4, KV, soft_cap=1.5, sinks=SINKS)),
        attended(1.5, W["sinks"]),
    ),
    "multiply by head": (lambda ops, x: ops.multiply(x, ops.split(x, [2, 62])[0]), X * X[:, :2].repeat(32, 1)),
    "scale": (lambda ops, x: ops.scale(x, 0.3), 0.3 * X),
    "clamp": (lambda ops, x: ops.clamp(x, -0.5, 1), X.clip(-0.5, 1)),
    "given": (lambda ops, x: ops.add(x, ops.given(1, SIZE)), X),  # `test_vision.py` has chunks with such rows
    "soft_cap": (lambda ops, x: ops.soft_cap(x, 2), 2 * np.tanh(X / 2)),
    "clamped_swiglu": (
        lambda ops, x: ops.clamped_swiglu(*halves(ops, x), 1.7, 1),
        A.clip(max=1) * sigmoid(1.7 * A.clip(max=1)) * (B.clip(-1, 1) + 1),
    ),
    "split_heads": (lambda ops, x: ops.split_heads(x, [3, 18, 11])[1], HEADS[..., 3:21].reshape(ROWS, -1)),
    "lookup": (lambda ops, x: ops.lookup(WORDS), W["words.weight"].repeat(ROWS, 0)),
    "experts": (experts(scales=BIAS), mixed(softmax(X[:, :5], 1), X[:, :5], scales=W["bias"])),
    "experts not normalised": (experts(normalized=False), mixed(softmax(X[:, :5], 1), X[:, :5], False)),
    "experts by sigmoid": (experts(sigmoid=True, bias=BIAS), mixed(sigmoid(X[:, :5]), sigmoid(X[:, :5]) + W["bias"])),
    "convolve": (
        lambda ops, x: ops.convolve(x, CONVOLUTION),
        sum((2 - tap == AGE) @ X * W["kernel"].reshape(4, -1)[tap] for tap in range(3)) + W["kernel"][-SIZE:],
    ),
    "delta_rule": (delta_rule, recalled()),
    "pick": (lambda ops, x: x, X),  # which ends every case
}


@dataclass
class OneOp:
    run: Any
    cache: Any

    def weights(self):
        return WEIGHTS

    def forward(self, ops, xs):
        return [self.run(ops, xs[0])]


@pytest.fixture(scope="module")
def compute(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("ops")
    codes = np.concatenate([MXFP4[..., 1:] & 15, MXFP4[..., 1:] >> 4], -1)
    stacked = {
        "stack.fp4_proj_blocks": codes[None, ..., ::2] | codes[None, ..., 1::2] << 4,
        "stack.fp4_proj_scales": MXFP4[None, ..., 0],
    }
    tensors = {name: each.astype(np.float32) for name, each in W.items() if name != "mxfp4.weight"} | stacked
    save_file({name: torch.tensor(each.copy()) for name, each in tensors.items()}, folder / "model.safetensors")
    host, digests = host_for(folder, cache)

    def compute(strategy, run, kind=None):
        """In two steps, of which the last is a lone row."""
        model, [segment] = Architecture(WORDS, [OneOp(run, kind)], Head(), ROWS), parse(strategy)
        model.initial_states = {"average": np.repeat(np.float32([0, 0, -1e30]), 32)}
        checkpoint = Checkpoint(host.locate({}), digests)
        checkpoint.unstack(Linear(SIZE, (("stack.{}.fp4", 48),), experts=1))
        checkpoint.rename(lambda name: name.replace("stack.0.fp4", "mxfp4"))
        plan = StagePlan(model, checkpoint, segment, range(2), ROWS, 1, ROWS, CacheSizes(2, 2, 1))
        stage = (CpuStage if segment.native else TorchStage)(plan, host)
        first = Chunk([0] * (ROWS - 1), 0, [1, 0], ROWS - 3, state_source=INITIAL, embeddings=X[:-1])
        last = Chunk([0], ROWS - 1, [1, 0], 1, embeddings=X[-1:])
        return np.vstack([stage.forward(Batch([chunk]), None).copy() for chunk in (first, last)])

    return compute


def test_every_operation_has_a_case():
    assert {name.split()[0] for name in CASES} == {name for name in vars(Ops) if not name.startswith("_")}
    assert set(ACTIVATIONS) == set(get_args(Activation))


@pytest.mark.parametrize("strategy", ["cpu fp32", "torch-cpu fp32"])
@pytest.mark.parametrize("name", CASES)
def test_an_operation(name, strategy, compute):
    run, expected = CASES[name]
    state = RecurrentState({"last": SIZE, "average": AVERAGE.size, **CONVOLUTION.state, **RULE.state})
    found = compute(strategy, run, KV if name.startswith("attend") else state)
    np.testing.assert_allclose(found, expected[2:], atol=2e-5)


@pytest.mark.parametrize("name", MIXED)
def test_each_part_of_a_fused_matrix_has_its_own_format(name, compute, monkeypatch):
    monkeypatch.setattr(
        "roundhouse.weights.packed_weights.choose_format", lambda *given: FORMATS.get(given[-1], FORMATS["float32"])
    )
    found = compute("cpu fp32", lambda ops, x: ops.linear(x, PARTS)[MIXED.index(name)])
    expected = (X @ W[f"{name}.weight"].T + W[f"{name}.bias"])[2:]
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert 1e-6 < error < 0.012 if FORMATS[name].integers else error < 1e-6
