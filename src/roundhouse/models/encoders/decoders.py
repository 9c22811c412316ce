"""A language model without its head, as Qwen3-Embedding, Qwen3-Reranker and EmbeddingGemma are."""

from dataclasses import replace

from roundhouse.models import gemma, llama
from roundhouse.models.common.layers import PreNormLayer, SelfAttention
from roundhouse.models.encoders.encoder import Encoder
from roundhouse.runtime.architecture import Head, Layer
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

FAMILIES = {"qwen2": llama.read, "qwen3": llama.read, "gemma3_text": gemma.read}


class Headless(Encoder):
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        checkpoint.rename(lambda name: name if name.startswith(("model.", "score.", "lm_head.")) else f"model.{name}")
        self.kind, self.intermediate_size = config.get("model_type"), config.count("intermediate_size")
        self.is_causal = not (self.kind == "gemma3_text" and config.flag("use_bidirectional_attention"))
        if not self.is_causal:  # its window is for both sides together
            reach = config.count("sliding_window", 4096, least=2) // 2
            config = config.changed(use_bidirectional_attention=None, sliding_window=reach + 1)
        model = FAMILIES[self.kind](config, checkpoint)
        super().__init__(model.embedding, list(map(_sharing, model.layers)), Head(model.head.norm), model.context)


def _sharing(layer: Layer) -> Layer:
    """With the one cache of its kind, and its window on both sides."""
    assert isinstance(layer, PreNormLayer) and isinstance(layer.mixer, SelfAttention)
    cache = replace(layer.mixer.cache, layer=0)
    attention = replace(layer.mixer.attention, cache=cache, ahead=cache.window and cache.window - 1)
    return replace(layer, mixer=replace(layer.mixer, attention=attention))
