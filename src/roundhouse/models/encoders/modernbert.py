"""ModernBERT. Most of its layers attend only to the tokens nearby, on both sides."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roundhouse.models.common.layers import GatedMlp, PreNormLayer, SelfAttention
from roundhouse.models.common.rope_config import read_rope_of
from roundhouse.models.encoders.encoder import Encoder
from roundhouse.runtime.architecture import Head
from roundhouse.runtime.cache import KVCache
from roundhouse.runtime.ops import Attention, Ops, T, normalized
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Embedding, LayerNorm, Linear


@dataclass(frozen=True)
class _FirstLayer(PreNormLayer):
    """Its first norm is that of the embeddings, which therefore holds for the sum too."""

    def forward(self, ops: Ops[T], xs: Sequence[T]) -> Sequence[T]:
        x = normalized(ops, xs[0], self.mixer_norm)
        x = ops.add(x, self.mixer.forward(ops, x))
        return [ops.add(x, self.mlp.forward(ops, normalized(ops, x, self.mlp_norm)))]


class ModernBert(Encoder):
    kind = "modernbert"

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        checkpoint.rename(lambda name: name.removeprefix("model."))
        config = config.with_defaults(max_position_embeddings=8192)
        size, heads, count = map(config.count, ("hidden_size", "num_attention_heads", "num_hidden_layers"))
        self.intermediate_size = inner = config.count("intermediate_size")
        every, reach = config.count("global_attn_every_n_layers", 3), config.count("local_attention", 128, least=2) // 2
        usual = ["sliding_attention" if index % every else "full_attention" for index in range(min(count, 4096))]
        if not isinstance(types := config.get("layer_types", usual), list) or len(types) != count:
            raise config.wrong("layer_types", f"a list of {count}")

        def norm(name: str) -> LayerNorm:
            if not config.flag("norm_bias"):
                checkpoint.define(f"{name}.bias", (size,), lambda: np.zeros(size, np.float32))
            return LayerNorm(name, size, config.number("norm_eps", 1e-5))

        def layer(index: int, kind: str) -> PreNormLayer:
            def linear(name: str, inputs: int, outputs: int) -> Linear:
                bias = config.flag("mlp_bias" if name.startswith("mlp") else "attention_bias")
                return Linear(inputs, ((f"layers.{index}.{name}", outputs),), bias)

            is_local = kind == "sliding_attention"
            theta = config.number("local_rope_theta", 1e4) if is_local else config.number("global_rope_theta", 16e4)
            cache = KVCache(0, heads, size // heads, reach + 1 if is_local else None)
            attention = Attention(heads, cache, ahead=reach if is_local else None)
            rope = read_rope_of(config, str(kind), size // heads, {"rope_theta": theta})
            return (PreNormLayer if index else _FirstLayer)(
                norm(f"layers.{index}.attn_norm" if index else "embeddings.norm"),
                SelfAttention(linear("attn.Wqkv", size, 3 * size), linear("attn.Wo", size, size), attention, rope),
                norm(f"layers.{index}.mlp_norm"),
                GatedMlp(linear("mlp.Wi", size, 2 * inner), linear("mlp.Wo", inner, size), "gelu"),
            )

        words = Embedding("embeddings.tok_embeddings", config.count("vocab_size"), size)
        layers = [layer(*each) for each in enumerate(types)]
        super().__init__(words, layers, Head(norm("final_norm")), config.count("max_position_embeddings"))
