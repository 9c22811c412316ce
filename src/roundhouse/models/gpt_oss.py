"""gpt-oss: attention sinks, windows in every other layer, and experts with biases and a clamped gate."""

from dataclasses import dataclass, replace

from roundhouse.models.common.decoder import Decoder, DecoderConfig
from roundhouse.models.common.layers import GatedMlp, PreNormLayer
from roundhouse.models.common.rope_config import read_rope
from roundhouse.runtime.ops import Ops, T
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True)
class ClampedMlp(GatedMlp):
    alpha: float = 0
    limit: float = 0

    def gate(self, ops: Ops[T], gate: T, up: T) -> T:
        return ops.clamped_swiglu(gate, up, self.alpha, self.limit)


class GptOss(Decoder):
    outgrows_half = True


def read(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(head_dim=64, rms_norm_eps=1e-5, rope_parameters=_YARN)
    sizes, bias = DecoderConfig(config), config.flag("attention_bias", True)
    rope = read_rope(config, sizes.head_dim, config.count("max_position_embeddings", 131_072), 150_000)
    alpha, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)

    def layer(index: int, window: int | None) -> PreNormLayer:
        attention = sizes.attention(index, rope, window, qkv_bias=bias, out_bias=bias, sinks=sizes.sinks(index))
        mixture = sizes.mixture(index, "mlp.router", 0, bias=True)
        gate_up, down = (replace(each, by_columns=True) for each in (mixture.experts.gate_up, mixture.experts.down))
        return sizes.layer(index, attention, replace(mixture, experts=ClampedMlp(gate_up, down, "silu", alpha, limit)))

    windows = sizes.windows(lambda index: (index + 1) % 2, config.count("sliding_window", 128))
    return GptOss(sizes, [layer(*each) for each in enumerate(windows)], [rope], checkpoint)
