"""The encoder as an `Engine`. A request's inputs are checked before they join a batch, so a bad one fails alone."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from roundhouse.core.engine import Events, Host
from roundhouse.core.errors import InvalidRequest, ModelError, WrongTask
from roundhouse.core.events import Labels, Relevance, Usage, Vectors
from roundhouse.core.formats.arrays import Array
from roundhouse.core.pictures import read_sent_picture
from roundhouse.core.requests import Request, Tokenize
from roundhouse.core.tasks import Classify, Embed, Pair, Rerank, Tokens
from roundhouse.engines.batching import Batcher
from roundhouse.engines.encoder.backend import Backend
from roundhouse.engines.encoder.labels import Labeller
from roundhouse.engines.encoder.pooling import Floats, Recipe, sigmoid
from roundhouse.engines.encoder.text_inputs import Text
from roundhouse.engines.worker_thread import WorkerThread
from roundhouse.weights.json_config import Config

_AT_ONCE = 2000  # characters that take less time to tokenise than to hand to another thread


class EncoderEngine:
    def __init__(self, backend: Backend, output: str, recipe: Recipe, config: Config, items: int, host: Host) -> None:
        self._backend, self._output, self._recipe = backend, output, recipe
        self._embeds = output in ("hidden", "pooler")
        self._thread = WorkerThread(host.working)
        self._batcher = Batcher(self._work, host.working, items, size=len, capacity=backend.capacity)
        [sample] = self._work([self._sample()])  # brings the weights into memory, and shows a misfit at once
        self._width = sample.shape[-1]
        tokenizes = ["tokenize"] * (output != "picture")
        if self._embeds and not recipe.scores:
            self.info = backend.info("embed", *tokenizes)
            return
        self._labeller = Labeller(config)
        if len(self._labeller.names) != self._width:
            raise config.wrong("id2label", f"the {self._width} labels that the weights have")
        reranks = (output == "sequence" or recipe.scores) and self._width == 1
        self.info = backend.info(*["rerank"] * reranks, "classify", *tokenizes)
        self.info = replace(self.info, abilities=["vision"] * (output == "picture"))

    def run(self, request: Request) -> Events:
        if isinstance(request, Embed):
            return self._embed(request)
        if isinstance(request, Rerank):
            return self._rerank(request)
        if isinstance(request, Tokenize):
            return self._tokenize(request)
        assert isinstance(request, Classify)
        return self._classify_pictures(request) if self._output == "picture" else self._classify(request)

    async def _tokenize(self, request: Tokenize) -> Events:
        yield await asyncio.to_thread(self._backend.texts.tokenize, request)

    async def _embed(self, request: Embed) -> Events:
        if request.dimensions and request.dimensions > self._width:
            raise InvalidRequest(f"dimensions is {request.dimensions}, but the model has {self._width}.", "dimensions")
        prompt = self._recipe.prompt(request.prompt_name)
        skip = 0 if self._recipe.pools_prompt else self._backend.texts.leading(prompt)
        task = request.prompt_name if request.prompt_name in ("query", "document") else None
        texts, vectors = await self._answer(request.inputs, "input", request, skip=skip, prompt=prompt, task=task)
        if request.dimensions:
            vectors = [self._recipe.shortened(vector, request.dimensions) for vector in vectors]
        rows = np.array(vectors, "<f4")
        yield Vectors(Array("float32", rows.shape, rows.tobytes()), [text.truncated for text in texts])
        yield _usage(texts)

    async def _rerank(self, request: Rerank) -> Events:
        pairs, prompt = [Pair(request.query, each) for each in request.documents], self._recipe.prompt(None)
        texts, logits = await self._answer(pairs, "documents", request, prompt=prompt, second=request.document_tokens)
        yield Relevance(sigmoid(np.concatenate(logits, dtype=np.float64)).tolist(), [text.truncated for text in texts])
        yield _usage(texts)

    async def _classify(self, request: Classify) -> Events:
        inputs, by_token = list[Any](request.inputs), self._output == "tokens"
        for index, each in enumerate(inputs):
            if isinstance(each, bytes) or (by_token and isinstance(each, Pair)):
                kind = "picture" if isinstance(each, bytes) else "pair"
                raise WrongTask(f"input[{index}] is a {kind}, but this model classifies text.", f"input[{index}]")
        texts, logits = await self._answer(inputs, "input", request, spans=by_token)
        if by_token:
            items = list(map(self._labeller.entities, logits, (text.spans for text in texts), inputs))
        else:
            items = [self._labeller.ranked(each, request.top_k) for each in logits]
        yield Labels(items, [text.truncated for text in texts])
        yield _usage(texts)

    async def _classify_pictures(self, request: Classify) -> Events:
        pixels = []
        for index, each in enumerate(request.inputs):
            if not isinstance(each, bytes):
                raise WrongTask(
                    f"input[{index}] is text, but this model classifies pictures. Send a data URI.", f"input[{index}]"
                )
            pixels.append(await self._thread.run(partial(self._pixels, each, f"input[{index}]")))
        logits = await self._batcher.run(pixels, bulk=request.bulk)
        yield Labels([self._labeller.ranked(each, request.top_k or 5) for each in logits], [0] * len(pixels))
        yield _usage([])

    async def _answer(
        self, inputs: Sequence[str | Pair | Tokens], field: str, request: Embed | Rerank | Classify, **options: Any
    ) -> tuple[list[Text], list[Floats]]:
        def encode(indices: range) -> list[Text]:
            texts = self._backend.texts
            return [texts.encode(inputs[index], f"{field}[{index}]", request.truncate, **options) for index in indices]

        every = range(len(inputs))
        if len(inputs) <= 16 and sum(map(_characters, inputs)) <= _AT_ONCE:
            texts = encode(every)
        else:
            turns: list[Callable[[], list[Text]]] = [partial(encode, every[at : at + 32]) for at in every[::32]]
            texts = [text for turn in turns for text in await self._thread.run(turn)]
        return texts, await self._batcher.run(texts, bulk=request.bulk)

    def _pixels(self, data: bytes, field: str) -> Any:
        return self._backend.pixels(read_sent_picture(data, field))

    def _sample(self) -> Any:
        if self._output != "picture":
            return self._backend.texts.encode("Hello", "The sample", -1)
        from PIL import Image

        return self._backend.pixels(Image.new("RGB", (64, 64)))

    def _work(self, inputs: list[Any]) -> list[Floats]:
        answers = {}
        for index, output in self._backend.run(inputs):
            answers[index] = answer = self._recipe.vector(output, inputs[index].skip) if self._embeds else output
            if not np.isfinite(answer).all():
                raise ModelError("The model's output is not finite. With a 16-bit strategy, try fp32 or bf16.")
        return [answers[index] for index in range(len(inputs))]


def _characters(given: str | Pair | Tokens) -> int:
    if isinstance(given, Pair):
        return len(given.first) + len(given.second)
    return len(given.ids if isinstance(given, Tokens) else given)


def _usage(texts: Sequence[Text]) -> Usage:
    return Usage(sum(map(len, texts)), 0, 0, sum(text.truncated for text in texts))
