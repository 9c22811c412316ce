"""The `transformers` engine's entry point."""

from roundhouse.core.engine import Engine, Host
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.pretrained import Pretrained
from roundhouse.weights.json_config import Config, read_options

_USUAL_CONTEXT = 8192  # at most, unless an option says otherwise: the whole of it is charged to the budget
_ACTIVATION_BYTES = 256 * 2**20


class TransformersBlueprint:
    def __init__(self, spec: ModelSpec, host: Host) -> None:
        options = read_options(spec, "context", "concurrency")
        self._host, self._pretrained = host, Pretrained(spec, host)
        whole = self._pretrained.config
        self._sees = "vision_config" in whole.values
        config = Config("config.json", whole.get("text_config", whole.values))

        def size(*names: str, default: int) -> int:
            return next((config.count(name) for name in names if type(config.get(name)) is int), default)

        positions = size("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", default=_USUAL_CONTEXT)
        self._context = options.count("context", min(positions, _USUAL_CONTEXT), least=2)
        self._context, self._template = min(positions, spec.context) if spec.context else self._context, spec.template
        # Some vision models keep a request's positions on the model itself, so two cannot take turns.
        self._running = options.count("concurrency", 1 if self._sees else 4, most=1 if self._sees else 64)
        heads = size("num_attention_heads", "n_head", default=1)
        width = (
            size("hidden_size", "n_embd", "d_model", default=1024) * size("num_key_value_heads", default=heads) // heads
        )
        layers = size("num_hidden_layers", "n_layer", "num_layers", "decoder_layers", default=32)
        cache = 2 * layers * width * self._context * self._pretrained.element
        self.footprint = self._pretrained.footprint(self._running * cache + _ACTIVATION_BYTES * (1 + 3 * self._sees))

    def load(self) -> Engine:
        from roundhouse.engines.transformers.engine import TransformersEngine

        return TransformersEngine(
            self._pretrained, self._host, self._context, self._running, self._sees, self._template
        )
