"""Phi 3, 3.5 and 4: Llama's layer with its projections stored as one, and a rope of their own."""

from dataclasses import replace

from roundhouse.models.common.decoder import Decoder, DecoderConfig
from roundhouse.models.common.layers import PreNormLayer
from roundhouse.models.common.rope_config import read_rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Linear


def read(config: Config, checkpoint: Checkpoint) -> Decoder:
    """The official configs also name code of their own, in `auto_map`, which computes the same and is never run."""
    config.only("layer_types")
    sizes, context = (
        DecoderConfig(config.with_defaults(rms_norm_eps=1e-5)),
        config.count("max_position_embeddings", 4096),
    )
    rope = read_rope(config, sizes.head_dim, context, 10_000, partial=True)
    window = config.count("sliding_window") if config.get("sliding_window") else None

    def layer(index: int) -> PreNormLayer:
        def joined(name: str, linear: Linear) -> Linear:
            return replace(linear, parts=((f"model.layers.{index}.{name}_proj", linear.outputs),))

        attention, mlp = sizes.attention(index, rope, window), sizes.mlp(index)
        attention = replace(attention, qkv=joined("self_attn.qkv", attention.qkv))
        return sizes.layer(index, attention, replace(mlp, gate_up=joined("mlp.gate_up", mlp.gate_up)))

    layers = list(map(layer, range(sizes.num_layers)))
    return Decoder(sizes, layers, [rope], checkpoint)
