"""The encoder engine's entry point: what the model is for, and which back end runs it."""

from roundhouse.chat.gguf_settings import with_gguf_settings
from roundhouse.core import limits
from roundhouse.core.engine import Blueprint, Host
from roundhouse.core.errors import ModelError
from roundhouse.core.formats.gguf_header import gguf_names
from roundhouse.core.spec import LLAMA_SERVER_OPTIONS, ModelSpec
from roundhouse.engines.encoder.engine import EncoderEngine
from roundhouse.engines.encoder.native_backend import NativeEncoder
from roundhouse.engines.encoder.pooling import POOLINGS, Recipe
from roundhouse.engines.encoder.transformers_backend import PaddedEncoder
from roundhouse.engines.gguf import own_or_llama_server
from roundhouse.engines.options import chosen_segment, only_segment
from roundhouse.models.encoders.registry import is_implemented
from roundhouse.models.gguf.tensors import translate
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config, read_options

_OUTPUTS = {"SequenceClassification": "sequence", "TokenClassification": "tokens", "ImageClassification": "picture"}


def plan(spec: ModelSpec, host: Host) -> Blueprint:
    return own_or_llama_server(EncoderBlueprint, spec, host)


class EncoderBlueprint:
    def __init__(self, spec: ModelSpec, host: Host) -> None:
        paths = host.locate(spec.files)
        options = read_options(spec, "batch_size", "pooling", *LLAMA_SERVER_OPTIONS * bool(gguf_names(paths)))
        self._host, checkpoint = host, Checkpoint(paths, spec.files) if gguf_names(paths) else None
        self._config = translate(checkpoint) if checkpoint else Config.load(paths, "config.json", required=True)
        paths = with_gguf_settings(paths, spec.files, host.cache)
        architecture = str(self._config.get("architectures"))
        self._recipe = recipe = Recipe(paths, spec.files, "ForCausalLM" in architecture)
        self._output = next((output for name, output in _OUTPUTS.items() if name in architecture), "hidden")
        if "modules.json" in paths and recipe.settings.get("model_type") != "CrossEncoder":
            self._output = "hidden"
        if recipe.scores:
            self._output, self._config = "hidden", self._config.changed(id2label=None, num_labels=1)
        options.only("pooling", *([*POOLINGS, "pooler"] if self._output == "hidden" else []))
        if pooling := options.get("pooling"):
            self._output, recipe.modes = ("pooler", ["cls"]) if pooling == "pooler" else ("hidden", [pooling])
        self._items = options.count("batch_size", 16 if self._output == "picture" else 64, most=limits.ITEMS)
        if spec.context or options.get("context"):
            recipe.longest = min(spec.context or options.count("context"), recipe.longest or limits.TOKENS)
        if checkpoint and not spec.strategy:
            segment, reason = only_segment(spec, "cpu fp32"), "the file sets the precision"
        else:
            segment, reason = chosen_segment(spec, self._config.get("model_type"))
        self._backend: NativeEncoder | PaddedEncoder
        if segment.native and is_implemented(self._config, paths, self._output):
            strategy = "cpu fp32i8" if segment.quantization else "cpu fp32"
            files = paths, self._config, checkpoint or Checkpoint(paths, spec.files)
            self._backend = NativeEncoder(
                *files, host, recipe, self._output, self._items, strategy, reason, spec.context
            )
        elif checkpoint:
            raise ModelError(
                "Of GGUF files, the encoder engine runs BERT and Nomic's BERT, as 'cpu fp32' or 'cpu fp32i8'."
            )
        else:
            self._backend = PaddedEncoder(spec, host, recipe, self._output)
        self.footprint = self._backend.footprint

    def load(self) -> EncoderEngine:
        self._backend.load()
        return EncoderEngine(self._backend, self._output, self._recipe, self._config, self._items, self._host)
