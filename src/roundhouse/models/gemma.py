"""Gemma 3. Of a checkpoint that can also see, this is the language model alone."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from roundhouse.models.common.decoder import Decoder, DecoderConfig, sliding_layers
from roundhouse.models.common.layers import PreNormLayer
from roundhouse.models.common.rope_config import read_rope
from roundhouse.runtime.ops import Ops, T
from roundhouse.runtime.rope import Rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Norm, Weight

# The official configs of the larger models leave these out.
_USUAL = {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4}


@dataclass(frozen=True)
class GemmaLayer(PreNormLayer):
    """It also normalises what the mixer and the MLP give."""

    mixer_output_norm: Norm
    mlp_output_norm: Norm

    def weights(self) -> Sequence[Weight]:
        return [self.mixer_output_norm, self.mlp_output_norm, *super().weights()]

    def forward(self, ops: Ops[T], xs: Sequence[T]) -> Sequence[T]:
        mixed = self.mixer.forward(ops, ops.rms_norm(xs[0], self.mixer_norm))
        x = ops.add(xs[0], ops.rms_norm(mixed, self.mixer_output_norm))
        output = self.mlp.forward(ops, ops.rms_norm(x, self.mlp_norm))
        return [ops.add(x, ops.rms_norm(output, self.mlp_output_norm))]


class Gemma(Decoder):
    outgrows_half = True

    def tensor_name(self, name: str) -> str:
        return _without_prefix(name)


def _without_prefix(name: str) -> str:
    """Each version of `transformers` saves the language model under a prefix of its own."""
    return name.replace("language_model.", "", 1)


def read(config: Config, checkpoint: Checkpoint) -> Decoder:
    config.only("architectures", ["Gemma3ForCausalLM"], ["Gemma3ForConditionalGeneration"])
    config.only("auto_map", {})
    config.only("quantization_config")
    text = Config(config.name, config.get("text_config", {}) if config.get("model_type") == "gemma3" else config.values)
    config = Config(config.name, {**_USUAL, **text.values, "hidden_act": None})  # which Gemma does not read
    checkpoint.rename(_without_prefix)
    checkpoint.forget([name for name in checkpoint if re.match(r"(model\.)?(vision_tower|multi_modal_proj)", name)])
    config.only("hidden_activation", "gelu_pytorch_tanh")
    sizes, bias = DecoderConfig(config, head_dim=256), config.flag("attention_bias")
    local, full = _ropes(config, sizes.head_dim)
    pattern = config.count("sliding_window_pattern", 6)
    usual = [bool((index + 1) % pattern) for index in range(sizes.num_layers)]

    divisor = config.number("query_pre_attn_scalar", 256)

    def layer(index: int, window: int | None) -> GemmaLayer:
        rope = local if window else full
        return GemmaLayer(
            mixer_norm=sizes.norm(index, "input_layernorm"),
            mixer=sizes.attention(index, rope, window, qkv_bias=bias, out_bias=bias, head_norms=True, divisor=divisor),
            mixer_output_norm=sizes.norm(index, "post_attention_layernorm"),
            mlp_norm=sizes.norm(index, "pre_feedforward_layernorm"),
            mlp=replace(sizes.mlp(index), activation="gelu_tanh"),
            mlp_output_norm=sizes.norm(index, "post_feedforward_layernorm"),
        )

    layers = [layer(*each) for each in enumerate(sliding_layers(config, usual, config.count("sliding_window", 4096)))]
    tied, scale = config.flag("tie_word_embeddings", True), math.sqrt(sizes.hidden_size)
    model = Gemma(sizes, layers, [full, local], checkpoint, tied=tied, embedding_scale=scale)
    for weight in model.weights():
        if isinstance(weight, Norm) and (name := f"{weight.name}.weight") in checkpoint:
            _add_one(checkpoint, name)  # its norms are stored as differences from 1
    return model


def _add_one(checkpoint: Checkpoint, name: str) -> None:
    shape, stored = checkpoint.shape(name), checkpoint.take(name)
    checkpoint.define(name, shape, lambda: stored() + 1)


def _ropes(config: Config, head_dim: int) -> tuple[Rope, Rope]:
    """For the layers with a window, and for those without."""
    by_layer = Config(f"{config.name}: rope_parameters", config.get("rope_parameters", {}))
    local = {"rope_parameters": by_layer.get("sliding_attention"), "rope_theta": config.get("rope_local_base_freq")}
    full = {**config.values, "rope_parameters": by_layer.get("full_attention")}
    by_layer.refuse_unread()
    context = config.count("max_position_embeddings", 131_072)
    return (
        read_rope(Config(config.name, local), head_dim, context, 10_000),
        read_rope(Config(config.name, full), head_dim, context, 1_000_000),
    )
