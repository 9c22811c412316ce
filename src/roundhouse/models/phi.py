"""Phi 3, 3.5 and 4: Llama's layer with its projections stored as one, and a rope of their own."""

from dataclasses import replace

from roundhouse.models.decoder import Decoder, Layer, Sizes
from roundhouse.models.rope import read_rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Linear


def read(config: Config, checkpoint: Checkpoint) -> Decoder:
    """The official configs also name code of their own, in `auto_map`, which computes the same and is never run."""
    config.only("architectures", ["Phi3ForCausalLM"])
    config.only("layer_types")
    sizes, context = Sizes(config, epsilon=1e-5), config.count("max_position_embeddings", 4096)
    rope = read_rope(config, sizes.head_dim, context, 10_000, phi=True)
    window = config.count("sliding_window") if config.get("sliding_window") else None

    def layer(index: int) -> Layer:
        plain = sizes.layer(index, rope, window)

        def joined(name: str, linear: Linear) -> Linear:
            return replace(linear, parts=((f"model.layers.{index}.{name}_proj", linear.outputs),))

        return replace(plain, qkv=joined("self_attn.qkv", plain.qkv), gate_up=joined("mlp.gate_up", plain.gate_up))

    return Decoder(sizes, list(map(layer, range(sizes.layers))), rope, checkpoint, config.flag("tie_word_embeddings"))
