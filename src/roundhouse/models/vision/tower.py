"""What the towers have in common. Their tensors go by llama.cpp's names, whichever file they come from.

A tower's `encoder` has a row for each patch of a tile. Squares of neighbouring patches are then joined, and its
`projector` makes a token's row of each. Patches are laid out square by square, so joining them moves nothing.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import ModelError
from roundhouse.models.common.layers import PlainMlp, PreNormLayer, SelfAttention
from roundhouse.models.vision.tiling import Pixels, Size, Square
from roundhouse.runtime.architecture import Architecture, Floats, Head, Layer
from roundhouse.runtime.cache import KVCache
from roundhouse.runtime.ops import Attention, Ops
from roundhouse.runtime.rope import Rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.memory_map import round_up
from roundhouse.weights.parameters import Embedding, LayerNorm, Linear, Weight
from roundhouse.weights.quantize import LANES

Places = NDArray[np.intp]  # each patch's row and column


@dataclass(frozen=True)
class Step:
    """A layer that keeps to its row."""

    own: Sequence[Weight]
    forward: Callable[[Ops[Any], Sequence[Any]], Sequence[Any]]
    cache: None = None

    def weights(self) -> Sequence[Weight]:
        return self.own


class Part(Architecture):
    """Layers that are given their first rows, of this width."""

    def __init__(self, width: int, layers: Sequence[Any], rows: int) -> None:
        super().__init__(Embedding("", 0, width), layers, Head(), rows)

    def input_weights(self) -> list[Weight]:
        return []


class Tower:
    """A family sets what differs, and gives its `layers` and its `projector`."""

    spellings: ClassVar[Mapping[str, str]]  # patterns in the names of `transformers` and Ollama, and what they become
    marker: ClassVar[str]  # the token that the chat template writes for a picture
    framed: ClassVar[str] = "{}"  # the same, with what the template puts around it
    around: ClassVar[tuple[str, str]] = ("", "")  # the tokens before and after a tile's own
    filler: int | None = None  # the id of a tile's tokens, if not the marker's
    bidirectional = False  # whether they see each other in the language model
    depth = 1  # the rows that a token gets: all but the first are added after the language model's first layers
    pools = False  # patches are joined by their mean, and not end to end
    merge: int  # patches along a square's side
    tokens: int  # the most of one tile
    tiling: Square

    def __init__(self, config: Config, processor: Config, checkpoint: Checkpoint, width: int) -> None:
        """`width` is the language model's."""
        self.checkpoint, self.width = checkpoint, width
        checkpoint.rename(self._tensor_name)
        self.size, self.heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.patch, self.head_dim = config.count("patch_size"), config.count("head_dim", self.size // self.heads)
        self.count, self.epsilon = config.count("num_hidden_layers", most=4096), config.number("layer_norm_eps", 1e-6)
        self.mlp_size, self.padded = config.count("intermediate_size"), round_up(self.head_dim, LANES)
        if self.size % LANES or self.mlp_size % LANES:
            raise ModelError(f"Its sizes are no multiples of {LANES}.")
        config.only("hidden_act", "gelu_pytorch_tanh")
        for key in ("do_resize", "do_rescale"):
            processor.only(key, True)
        self.resample = processor.count("resample", least=0, most=5)
        scale = processor.number("rescale_factor", 1 / 255)
        mean, deviation = (_colours(processor, key) for key in ("image_mean", "image_std"))
        self._factor, self._shift = scale / deviation, mean / deviation

    def build(self, layers: Sequence[Layer | Step], projector: Step) -> None:
        area = 3 * self.patch**2
        patches = Linear(
            round_up(area, LANES), (("v.patch_embd", self.size),), "v.patch_embd.bias" in self.checkpoint, True
        )
        sources = {name: self.shape(name) for name in self.checkpoint if name.startswith("v.patch_embd.weight")}
        self.checkpoint.derive(
            "v.patch_embd.weight",
            (self.size, patches.inputs),
            sources or {"v.patch_embd.weight": ()},
            lambda *kernels: np.pad(self.kernel(*kernels).reshape(self.size, -1), ((0, 0), (0, -area % LANES))),
        )

        def embed(ops: Ops[Any], xs: Sequence[Any]) -> Sequence[Any]:
            pixels, positions = ops.split(xs[0], [patches.inputs, self.size])
            return [ops.add(ops.linear(pixels, patches)[0], positions)]

        rows, joined = self.tokens * self.merge**2, self.size * (1 if self.pools else self.merge**2)
        self.encoder = Part(patches.inputs + self.size, [Step([patches], embed), *layers], rows)
        self.projector = Part(self.depth * joined, [projector], self.tokens)
        self.checkpoint.verify([*self.encoder.weights(), *self.projector.weights()], others=True)

    def text(self, size: Size) -> str:
        """What stands in a prompt for a picture of that size. It has the marker once for each tile."""
        return self.marker

    def grids(self, size: Size) -> list[tuple[int, int]]:
        """The rows and columns of each tile's tokens."""
        side = self.patch * self.merge
        return [(height // side, width // side) for width, height in self.tiling.sizes(size)]

    def inputs(self, tile: Pixels) -> tuple[Floats, Places]:
        """Of the encoder: each patch's pixels, and then the embedding of its place."""
        merge, patch = self.merge, self.patch
        down, across = (each // (merge * patch) for each in tile.shape[:2])
        pixels = tile[: down * merge * patch, : across * merge * patch] * self._factor - self._shift
        patches = pixels.reshape(down, merge, patch, across, merge, patch, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        places = np.indices((down * merge, across * merge)).reshape(2, down, merge, across, merge)
        places = places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        rows = np.zeros((len(places), self.encoder.embedding.hidden_size), np.float32)
        rows[:, : 3 * patch**2], rows[:, -self.size :] = patches.reshape(len(rows), -1), self.positions(places)
        return rows, places

    def joined(self, rows: Floats) -> Floats:
        """From the encoder's results to the projector's inputs."""
        squares = rows.reshape(-1, self.merge**2, self.depth, self.size)
        return np.asarray(squares.mean(1) if self.pools else squares.swapaxes(1, 2)).reshape(len(squares), -1)

    def positions(self, places: Places) -> Floats:
        raise NotImplementedError

    def kernel(self, *stored: Floats) -> Floats:
        """Of the patches' embedding, as [output][colour][row][column]."""
        return stored[0]

    @cached_property
    def table(self) -> Floats:
        """Of the places' embeddings."""
        return self.checkpoint.read("v.position_embd.weight")

    @property
    def table_bytes(self) -> int:
        return 4 * math.prod(self.shape("v.position_embd.weight"))

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.checkpoint:
            raise ModelError(f"The weights lack the tensor {name}.")
        return self.checkpoint.shape(name)

    def _tensor_name(self, name: str) -> str:
        for pattern, replacement in self.spellings.items():
            name = re.sub(pattern, replacement, name)
        return name

    def attention(self, divisor: float) -> Attention:
        """No key outlives its layer, so all share one cache."""
        return Attention(self.heads, KVCache(0, self.heads, self.padded), divisor)

    def widen_heads(self, name: str, axis: int = 0, order: NDArray[np.intp] | None = None) -> None:
        """The kernels take heads in multiples of 16 values, so zeros fill them up. `order` is of a head's own."""
        if self.padded == self.head_dim and order is None:
            return

        def widened(stored: Floats) -> Floats:
            heads = np.moveaxis(stored, axis, -1).reshape(*np.delete(stored.shape, axis), -1, self.head_dim)
            wider = np.zeros((*heads.shape[:-1], self.padded), np.float32)
            wider[..., : self.head_dim] = heads if order is None else heads[..., order]
            return np.moveaxis(wider.reshape(*wider.shape[:-2], -1), -1, axis)

        shape = list(stored := self.shape(name))
        shape[axis] = shape[axis] // self.head_dim * self.padded
        self.checkpoint.derive(name, tuple(shape), {name: stored}, widened)

    def axial_rope(self, theta: float, axes: tuple[int, int]) -> Rope:
        """Half of a head's pairs turn by one axis of a patch's place, and half by the other."""
        frequencies = (theta ** -(np.arange(0, self.head_dim // 2, 2) / (self.head_dim // 2))).tolist()
        by_axis = tuple(axis for axis in axes for _ in frequencies)
        return Rope(tuple(2 * frequencies), 1, 2**24, self.padded, 2**24, axes=by_axis)

    def block(self, index: int, rope: Rope | None = None) -> PreNormLayer:
        """A vision transformer's usual layer."""
        prefix, size, inner = f"v.blk.{index}", self.size, self.heads * self.padded
        names = ["qkv"] if f"{prefix}.attn_qkv.weight" in self.checkpoint else ["q", "k", "v"]
        qkv = Linear(size, tuple((f"{prefix}.attn_{name}", 3 * inner // len(names)) for name in names), bias=True)
        for name, _ in qkv.tensors():
            self.widen_heads(name)
        self.widen_heads(f"{prefix}.attn_out.weight", axis=1)
        up, down = f"{prefix}.ffn_up", f"{prefix}.ffn_down"
        if self.shape(f"{up}.weight") == (size, self.mlp_size) != (self.mlp_size, size):  # as early GGUF files have it
            up, down = down, up
        return PreNormLayer(
            LayerNorm(f"{prefix}.ln1", size, self.epsilon),
            SelfAttention(qkv, dense(f"{prefix}.attn_out", inner, size), self.attention(self.head_dim), rope),
            LayerNorm(f"{prefix}.ln2", size, self.epsilon),
            PlainMlp(dense(up, size, self.mlp_size), dense(down, self.mlp_size, size), "gelu_tanh"),
        )

    def last_norm(self) -> Step:
        norm = LayerNorm("v.post_ln", self.size, self.epsilon)
        return Step([norm], lambda ops, xs: [ops.layer_norm(xs[0], norm), *xs[1:]])


def dense(name: str, inputs: int, outputs: int, *, bias: bool = True) -> Linear:
    return Linear(inputs, ((name, outputs),), bias)


def _colours(processor: Config, key: str) -> Floats:
    values = processor.get(key, [0.5] * 3)
    if not (isinstance(values, list) and len(values) == 3 and all(type(each) in (int, float) for each in values)):
        raise processor.wrong(key, "three numbers")
    return np.array(values, np.float32)
