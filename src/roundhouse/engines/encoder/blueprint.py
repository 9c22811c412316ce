"""The encoder engine's entry point: what the model is for, and which back end runs it."""

from roundhouse.core import limits
from roundhouse.core.engine import Host
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.encoder.engine import EncoderEngine
from roundhouse.engines.encoder.native_backend import NativeEncoder
from roundhouse.engines.encoder.pooling import POOLINGS, Recipe
from roundhouse.engines.encoder.transformers_backend import PaddedEncoder
from roundhouse.engines.options import chosen_segment
from roundhouse.models import bert
from roundhouse.weights.json_config import Config, read_options

_OUTPUTS = {"SequenceClassification": "sequence", "TokenClassification": "tokens", "ImageClassification": "picture"}


class EncoderBlueprint:
    def __init__(self, spec: ModelSpec, host: Host) -> None:
        options, paths = read_options(spec, "batch_size", "pooling"), host.locate(spec.files)
        self._host, self._config = host, Config.load(paths, "config.json", required=True)
        architecture = str(self._config.get("architectures"))
        self._recipe = recipe = Recipe(paths, spec.files, "ForCausalLM" in architecture)
        self._output = next((output for name, output in _OUTPUTS.items() if name in architecture), "hidden")
        if "modules.json" in paths and recipe.settings.get("model_type") != "CrossEncoder":
            self._output = "hidden"
        options.only("pooling", *([*POOLINGS, "pooler"] if self._output == "hidden" else []))
        if pooling := options.get("pooling"):
            self._output, recipe.modes = ("pooler", ["cls"]) if pooling == "pooler" else ("hidden", [pooling])
        self._items = options.count("batch_size", 16 if self._output == "picture" else 64, most=limits.ITEMS)
        segment, reason = chosen_segment(spec, self._config.get("model_type"))
        self._backend: NativeEncoder | PaddedEncoder
        if segment.native and bert.is_implemented(self._config, paths):
            strategy = "cpu fp32i8" if segment.quantization else "cpu fp32"
            self._backend = NativeEncoder(spec, host, recipe, self._output, self._items, strategy, reason)
        else:
            self._backend = PaddedEncoder(spec, host, recipe, self._output)
        self.footprint = self._backend.footprint

    def load(self) -> EncoderEngine:
        self._backend.load()
        return EncoderEngine(self._backend, self._output, self._recipe, self._config, self._items, self._host)
