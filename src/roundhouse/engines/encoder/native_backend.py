"""An encoder on the `cpu` back end. Texts lie end to end with no padding, so a vector is the same in any batch."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from roundhouse.core import strategy as strategies
from roundhouse.core.engine import Host
from roundhouse.core.events import Footprint, ModelInfo
from roundhouse.engines.encoder.heads import head_of
from roundhouse.engines.encoder.pooling import Floats, Recipe
from roundhouse.engines.encoder.text_inputs import Text, Texts, read_tokenizer
from roundhouse.engines.options import WORKER_BYTES
from roundhouse.models.encoders.registry import read_encoder
from roundhouse.runtime.batch import Batch, Chunk
from roundhouse.runtime.cache import BLOCK_SIZE, CacheSizes, blocks_for
from roundhouse.runtime.cpu.stage import CpuStage
from roundhouse.runtime.stage import StagePlan
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.packed_weights import PackedWeights

_USUAL_CONTEXT = 8192  # at most, unless the name's says otherwise: the budget is charged for a text of that length


class NativeEncoder:
    capacity = 256  # enough to keep the kernels busy; with more, the rows no longer stay in the processor's cache

    def __init__(
        self,
        paths: Mapping[str, Path],
        config: Config,
        checkpoint: Checkpoint,
        host: Host,
        recipe: Recipe,
        output: str,
        items: int,
        strategy: str,
        reason: str,
        longest: int | None,
    ) -> None:
        self._model = model = read_encoder(config, checkpoint)
        self._host, self._strategy, self._reason = host, strategy, reason
        self._head = head_of(config, checkpoint, output)
        stated = Config.load(paths, "tokenizer_config.json").get("model_max_length")
        usual = int(stated) if isinstance(stated, int | float) and 0 < stated < 2**24 else 2**24
        context, vocab_size = (
            min(recipe.longest or usual, model.context, longest or _USUAL_CONTEXT),
            model.embedding.num_embeddings,
        )
        self.texts = Texts(read_tokenizer(paths), context, vocab_size, model.type_vocab_size, recipe)
        [segment], rows = strategies.parse(strategy), max(context, self.capacity)
        everything, caches = range(len(model.layers) + 1), CacheSizes(*[rows // BLOCK_SIZE + items] * 2)
        self._plan = StagePlan(model, checkpoint, segment, everything, rows, items, context, caches, float32_cache=True)
        packed = PackedWeights(checkpoint, model.weights(), segment.quantization)
        buffers = 4 * rows * (9 * model.embedding.hidden_size + 3 * model.intermediate_size)
        growth = {"ram": buffers + caches.dot(self._plan.unit_bytes)}
        private, shared = (packed.size, {}) if packed.is_in_memory(host) else (0, {packed.key: packed.size})
        self.footprint = Footprint({"ram": WORKER_BYTES + 600 * vocab_size + private}, growth, shared)

    def load(self) -> None:
        self._stage = CpuStage(self._plan, self._host)

    def info(self, *tasks: str) -> ModelInfo:
        backend = self._stage.backend
        return ModelInfo("encoder", self._strategy, backend, self.texts.context, False, self._reason, {}, tasks)

    def pixels(self, picture: Any) -> Any:
        raise NotImplementedError("These architectures read only text.")

    def run(self, inputs: Sequence[Text]) -> Iterator[tuple[int, Floats]]:
        chunks, used = [], 0
        for text in inputs:
            blocks = range(used, used := used + blocks_for(len(text)))
            rows = self._model.embed(self._stage, text.ids, text.types)
            spans = [] if self._model.is_causal else [range(len(text))]
            chunks.append(Chunk(text.ids, 0, blocks, len(text), embeddings=rows, bidirectional=spans))
        hidden_states = self._stage.forward(batch := Batch(chunks, hidden_states=True), None)
        for index, (_, own) in enumerate(batch.rows()):
            yield index, self._head(hidden_states[own])
