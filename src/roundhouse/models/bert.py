"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT, as operations on a graph."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from roundhouse.runtime.cpu.graph import Graph, Matrix
from roundhouse.runtime.ops import Attention
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.formats import LANES
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Embedding, LayerNorm, Linear, Weight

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
    if kind not in ("bert", "distilbert", *_ROBERTAS):
        return False
    width, inner, heads, _ = map(config.count, _DISTILLED_SIZES if kind == "distilbert" else _SIZES)
    tokenizer = str(Config.load(paths, "tokenizer_config.json").get("tokenizer_class", "BertTokenizer"))
    wordpiece = kind not in _ROBERTAS and tokenizer.removeprefix("Distil").removesuffix("Fast") == "BertTokenizer"
    return (
        config.get("activation" if kind == "distilbert" else "hidden_act", "gelu") == "gelu"
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not any(map(config.get, ("is_decoder", "pruned_heads", "quantization_config", "auto_map")))
        and not (width % (heads * LANES) or inner % LANES)
        and (wordpiece or "tokenizer.json" in paths)
    )


def plain_name(name: str) -> str:
    """Without the prefix that a model with a head has, and with today's names for a norm's tensors."""
    name = re.sub(r"^(bert|roberta|distilbert)\.", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


@dataclass(frozen=True)
class Layer:
    qkv: Linear
    out: Linear
    attention_norm: LayerNorm
    up: Linear
    down: Linear
    norm: LayerNorm


class Bert:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.kind = config.get("model_type")
        distilled = self.kind == "distilbert"
        width, inner, heads, count = map(config.count, _DISTILLED_SIZES if distilled else _SIZES)
        epsilon = config.number("layer_norm_eps", 1e-12)
        self.words = Embedding("embeddings.word_embeddings", config.count("vocab_size"), width)
        self.positions = Embedding(
            "embeddings.position_embeddings", config.count("max_position_embeddings", 512), width
        )
        types = config.count("type_vocab_size", 2)
        self.types = None if distilled else Embedding("embeddings.token_type_embeddings", types, width)
        self.first_position = config.count("pad_token_id", 1, least=0) + 1 if self.kind in _ROBERTAS else 0
        # No key outlives its layer, so all layers can use the first one's blocks.
        self.attention = Attention(0, heads, heads, width // heads, None)
        self._norm = LayerNorm("embeddings.LayerNorm", width, epsilon)

        def layer(index: int) -> Layer:
            names = (*_DISTILLED, *_DISTILLED_AFTER) if distilled else (*_NAMES, *_NAMES_AFTER)
            prefix = f"{'transformer' if distilled else 'encoder'}.layer.{index}"
            *qkv, out, attention_norm, up, down, norm = (f"{prefix}.{name}" for name in names)
            return Layer(
                qkv=Linear(width, tuple((name, width) for name in qkv), bias=True),
                out=Linear(width, ((out, width),), bias=True),
                attention_norm=LayerNorm(attention_norm, width, epsilon),
                up=Linear(width, ((up, inner),), bias=True),
                down=Linear(inner, ((down, width),), bias=True),
                norm=LayerNorm(norm, width, epsilon),
            )

        self._layers = [layer(index) for index in range(min(count, 4096))]
        self.width, self.inner = width, inner
        checkpoint.verify(self.weights(), others=True)  # such as the head that it was pre-trained with

    def weights(self) -> list[Weight]:
        tables = [table for table in (self.words, self.positions, self.types) if table]
        return [*tables, self._norm, *(weight for layer in self._layers for weight in vars(layer).values())]

    def forward(self, graph: Graph, x: Matrix) -> Matrix:
        x = graph.layer_norm(x, self._norm)
        for layer in self._layers:
            query, key, value = graph.linear(x, layer.qkv)
            [attended] = graph.linear(graph.attend(query, key, value, self.attention), layer.out)
            x = graph.layer_norm(attended, layer.attention_norm, x)
            [inner] = graph.linear(x, layer.up)
            x = graph.layer_norm(graph.linear(graph.gelu(inner), layer.down)[0], layer.norm, x)
        return x
