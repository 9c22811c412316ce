"""An encoder on the `cpu` kernels. Texts lie end to end with no padding, so a vector is the same in any batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from roundhouse.core.engine import Host
from roundhouse.core.events import Footprint, ModelInfo
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.encoder.heads import bert_head
from roundhouse.engines.encoder.recipe import Floats, Recipe
from roundhouse.engines.encoder.texts import Text, Texts, read_tokenizer
from roundhouse.engines.options import WORKER_BYTES
from roundhouse.models.bert import Bert, plain_name
from roundhouse.runtime.batch import BLOCK_SIZE
from roundhouse.runtime.cpu.executor import Executor
from roundhouse.runtime.cpu.graph import Graph
from roundhouse.runtime.cpu.isa import choose
from roundhouse.runtime.cpu.kernel_cache import Library
from roundhouse.weights.bfloat16 import widen
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.packed_file import PackedWeights


class NativeEncoder:
    capacity = 256  # enough to keep the kernels busy; with more, the rows no longer stay in the processor's cache

    def __init__(
        self, spec: ModelSpec, host: Host, recipe: Recipe, output: str, items: int, strategy: str, reason: str
    ) -> None:
        paths = host.locate(spec.files)
        checkpoint = Checkpoint(paths, spec.files, plain_name)
        self._model = model = Bert(Config.load(paths, "config.json"), checkpoint)
        self._host, self._strategy, self._reason, self._head = (
            host,
            strategy,
            reason,
            bert_head(model.kind, checkpoint, output),
        )
        stated = Config.load(paths, "tokenizer_config.json").get("model_max_length")
        usual = int(stated) if isinstance(stated, int | float) and 0 < stated < 2**24 else 2**24
        context = min(recipe.longest or usual, model.positions.num_embeddings - model.first_position)
        types = model.types.num_embeddings if model.types else 0
        self.texts = Texts(read_tokenizer(paths), context, model.words.num_embeddings, types, recipe)
        self._rows = max(context, self.capacity)
        self._blocks = self._rows // BLOCK_SIZE + items
        self._weights = PackedWeights(checkpoint, model.weights(), "i8" if strategy.endswith("i8") else None)
        buffers = 4 * self._rows * (8 * model.width + 3 * model.inner) + 8 * self._blocks * BLOCK_SIZE * model.width
        private = WORKER_BYTES + 600 * model.words.num_embeddings
        self.footprint = Footprint({"ram": private}, {"ram": buffers}, {self._weights.key: self._weights.size})

    def load(self) -> None:
        host, model, weights = self._host, self._model, self._weights
        self._isa = choose()
        library = Library(self._isa, host.cache, host.report)
        weights.open(host)
        graph = Graph(weights, self._rows, self._blocks, np.dtype(np.float32))
        x = graph.input(model.width)
        graph.finish(result := model.forward(graph, x))
        self._input, self._output = graph.view(x), graph.view(result)
        self._executor = Executor(library, graph, host.threads, model.attention.head_dim, self.texts.context)

    def info(self, *tasks: str) -> ModelInfo:
        backend = f"cpu ({self._isa.name})"
        return ModelInfo("encoder", self._strategy, backend, self.texts.context, False, self._reason, {}, tasks)

    def pixels(self, picture: Any) -> Any:
        raise NotImplementedError("These architectures read only text.")

    def run(self, inputs: Sequence[Text]) -> Iterator[tuple[int, Floats]]:
        model, table, height = self._model, self._weights.table, self._isa.float_rows
        ids, types, places, sees, slots, tiles = (list[int]() for _ in range(6))
        block = 0
        for text in inputs:
            start, size = len(ids), len(text)
            ids += text.ids
            types += text.types
            places += range(model.first_position, model.first_position + size)
            sees += [size - 1] * size  # attention is causal up to a row's position, so each is given the last one
            slots += range(block * BLOCK_SIZE, block * BLOCK_SIZE + size)
            for first in range(0, size, height):
                tiles += (start + first, min(height, size - first), block)
            block += -(-size // BLOCK_SIZE)
        x = self._input[: len(ids)]
        np.add(widen(table(model.words)[ids]), widen(table(model.positions)[places]), out=x)
        if model.types:
            x += widen(table(model.types)[types])
        self._executor.play(len(ids), positions=sees, slots=slots, blocks=np.arange(block), tile=tiles)
        start = 0
        for index, text in enumerate(inputs):
            yield index, self._head(self._output[start : start + len(text)])
            start += len(text)
