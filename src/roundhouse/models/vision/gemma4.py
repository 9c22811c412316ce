"""Gemma 4's tower."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from roundhouse.core.errors import ModelError
from roundhouse.models.common.layers import SandwichLayer, SelfAttention
from roundhouse.models.vision.tiling import Filling
from roundhouse.models.vision.tower import Places, Step, Tower, dense
from roundhouse.runtime.architecture import Floats
from roundhouse.runtime.cache import KVCache
from roundhouse.runtime.ops import Ops, T
from roundhouse.runtime.rope import Rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Linear, Norm, Weight

_BICUBIC = 3
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


@dataclass(frozen=True)
class _Clipped:
    linear: Linear
    bounds: Sequence[float]  # none, or `_BOUNDS`

    def __call__(self, ops: Ops[T], x: T) -> T:
        if not self.bounds:
            return ops.linear(x, self.linear)[0]
        return ops.clamp(ops.linear(ops.clamp(x, *self.bounds[:2]), self.linear)[0], *self.bounds[2:])


@dataclass(frozen=True)
class _Attention:
    projections: Sequence[_Clipped]  # of the queries, the keys, the values and the result
    core: SelfAttention  # whose own projections are not used
    value_norm: Norm

    @property
    def cache(self) -> KVCache:
        return self.core.cache

    def weights(self) -> Sequence[Weight]:
        return [*(each.linear for each in self.projections), *(self.core.head_norms or ()), self.value_norm]

    def forward(self, ops: Ops[T], x: T) -> T:
        query, key, value = (each(ops, x) for each in self.projections[:3])
        return self.projections[3](ops, self.core.attend(ops, query, key, ops.rms_norm(value, self.value_norm)))


@dataclass(frozen=True)
class _Mlp:
    gate: _Clipped
    up: _Clipped
    down: _Clipped

    def weights(self) -> Sequence[Weight]:
        return [self.gate.linear, self.up.linear, self.down.linear]

    def forward(self, ops: Ops[T], x: T) -> T:
        return self.down(ops, ops.geglu(self.gate(ops, x), self.up(ops, x)))


class Gemma4(Tower):
    spellings: ClassVar = {
        r"^(model\.)?vision_tower\.": "v.",
        r"patch_embedder\.input_proj": "patch_embd",
        r"patch_embedder\.position_embedding_table": "position_embd.weight",
        r"^v\.encoder\.layers": "v.blk",
        r"\.linear\.": ".",
        r"self_attn\.o_proj": "attn_out",
        r"self_attn\.([qkv])(_proj)?": r"attn_\1",
        r"mlp\.(gate|up|down)_proj": r"ffn_\1",
        r"input_layernorm": "ln1",
        r"post_attention_layernorm": "attn_post_norm",
        r"pre_feedforward_layernorm": "ln2",
        r"post_feedforward_layernorm": "ffn_post_norm",
        r".*embed_vision\.embedding_projection": "mm.input_projection",
    }
    marker = "<|image|>"
    around = ("<|image>", "<image|>")
    pools = True

    def __init__(self, whole: Config, processor: Config, checkpoint: Checkpoint, width: int) -> None:
        usual = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12}
        config, text = (
            whole.section("vision_config").with_defaults(**usual, patch_size=16),
            whole.section("text_config"),
        )
        config = config.changed(layer_norm_eps=config.get("rms_norm_eps"), hidden_act=config.get("hidden_activation"))
        processor.only("do_normalize", False)
        processor = processor.with_defaults(resample=_BICUBIC).changed(image_mean=None, image_std=None)
        super().__init__(config, processor, checkpoint, width)
        config.only("num_key_value_heads", self.heads)
        self.filler = text.count("pad_token_id", 0, least=0)
        self.bidirectional = text.get("use_bidirectional_attention") == "vision"
        self.merge = config.count("pooling_kernel_size", 3)
        self.tokens = processor.count("picture_tokens", processor.get("max_soft_tokens", 280))
        self.tiling = Filling(self.patch * self.merge, self.resample, self.tokens)
        shape = self.shape("v.position_embd.weight")
        if len(shape) != 3 or shape[::2] != (2, self.size) or shape[1] < self.tokens * self.merge:
            raise ModelError(f"It has too few positions for {self.tokens} tokens.")
        rope = self.axial_rope(config.section("rope_parameters").number("rope_theta", 100), (1, 0))
        norm, linear = (
            self._unweighted("mm.norm", self.size),
            dense("mm.input_projection", self.size, width, bias=False),
        )
        projector = Step([norm, linear], lambda ops, xs: ops.linear(ops.rms_norm(xs[0], norm), linear))
        self.build([self._layer(f"v.blk.{index}", rope) for index in range(self.count)], projector)

    def _unweighted(self, name: str, size: int) -> Norm:
        self.checkpoint.define(f"{name}.weight", (size,), lambda: np.ones(size, np.float32))
        return Norm(name, size, self.epsilon)

    def _layer(self, prefix: str, rope: Rope) -> SandwichLayer:
        """Each half of a head turns by itself. Reordered, its first quarters pair with its second ones, as usual."""
        size, inner, checkpoint = self.size, self.heads * self.padded, self.checkpoint
        paired, share = np.arange(self.head_dim).reshape(2, 2, -1).swapaxes(0, 1).ravel(), self.head_dim / self.padded

        def clipped(name: str, inputs: int, outputs: int) -> _Clipped:
            names = [full for each in _BOUNDS if (full := f"{prefix}.{name}.{each}") in checkpoint]
            bounds = [checkpoint.number(each) for each in names] if len(names) == len(_BOUNDS) else []
            return _Clipped(dense(f"{prefix}.{name}", inputs, outputs, bias=False), bounds)

        def head_norm(letter: str) -> Norm:
            """The zeros that fill a head up must not count in its mean."""
            name = f"{prefix}.attn_{letter}_norm.weight"
            checkpoint.derive(name, (self.head_dim,), {name: (self.head_dim,)}, lambda each: each * math.sqrt(share))
            for each in (name, f"{prefix}.attn_{letter}.weight"):
                self.widen_heads(each, order=None if letter == "v" else paired)
            return Norm(name.removesuffix(".weight"), self.padded, self.epsilon * share)

        self._unweighted(f"{prefix}.attn_v_norm", self.head_dim)
        self.widen_heads(f"{prefix}.attn_out.weight", axis=1)
        projections = [*(clipped(f"attn_{each}", size, inner) for each in "qkv"), clipped("attn_out", inner, size)]
        head_norms = head_norm("q"), head_norm("k")
        core = SelfAttention(projections[0].linear, projections[3].linear, self.attention(1), rope, head_norms)
        gate, up = (clipped(f"ffn_{each}", size, self.mlp_size) for each in ("gate", "up"))
        norms = [
            Norm(f"{prefix}.{each}", size, self.epsilon) for each in ("ln1", "ln2", "attn_post_norm", "ffn_post_norm")
        ]
        mixer, mlp = (
            _Attention(projections, core, head_norm("v")),
            _Mlp(gate, up, clipped("ffn_down", self.mlp_size, size)),
        )
        return SandwichLayer(norms[0], mixer, norms[1], mlp, *norms[2:])

    def kernel(self, *stored: Floats) -> Floats:
        if stored[0].ndim == 4:
            return stored[0]
        return stored[0].reshape(self.size, self.patch, self.patch, 3).transpose(0, 3, 1, 2)

    def positions(self, places: Places) -> Floats:
        return np.asarray(self.table[0, places[:, 1]] + self.table[1, places[:, 0]])

    @cached_property
    def _standard(self) -> list[Floats]:
        return [self.checkpoint.read(name) for name in ("v.std_bias", "v.std_scale") if name in self.checkpoint]

    def joined(self, rows: Floats) -> Floats:
        pooled = super().joined(rows) * np.float32(math.sqrt(self.size))
        return (pooled - self._standard[0]) * self._standard[1] if self._standard else pooled
