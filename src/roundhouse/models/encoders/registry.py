"""The families of encoders, by the `model_type` of their configs. Whatever is not here runs through `transformers`."""

from collections.abc import Mapping
from pathlib import Path

from roundhouse.models.encoders import bert, decoders
from roundhouse.models.encoders.encoder import Encoder
from roundhouse.models.encoders.modernbert import ModernBert
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.quantize import LANES


def is_implemented(config: Config, paths: Mapping[str, Path], output: str) -> bool:
    """`output` is one of the encoder engine's."""
    if (kind := str(config.get("model_type"))) not in ("modernbert", *decoders.FAMILIES):
        return bert.is_implemented(config, paths, output)
    size, inner, heads = map(config.count, ("hidden_size", "intermediate_size", "num_attention_heads"))
    activations = {config.get(key, "gelu") for key in ("hidden_activation", "classifier_activation")}
    is_usual = activations == {"gelu"} and not config.get("rope_scaling")
    return (
        output in ("hidden", "sequence")
        and (is_usual or kind != "modernbert")
        and config.get("is_causal", True)
        and (kind == "gemma3_text" or not config.get("use_bidirectional_attention"))
        and not any(map(config.get, ("quantization_config", "auto_map")))
        and not any(each % LANES for each in (size, inner, config.count("head_dim", size // heads)))
        and "tokenizer.json" in paths
    )


def read_encoder(config: Config, checkpoint: Checkpoint) -> Encoder:
    kind = config.get("model_type")
    family = ModernBert if kind == "modernbert" else decoders.Headless if kind in decoders.FAMILIES else bert.Bert
    model: Encoder = family(config, checkpoint)
    checkpoint.verify(model.weights(), others=True)  # such as the head that it was pre-trained with
    return model
