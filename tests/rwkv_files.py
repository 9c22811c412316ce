"""Generated RWKV checkpoints, with every parameter random, and the `rwkv` package as their reference."""

import contextlib
import importlib.util
import io
import math
import os
import warnings
from functools import cache

import torch

from tests.checkpoints import VOCABULARY, byte_tokenizer, on_int8_grid


def make_rwkv(
    path, version, *, width=64, layers=4, head=32, vocabulary=VOCABULARY, rank=8, dtype=torch.float32, seed=0
):
    torch.manual_seed(seed)
    heads, hidden, weights = width // head, 4 * width, {}

    def add(name, *shape, mean=0.0, spread=0.3):
        weights[name] = (torch.randn(shape) * spread + mean).to(dtype)

    def norm(name):
        add(f"{name}.weight", width, mean=1, spread=0.1)
        add(f"{name}.bias", width, spread=0.1)

    def matrix(name, outputs, inputs):
        """The `torch` back end's int8 holds it exactly, so that can be held to a tight tolerance."""
        step = 2.0 ** round(math.log2(inputs**-0.5 / 40))
        weights[f"{name}.weight"] = on_int8_grid(torch.randn(outputs, inputs) * inputs**-0.5, step).to(dtype)

    def mixes(stem, names):
        for name in names:
            add(f"{stem}{name}", 1, 1, width, mean=0.5, spread=0.2)

    add("emb.weight", vocabulary, width)
    norm("blocks.0.ln0")
    for block in (f"blocks.{index}" for index in range(layers)):
        att, ffn = f"{block}.att", f"{block}.ffn"
        for name in (f"{block}.ln1", f"{block}.ln2", *[f"{att}.ln_x"] * (version > 4)):
            norm(name)
        for name in ("receptance", "key", "value", "output", *["gate"] * (version in (5, 6))):
            matrix(f"{att}.{name}", width, width)
        matrix(f"{ffn}.key", hidden, width)
        matrix(f"{ffn}.value", width, hidden)
        if version < 7:
            matrix(f"{ffn}.receptance", width, width)
            stem = "time_maa_" if version == 6 else "time_mix_"
            mixes(f"{att}.{stem}", {4: "kvr", 5: "kvrg", 6: "xwkvrg"}[version])
            mixes(f"{ffn}.{stem}", "kr")
            add(f"{att}.time_decay", *{4: [width], 5: [heads, head], 6: [1, 1, width]}[version], mean=-1.5, spread=1)
            add(*([f"{att}.time_first", width] if version == 4 else [f"{att}.time_faaaa", heads, head]))
        if version == 6:
            add(f"{att}.time_maa_w1", width, 5 * rank, spread=width**-0.5)
            add(f"{att}.time_maa_w2", 5, rank, width, spread=0.1)
            add(f"{att}.time_decay_w1", width, 2 * rank, spread=width**-0.5)
            add(f"{att}.time_decay_w2", 2 * rank, width, spread=0.1)
        if version == 7:
            mixes(f"{att}.", ["x_r", "x_w", "x_k", "x_v", "x_a", "x_g", "w0", "a0", "v0", "k_k", "k_a"])
            mixes(f"{ffn}.", ["x_k"])
            add(f"{att}.r_k", heads, head, spread=0.1)
            for name, size in zip("wavg", (2 * rank, 2 * rank, rank, 4 * rank), strict=True):
                add(f"{att}.{name}1", width, size, spread=width**-0.5)
                add(f"{att}.{name}2", size, width, spread=size**-0.5)
    norm("ln_out")
    matrix("head", vocabulary, width)
    weights["head.weight"] = weights["head.weight"].T.contiguous().T  # stored as a view, as some trainers leave it
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(weights, path)
    if vocabulary == VOCABULARY:
        byte_tokenizer().save(str(path.with_name("tokenizer.json")))
    return path


@cache
def _package(seven):
    """It chooses between version 7 and the others when it is imported."""
    os.environ.update(RWKV_V7_ON=str(int(seven)), RWKV_JIT_ON="0", RWKV_CUDA_ON="0")
    spec = importlib.util.find_spec("rwkv.model")
    with warnings.catch_warnings(action="ignore"):
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def rwkv_reference(path, version):
    with contextlib.redirect_stdout(io.StringIO()):
        return _package(version == 7).RWKV(str(path).removesuffix(".pth"), "cpu fp32")


def rwkv_logits(model, tokens, state=None):
    return model.forward(list(tokens), state, full_output=True)[0].numpy()
