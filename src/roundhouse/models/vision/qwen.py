"""The tower of Qwen3-VL and Qwen3.5. The first also hands the language model what some earlier layers give."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from roundhouse.core.errors import ModelError
from roundhouse.models.common.layers import PlainMlp, PreNormLayer
from roundhouse.models.vision.tiling import Bounded
from roundhouse.models.vision.tower import Places, Step, Tower, dense
from roundhouse.runtime.architecture import Floats
from roundhouse.runtime.ops import Ops, T
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import LayerNorm

_BICUBIC = 3
_TOKENS = 2048  # by default. Its own limit is eight times that, which takes a CPU many minutes and gigabytes


@dataclass(frozen=True)
class _Block(PreNormLayer):
    is_tapped: bool

    def forward(self, ops: Ops[T], xs: Sequence[T]) -> Sequence[T]:
        [x] = super().forward(ops, xs)
        return [x, *xs[1:], *[x] * self.is_tapped]


class Qwen3(Tower):
    spellings: ClassVar = {
        r"^(model\.)?visual\.": "v.",
        r"patch_embed(\.proj)?": "patch_embd",
        r"pos_embed": "position_embd",
        r"^v\.blocks": "v.blk",
        r"attn\.qkv": "attn_qkv",
        r"attn\.proj": "attn_out",
        r"norm([12])": r"ln\1",
        r"mlp\.linear_fc1": "ffn_up",
        r"mlp\.linear_fc2": "ffn_down",
        r"^v\.merger\.norm": "v.post_ln",
        r"^v\.merger\.linear_fc1": "mm.0",
        r"^v\.merger\.linear_fc2": "mm.2",
        r"deepstack_merger(?:_list)?\.(\d+)\.(linear_)?": r"deepstack.\1.",
    }
    marker = "<|image_pad|>"
    framed = "<|vision_start|>{}<|vision_end|>"

    def __init__(self, whole: Config, processor: Config, checkpoint: Checkpoint, width: int) -> None:
        given = whole.section("vision_config").with_defaults(hidden_size=1152, intermediate_size=4304, patch_size=16)
        config = given.changed(num_attention_heads=given.get("num_heads", 16), num_hidden_layers=given.get("depth", 27))
        super().__init__(config, processor.with_defaults(resample=_BICUBIC), checkpoint, width)
        self.merge, size = config.count("spatial_merge_size", 2), processor.section("size")
        area = (self.patch * self.merge) ** 2
        least = processor.count("min_pixels", size.get("shortest_edge", 56 * 56)) / area
        most = processor.count("max_pixels", size.get("longest_edge", 28 * 28 * 1280), most=2**40) / area
        most = max(1, min(most, processor.get("picture_tokens", _TOKENS)))
        self.tiling = Bounded(self.patch * self.merge, self.resample, least := min(least, most), most)
        # Rounding both sides up can pass the fewest by the longer one, which is up to 200 times the other.
        self.tokens = math.ceil(max(most, least + math.sqrt(200 * least) + math.sqrt(least) + 1))
        self._side = math.isqrt(count := self.shape("v.position_embd.weight")[0])
        if self._side**2 != count or self.shape("v.position_embd.weight")[1:] != (self.size,):
            raise ModelError("Its positions are not a square.")
        numbers = sorted({int(name.split(".")[2]) for name in checkpoint if name.startswith("v.deepstack.")})
        listed = config.counts("deepstack_visual_indexes", least=0)[: len(numbers)]
        tapped = numbers if checkpoint.gguf and not listed else listed  # llama.cpp numbers them by their layers
        self.depth, joined = 1 + len(numbers), self.size * self.merge**2
        if sorted(set(tapped) & set(range(self.count))) != tapped or len(tapped) != len(numbers):
            raise config.wrong("deepstack_visual_indexes", f"{len(numbers)} of its layers, in order")
        names = [("mm.0", "mm.2"), *((f"v.deepstack.{each}.fc1", f"v.deepstack.{each}.fc2") for each in numbers)]
        mlps = [PlainMlp(dense(up, joined, joined), dense(down, joined, width), "gelu") for up, down in names]
        norms = [LayerNorm(f"v.deepstack.{each}.norm", joined, self.epsilon) for each in numbers]

        def project(ops: Ops[Any], xs: Sequence[Any]) -> Sequence[Any]:
            last, *earlier = ops.split(xs[0], [joined] * self.depth)
            inputs = [last, *map(ops.layer_norm, earlier, norms)]
            return [mlp.forward(ops, x) for mlp, x in zip(mlps, inputs, strict=True)]

        rope = self.axial_rope(config.section("rope_parameters").number("rope_theta", 10_000), (0, 1))
        blocks = [_Block(**vars(self.block(index, rope)), is_tapped=index in tapped) for index in range(self.count)]
        weights = [*norms, *(each for mlp in mlps for each in mlp.weights())]
        self.build([*blocks, self.last_norm()], Step(weights, project))

    def kernel(self, *stored: Floats) -> Floats:
        """It is for two frames of a film, and a picture is the same in both."""
        return np.asarray(sum(each.reshape(self.size, 3, -1, self.patch**2).sum(2) for each in stored))

    def positions(self, places: Places) -> Floats:
        """The table is stretched from corner to corner of the picture."""
        last, table = self._side - 1, self.table.reshape(self._side, self._side, -1)
        for axis, count in enumerate(places[-1] + 1):
            exact = np.linspace(0, last, count, dtype=np.float32)
            lower = exact.astype(np.intp)
            share = np.expand_dims(exact - np.floor(exact), (1 - axis, 2))
            table = table.take(lower, axis) * (1 - share) + table.take(np.minimum(lower + 1, last), axis) * share
        return table[places[:, 0], places[:, 1]]
