"""Undoes what the converter did to a model's tensors: it joins some, stacks experts, and reorders rows."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import ModelError
from roundhouse.core.formats.gguf_header import GgufHeader
from roundhouse.models.gguf.config import read_config
from roundhouse.models.gguf.names import layer_prefix, names_of
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.gguf_tensors import GgufTensor
from roundhouse.weights.json_config import Config

Order = NDArray[np.intp]
Views = Iterator[tuple[str, GgufTensor]]

# These rotate neighbouring values of a head, where `transformers` pairs its two halves.
ROTATES_NEIGHBOURS = ("llama", "smollm3", "mistral3", "granite", "granitemoe", "granite_swa")
_UNUSED = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\.|rope_f(reqs|actors_long|actors_short)\.weight$")
_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(.*?)(\.weight|\.bias|)", re.DOTALL)


def translate(checkpoint: Checkpoint) -> Config:
    """Give its tensors the names and forms of `transformers`, and return the config that goes with them."""
    assert checkpoint.gguf
    translation = Translation(checkpoint.gguf, checkpoint.gguf_tensors)
    checkpoint.translate(translation.views)
    for name in list(checkpoint):
        shape = checkpoint.shape(name)
        if name.endswith("A_log"):
            checkpoint.derive(name, shape, {name: shape}, lambda rate: np.log(np.maximum(-rate, 1e-38)))
        elif ".time_maa_w" in name and name[-1] in "12":
            checkpoint.derive(name, (*shape[:-2], *shape[:-3:-1]), {name: shape}, lambda each: each.swapaxes(-1, -2))
    return translation.config


def translate_adapter(adapter: Checkpoint, base: Checkpoint) -> Config:
    """The same for a LoRA. Returns PEFT's config."""
    assert adapter.gguf
    keys, pairs = Config(adapter.gguf.name, adapter.gguf.short_values), adapter.gguf_tensors
    if not adapter.gguf.is_adapter:
        raise ModelError(f"{keys.name} is a whole model, not an adapter.")
    if not base.gguf or base.gguf.architecture != adapter.gguf.architecture:
        raise ModelError(
            f"{keys.name} needs a base that is a GGUF file of the architecture {adapter.gguf.architecture:.80}."
        )
    keys.only("adapter.type", "lora")
    keys.only("adapter.alora.invocation_tokens")
    translation = Translation(base.gguf, base.gguf_tensors)

    def views(name: str, up: GgufTensor) -> Views:
        stem = name.removesuffix(".lora_b")
        if name.endswith(".lora_a") and f"{name[:-1]}b" in pairs:
            return
        if (down := pairs.get(f"{stem}.lora_a")) is None or stem == name or down.shape[:-2] != up.shape[:-2]:
            yield name, up
            return
        for own, view in translation.views(stem, up):
            expert, prefix = re.search(r"experts\.(\d+)", own), f"base_model.model.{own.removesuffix('.weight')}"
            yield (
                f"{prefix}.lora_A.weight",
                replace(down.matrix(int(expert[1])) if expert else down, tiling=view.tiling),
            )
            yield f"{prefix}.lora_B.weight", replace(view, tiling=None)

    adapter.translate(views)
    return Config(keys.name, {"lora_alpha": keys.get("adapter.lora.alpha") or None})


def paired_halves(rows: int, head_dim: int) -> Order:
    """The stored row of each, in a projection that is stored with `ROTATES_NEIGHBOURS`."""
    return np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()


class Translation:
    def __init__(self, header: GgufHeader, tensors: Mapping[str, GgufTensor]) -> None:
        self.config, self._architecture = read_config(header, tensors), header.architecture
        self._keys, self._tensors = Config(header.name, header.short_values), tensors

    def views(self, name: str, tensor: GgufTensor) -> Views:
        """A tensor that is not known keeps its name, and is reported when the checkpoint is verified."""
        match, architecture = _NAME.fullmatch(name), self._architecture
        assert match
        layer, stem, ending = match.groups()
        if _UNUSED.match(name) or (layer and int(layer) >= self.config.count("num_hidden_layers")):
            return
        names, prefix = (
            names_of(architecture, in_layer=bool(layer)),
            f"{layer_prefix(architecture)}.{layer}." * bool(layer),
        )
        try:
            for part, view in self._parts(layer, stem, tensor) if layer else [(stem, tensor)]:
                if part not in names:
                    yield name, tensor
                    continue
                own = prefix + (names[part].removesuffix("!") if names[part].endswith("!") else names[part] + ending)
                if "{}" in own:
                    yield from ((own.format(each), view.matrix(each)) for each in range(min(view.shape[0], 4096)))
                else:
                    yield own, self._restored(int(layer), part, view) if layer else view
        except (ValueError, IndexError, ZeroDivisionError):  # from dividing its rows
            raise ModelError(
                f"The tensor {name} has the shape {tensor.shape}, which the file's keys contradict."
            ) from None

    def _parts(self, layer: str, stem: str, tensor: GgufTensor) -> Views:
        """Those that it is joined from, under the names that they would have."""
        count, rows = self.config.count, tensor.shape[0]
        if stem == "ffn_gate_up_exps":
            half = tensor.shape[1] // 2
            if self._architecture == "gptoss":  # Ollama's alternate
                raise ModelError("Its experts are joined as an early version of Ollama joined them.")
            yield "ffn_gate_exps", replace(tensor, within=(0, half))
            yield "ffn_up_exps", replace(tensor, within=(half, 2 * half))
        elif stem == "ffn_up_shexp" and f"blk.{layer}.ffn_gate_shexp.weight" not in self._tensors:
            yield from _cut(tensor, ffn_gate_shexp=rows // 2, ffn_up_shexp=rows // 2)
        elif stem == "attn_qkv" and self._architecture != "phi3" and f"blk.{layer}.ssm_out.weight" not in self._tensors:
            keys = count("num_key_value_heads") * count("head_dim")
            yield from _cut(tensor, attn_q=rows - 2 * keys, attn_k=keys, attn_v=keys)
        elif stem == "attn_qkv_gate":
            values = count("linear_num_value_heads") * count("linear_value_head_dim")
            yield from _cut(tensor, attn_qkv=rows - values, attn_gate=values)
        elif stem == "ssm_beta_alpha":
            yield from _cut(tensor, ssm_beta=rows // 2, ssm_alpha=rows // 2)
        elif stem == "ssm_ba":  # all that is for one key head lies together
            order = np.arange(rows).reshape(count("linear_num_key_heads"), 2, -1)
            yield from (
                (name, tensor.reordered(order[:, at].ravel())) for at, name in enumerate(["ssm_beta", "ssm_alpha"])
            )
        elif stem == "time_mix_lerp_fused":
            letters = "wkvrg" if self._architecture == "rwkv6" else "rwkvag"
            yield from _cut(tensor, **{f"time_mix_lerp_{each}": 1 for each in letters})
        else:
            yield stem, tensor

    def _restored(self, layer: int, stem: str, tensor: GgufTensor) -> GgufTensor:
        architecture, rows = self._architecture, tensor.shape[0]
        if stem in ("attn_q", "attn_k") and architecture in ROTATES_NEIGHBOURS:
            return tensor.reordered(paired_halves(rows, self.config.count("head_dim")))
        if stem in ("ssm_conv1d", "shortconv.conv"):
            tensor = tensor.reshaped(rows, 1, -1)
        elif stem == "ffn_gate_inp_shexp":
            tensor = tensor.reshaped(1, -1)
        elif stem in ("time_mix_r_k", "time_mix_first"):
            tensor = tensor.reshaped(-1, self._keys.count(f"{architecture}.wkv.head_size"))
        elif stem in ("time_mix_output", "channel_mix_value"):
            every = self._keys.count(f"{architecture}.rescale_every_n_layers", 0, least=0)
            tensor = replace(tensor, factor=2.0 ** min(layer // every, 64) if every else 1)
        # Ollama calls Qwen3-Next qwen35moe too. Only that has this joined tensor, and its heads keep their order.
        usual = architecture.startswith("qwen35") and f"blk.{layer}.ssm_ba.weight" not in self._tensors
        tiled = self._keys.flag(f"{architecture}.ssm.v_head_reordered", usual)
        return self._grouped(stem, tensor) if tiled else tensor

    def _grouped(self, stem: str, tensor: GgufTensor) -> GgufTensor:
        """Qwen3.5 has the value heads of one key head together. The file has each one's first, then each second."""
        keys, heads, size = map(
            self.config.count, ("linear_num_key_heads", "linear_num_value_heads", "linear_value_head_dim")
        )
        if stem == "ssm_out" and heads != keys:
            return replace(tensor, tiling=(heads // keys, size))
        if stem in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
            size = 1
        elif stem not in ("attn_qkv", "attn_gate", "ssm_conv1d"):
            return tensor
        order = np.arange(tensor.shape[0])
        order[-heads * size :] = order[-heads * size :].reshape(heads // keys, keys, size).swapaxes(0, 1).ravel()
        return tensor.reordered(order)


def _cut(tensor: GgufTensor, **heights: int) -> Views:
    if sum(heights.values()) != tensor.shape[0] or min(heights.values()) < 1:
        raise ValueError
    for (name, height), stop in zip(heights.items(), accumulate(heights.values()), strict=True):
        yield name, tensor.cut(stop - height, stop)
