"""BERT, RoBERTa, XLM-RoBERTa, DistilBERT, and from GGUF Nomic's BERT, which has a rope and a gated MLP.

A text is one bidirectional chunk, whose embeddings are given.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from roundhouse.models.common.layers import GatedMlp, Mlp, PlainMlp, SelfAttention
from roundhouse.models.common.rope_config import read_rope
from roundhouse.runtime.architecture import Architecture, Floats, Head
from roundhouse.runtime.cache import KVCache
from roundhouse.runtime.ops import Attention, Ops, T
from roundhouse.runtime.stage import Stage
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Embedding, LayerNorm, Linear, Weight
from roundhouse.weights.quantize import LANES

_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
_NAMES = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
_NAMES_AFTER = ("attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm")
_DISTILLED = ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin")
_DISTILLED_AFTER = ("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm")
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
_DISTILLED_SIZES = ("dim", "hidden_dim", "n_heads", "n_layers")


def is_implemented(config: Config, paths: Mapping[str, Path]) -> bool:
    """Whatever is not runs through `transformers`."""
    kind = config.get("model_type")
    if kind not in ("bert", "distilbert", *_ROBERTAS, *["nomic_bert"] * ("config.json" not in paths)):
        return False
    hidden_size, intermediate_size, heads, _ = map(config.count, _DISTILLED_SIZES if kind == "distilbert" else _SIZES)
    tokenizer = str(Config.load(paths, "tokenizer_config.json").get("tokenizer_class", "BertTokenizer"))
    wordpiece = kind not in _ROBERTAS and tokenizer.removeprefix("Distil").removesuffix("Fast") == "BertTokenizer"
    return (
        config.get("activation" if kind == "distilbert" else "hidden_act", "gelu") == "gelu"
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not any(map(config.get, ("is_decoder", "pruned_heads", "quantization_config", "auto_map")))
        and not (hidden_size % (heads * LANES) or intermediate_size % LANES)
        and (wordpiece or "tokenizer.json" in paths)
    )


def _tensor_name(name: str) -> str:
    """Without the prefix that a model with a head has, and with today's names for a norm's tensors."""
    name = re.sub(r"^(bert|roberta|distilbert)\.", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


@dataclass(frozen=True)
class BertLayer:
    """It normalises after each sum."""

    mixer: SelfAttention
    mixer_norm: LayerNorm
    mlp: Mlp
    mlp_norm: LayerNorm

    @property
    def cache(self) -> KVCache:
        return self.mixer.cache

    def weights(self) -> Sequence[Weight]:
        return [*self.mixer.weights(), self.mixer_norm, *self.mlp.weights(), self.mlp_norm]

    def forward(self, ops: Ops[T], xs: Sequence[T]) -> Sequence[T]:
        x = ops.layer_norm(ops.add(self.mixer.forward(ops, xs[0]), xs[0]), self.mixer_norm)
        return [ops.layer_norm(ops.add(self.mlp.forward(ops, x), x), self.mlp_norm)]


class Bert(Architecture):
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        checkpoint.rename(_tensor_name)
        self.kind = config.get("model_type")
        distilled = self.kind == "distilbert"
        size, self.intermediate_size, heads, count = map(config.count, _DISTILLED_SIZES if distilled else _SIZES)
        epsilon, positions = config.number("layer_norm_eps", 1e-12), config.count("max_position_embeddings", 512)
        rope = read_rope(config, size // heads, positions, 1000) if self.kind == "nomic_bert" else None
        self._positions = None if rope else Embedding("embeddings.position_embeddings", positions, size)
        self._first_position = config.count("pad_token_id", 1, least=0) + 1 if self.kind in _ROBERTAS else 0
        self.type_vocab_size = 0 if distilled else config.count("type_vocab_size", 2)
        self._types = None if distilled else Embedding("embeddings.token_type_embeddings", self.type_vocab_size, size)
        self._norm = LayerNorm("embeddings.LayerNorm", size, epsilon)
        attention = Attention(heads, KVCache(0, heads, size // heads))  # no key outlives its layer, so all share one

        def layer(index: int) -> BertLayer:
            names = (*_DISTILLED, *_DISTILLED_AFTER) if distilled else (*_NAMES, *_NAMES_AFTER)
            prefix, mlp_size = f"{'transformer' if distilled else 'encoder'}.layer.{index}", self.intermediate_size
            *qkv, out, mixer_norm, up, down, mlp_norm = (f"{prefix}.{name}" for name in names)
            inputs = Linear(size, tuple((name, size) for name in qkv), bias=not rope)
            narrowing = Linear(mlp_size, ((down, size),), bias=not rope)
            mlp: Mlp = PlainMlp(Linear(size, ((up, mlp_size),), bias=True), narrowing, "gelu")
            if rope:
                mlp = GatedMlp(Linear(size, ((f"{prefix}.intermediate.gate", mlp_size), (up, mlp_size))), narrowing)
            return BertLayer(
                SelfAttention(inputs, Linear(size, ((out, size),), bias=not rope), attention, rope),
                LayerNorm(mixer_norm, size, epsilon),
                mlp,
                LayerNorm(mlp_norm, size, epsilon),
            )

        words = Embedding("embeddings.word_embeddings", config.count("vocab_size"), size)
        super().__init__(words, list(map(layer, range(min(count, 4096)))), Head(), positions - self._first_position)
        checkpoint.verify(self.weights(), others=True)  # such as the head that it was pre-trained with

    def input_weights(self) -> list[Weight]:
        return [*(table for table in (self.embedding, self._positions, self._types) if table), self._norm]

    def embed(self, stage: Stage, ids: Sequence[int], types: Sequence[int]) -> Floats:
        positions = range(self._first_position, self._first_position + len(ids))
        rows = stage.embed(self.embedding, ids)
        rows = rows + stage.embed(self._positions, positions) if self._positions else rows
        return rows + stage.embed(self._types, types) if self._types else rows

    def before_layers(self, ops: Ops[T], embeddings: T) -> Sequence[T]:
        return [ops.layer_norm(embeddings, self._norm)]
