"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT; MPNet, whose scores go by distance too; and Nomic's BERT, which has a
rope and a gated MLP."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from roundhouse.models.common.layers import GatedMlp, Mlp, PlainMlp, SelfAttention
from roundhouse.models.common.rope_config import read_rope
from roundhouse.models.encoders.encoder import Encoder
from roundhouse.runtime.architecture import Floats, Head
from roundhouse.runtime.cache import KVCache
from roundhouse.runtime.ops import Attention, Ops, T
from roundhouse.runtime.stage import Stage
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Embedding, LayerNorm, Linear, Vector, Weight
from roundhouse.weights.quantize import LANES

_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
_NAMES = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
_NAMES_AFTER = ("attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm")
_DISTILLED = ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin")
_DISTILLED_AFTER = ("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm")
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
_DISTILLED_SIZES = ("dim", "hidden_dim", "n_heads", "n_layers")


_MPNET = ("attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o", "attention.LayerNorm")
_NOMIC_KEYS = {  # of its own configs, and what `transformers` calls them
    **dict(zip(("n_embd", "n_inner", "n_head", "n_layer"), _SIZES, strict=True)),
    "layer_norm_epsilon": "layer_norm_eps",
    "max_trained_positions": "max_position_embeddings",
}
_NOMIC_UNUSUAL = (
    *("prenorm", "parallel_block", "causal", "use_rms_norm", "moe_every_n_layers", "qkv_proj_bias", "mlp_fc1_bias"),
    *("mlp_fc2_bias", "rotary_emb_interleaved", "rotary_emb_scale_base", "rotary_scaling_factor"),
)
_SPELLINGS = {
    r"^(bert|roberta|distilbert|mpnet|nomic_bert)\.": "",  # which a model with a head has
    r"LayerNorm\.gamma": "LayerNorm.weight",
    r"LayerNorm\.beta": "LayerNorm.bias",
    # Nomic's
    r"^encoder\.layers\.": "encoder.layer.",
    r"^emb_ln": "embeddings.LayerNorm",
    r"attn\.out_proj": "attention.output.dense",
    r"\.norm1": ".attention.output.LayerNorm",
    r"\.norm2": ".output.LayerNorm",
    r"mlp\.fc11": "intermediate.dense",
    r"mlp\.fc12": "intermediate.gate",
    r"mlp\.fc2": "output.dense",
}
_BUCKETS, _FAR = 16, 128  # MPNet's, for each direction; and the distance from which all are the last


def is_implemented(config: Config, paths: Mapping[str, Path], output: str) -> bool:
    if (kind := config.get("model_type")) not in ("bert", "distilbert", "mpnet", "nomic_bert", *_ROBERTAS):
        return False
    if is_nomic := kind == "nomic_bert":
        config, turned = _as_usual(config), config.get("rotary_emb_fraction", 1)
        is_plain = output == "hidden" and turned == 1 and not any(map(config.get, _NOMIC_UNUSUAL))
        is_plain &= config.get("activation_function", config.get("hidden_act")) in ("swiglu", "silu", None)
    else:
        is_plain = config.get("activation" if kind == "distilbert" else "hidden_act", "gelu") == "gelu"
    hidden_size, intermediate_size, heads, _ = map(config.count, _DISTILLED_SIZES if kind == "distilbert" else _SIZES)
    tokenizer = str(Config.load(paths, "tokenizer_config.json").get("tokenizer_class", "BertTokenizer"))
    wordpiece = kind not in _ROBERTAS and tokenizer.removeprefix("Distil").removesuffix("Fast") == "BertTokenizer"
    return (
        is_plain
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not any(
            map(config.get, ("is_decoder", "pruned_heads", "quantization_config", *["auto_map"] * (not is_nomic)))
        )
        and not (hidden_size % (heads * LANES) or intermediate_size % LANES)
        and (wordpiece or "tokenizer.json" in paths)
    )


def _as_usual(config: Config) -> Config:
    """Nomic's."""
    given = {usual: config.get(own) for own, usual in _NOMIC_KEYS.items() if config.get(own)}
    return config.with_defaults(**{"max_position_embeddings": 2048} | given, rope_theta=config.get("rotary_emb_base"))


def _tensor_name(name: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _distances(checkpoint: Checkpoint, heads: int, positions: int) -> Vector:
    """MPNet's. Near keys have a bucket each, and farther ones share them by the logarithm of their distance."""
    ahead = np.arange(-positions - LANES, positions + LANES)
    distance, exact = abs(ahead), _BUCKETS // 2
    far = exact + np.log(np.maximum(distance, 1) / exact) / np.log(_FAR / exact) * exact + 1e-6
    buckets = np.where(distance < exact, distance, np.minimum(far, _BUCKETS - 1)).astype(int) + _BUCKETS * (ahead > 0)
    table, sources = (
        Vector("distances", heads * len(ahead)),
        {"encoder.relative_attention_bias.weight": (2 * _BUCKETS, heads)},
    )
    checkpoint.derive(table.name, (table.size,), sources, lambda stored: stored[buckets].T.ravel())
    return table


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


class Bert(Encoder):
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        checkpoint.rename(_tensor_name)
        self.kind = config.get("model_type")
        distilled, is_mpnet = self.kind == "distilbert", self.kind == "mpnet"
        config = _as_usual(config) if self.kind == "nomic_bert" else config
        size, self.intermediate_size, heads, count = map(config.count, _DISTILLED_SIZES if distilled else _SIZES)
        epsilon, positions = config.number("layer_norm_eps", 1e-12), config.count("max_position_embeddings", 512)
        rope = read_rope(config, size // heads, positions, 1000) if self.kind == "nomic_bert" else None
        self._positions = None if rope else Embedding("embeddings.position_embeddings", positions, size)
        self._first_position = config.count("pad_token_id", 1, least=0) + 1 if self.kind in _ROBERTAS else 2 * is_mpnet
        self.type_vocab_size = 0 if distilled or is_mpnet else config.count("type_vocab_size", 2)
        self._types = (
            Embedding("embeddings.token_type_embeddings", self.type_vocab_size, size) if self.type_vocab_size else None
        )
        self._norm = LayerNorm("embeddings.LayerNorm", size, epsilon)
        self._distances = _distances(checkpoint, heads, positions) if is_mpnet else None
        attention = Attention(heads, KVCache(0, heads, size // heads), distances=self._distances)

        def layer(index: int) -> BertLayer:
            names = (*_DISTILLED, *_DISTILLED_AFTER) if distilled else (*_NAMES, *_NAMES_AFTER)
            names = (*_MPNET, *_NAMES_AFTER[1:]) if is_mpnet else names
            prefix, mlp_size = f"{'transformer' if distilled else 'encoder'}.layer.{index}", self.intermediate_size
            *qkv, out, mixer_norm, up, down, mlp_norm = (f"{prefix}.{name}" for name in names)
            inputs = Linear(size, tuple((name, size) for name in qkv), bias=not rope)
            if f"{prefix}.attn.Wqkv.weight" in checkpoint:
                inputs = Linear(size, ((f"{prefix}.attn.Wqkv", 3 * size),))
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

    def input_weights(self) -> list[Weight]:
        return [
            *(table for table in (self.embedding, self._positions, self._types, self._distances) if table),
            self._norm,
        ]

    def embed(self, stage: Stage, ids: Sequence[int], types: Sequence[int]) -> Floats:
        positions = range(self._first_position, self._first_position + len(ids))
        rows = stage.embed(self.embedding, ids)
        rows = rows + stage.embed(self._positions, positions) if self._positions else rows
        return rows + stage.embed(self._types, types) if self._types else rows

    def before_layers(self, ops: Ops[T], embeddings: T) -> Sequence[T]:
        return [ops.layer_norm(embeddings, self._norm)]
