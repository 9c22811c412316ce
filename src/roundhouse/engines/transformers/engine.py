"""The library's own `generate` runs the model, since only it knows every kind of cache. It is paused at each token,
which the text engine's sampler picks and its detokenizer turns into text: so sampling, stops and usage are the same.
"""

import tempfile
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from roundhouse.chat.parsing.output_parser import Start
from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core import callers
from roundhouse.core.calls.callbacks import iterate
from roundhouse.core.engine import Events, Host
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.events import Event
from roundhouse.core.fairness import Turns
from roundhouse.core.pictures import read_sent_picture
from roundhouse.core.requests import Generate, Request, Tokenize
from roundhouse.engines.pretrained import Pretrained
from roundhouse.engines.worker_thread import WorkerThread
from roundhouse.generation.inputs.generation_config import GenerationConfig
from roundhouse.generation.inputs.input_processor import InputProcessor, ProcessedRequest, check_uncut
from roundhouse.generation.inputs.lanes import Lanes
from roundhouse.generation.request_state import Choice, RequestState

# What the request, the sampler or the detokenizer decides instead.
_TAKEN_OVER = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "length_penalty", "early_stopping"),
    *("max_length", "max_new_tokens", "max_time", "stop_strings", "forced_eos_token_id", "cache_implementation"),
    *("eos_token_id", "num_beam_groups", "penalty_alpha", "dola_layers", "force_words_ids", "num_return_sequences"),
)


class TransformersEngine:
    def __init__(
        self, pretrained: Pretrained, host: Host, context: int, running: int, sees: bool, template: str | None
    ) -> None:
        self._pretrained, self._context = pretrained, context
        self._continues = not pretrained.config.get("is_encoder_decoder")
        kind = "ImageTextToText" if sees else "CausalLM" if self._continues else "Seq2SeqLM"
        self._model = pretrained.model(f"AutoModelFor{kind}")
        self._processor = pretrained.part("AutoProcessor") if sees else None
        tokenizer = _tokenizer(self._processor.tokenizer if self._processor else pretrained.part("AutoTokenizer"))
        defaults = GenerationConfig(pretrained.paths, strict=False)
        self._inputs = InputProcessor(
            pretrained.paths, tokenizer, defaults, continues=self._continues, sees=sees, own_template=template
        )
        self._vocabulary = self._model.config.get_text_config(decoder=True).vocab_size
        settings = self._model.generation_config
        if (settings.num_beams or 1) > 1:
            pretrained.reason += "; its beam search is not used"
        for name in _TAKEN_OVER:
            setattr(settings, name, None)
        settings.do_sample, settings.num_beams = False, 1
        self._shortest = max(settings.min_new_tokens or 0, 0 if self._continues else (settings.min_length or 1) - 1)
        settings.min_length = settings.min_new_tokens = None
        self._thread, self._running = WorkerThread(host.working), Turns(running)
        self._lanes = Lanes()
        chats = self._inputs.chat.available or not self._continues
        self.info = replace(
            pretrained.info(context, "generate", "tokenize", chat=chats), abilities=self._inputs.abilities
        )
        try:
            list(self._steps(*self._prepare(Generate(prompts=["Hello"], max_tokens=1)), time.monotonic()))
        except Exception as error:
            raise ModelError(f"transformers cannot generate text with the model: {error!s:.300}") from None

    async def run(self, request: Request) -> Events:
        if isinstance(request, Tokenize):
            tokenize = partial(self._inputs.tokenize, request, self._vocabulary, self._context)
            yield await self._lanes.run(request, tokenize)
            return
        assert isinstance(request, Generate)
        arrived = time.monotonic()
        # Pixels are large, so a request with pictures is read only once it can run.
        prepared = None if request.pictures else await self._lanes.run(request, partial(self._prepare, request))
        if prepared:
            yield prepared[0].accepted()
        async with self._running.turn(callers.current.get().owner):
            if not prepared:
                prepared = await self._thread.run(partial(self._prepare, request))
                yield prepared[0].accepted()
            async with aclosing(self._thread.iterate(self._steps(*prepared, arrived))) as steps:
                async for events in steps:
                    for event in events:
                        yield event

    def _prepare(self, request: Generate) -> tuple[ProcessedRequest, Mapping[str, Any]]:
        """The processed request, and what the model needs besides its tokens."""
        chat = self._inputs.chat
        if request.echo and not self._continues:
            raise InvalidRequest("This model answers a prompt rather than continuing it, so it has no echo.", "echo")
        if request.messages and self._processor and chat.available:
            request, dropped = self._inputs.fitted(request, self._context)
            start, inputs = self._look(request)
            if request.earlier_tokens:
                inputs["input_ids"] = torch.cat([torch.tensor([request.earlier_tokens]), inputs["input_ids"]], 1)
            if request.pictures:
                check_uncut(request, inputs["input_ids"].shape[1])
                request = replace(request, truncate_prompt_tokens=None)
            request = replace(request, messages=None, continue_final=False, prompts=inputs.pop("input_ids").tolist())
            processed = self._inputs.prepare(request, self._vocabulary, self._context, dropped)
            return self._inputs.formed(processed, start, self._vocabulary), inputs
        if request.messages and not (
            chat.available or self._continues or request.pictures or request.tools.offered or request.continue_final
        ):
            request = replace(request, messages=None, prompts=["\n\n".join(each.text for each in request.messages)])
        return self._inputs.prepare(request, self._vocabulary, self._context), {}

    def _look(self, request: Generate) -> tuple[Start, dict[str, Any]]:
        assert request.messages and self._processor
        text, answer_start = self._inputs.render(request, request.messages)
        text = self._inputs.chat.spelled(text)
        if len(text) > self._context * self._inputs.tokenizer.longest_piece:
            raise InvalidRequest(f"The prompt's {len(text)} characters cannot fit the context.", "messages")
        pictures = [read_sent_picture(data, f"Picture {index}") for index, data in enumerate(request.pictures, 1)]
        start = self._processor.tokenizer.bos_token
        options = {
            "return_tensors": "pt",
            "add_special_tokens": not (request.earlier_tokens or (start and text.startswith(start))),
        }
        try:
            inputs = self._processor(text=[text], **({"images": [pictures]} if pictures else {}), **options)
        except ValueError as error:
            raise InvalidRequest(f"The model refused these pictures: {error!s:.300}", "messages") from None
        kept = inputs if pictures else ["input_ids"]
        return answer_start, {name: inputs[name] for name in kept if name != "attention_mask"}

    def _steps(
        self, processed: ProcessedRequest, inputs: Mapping[str, Any], arrived: float
    ) -> Generator[list[Event], None, None]:
        events: list[Any] = []
        generation = RequestState(processed, self._inputs.tokenizer, arrived, events.append)
        for choice in () if processed.request.only_count else generation.choices:
            with closing(self._answer(choice, inputs)) as steps:
                while not choice.finished:
                    if generation.deadline is not None and time.monotonic() >= generation.deadline:
                        choice.finish("deadline")
                    else:
                        next(steps)
                    yield events.copy()
                    events.clear()
        yield [generation.usage()]

    def _answer(self, choice: Choice, inputs: Mapping[str, Any]) -> Generator[None, None, None]:
        model, processed = self._model, choice.generation.processed
        fields = {
            "input_ids": torch.tensor([choice.tokens]),
            "attention_mask": torch.ones(1, len(choice.tokens), dtype=torch.long),
        }
        for name, value in {**fields, **inputs}.items():
            fields[name] = value.to(model.device, model.dtype if value.is_floating_point() else None)
        if choice.unscored < len(choice.tokens) - 1:
            for position, row in enumerate(model(**fields).logits[0, :-1]):
                choice.consume(row.float().cpu().numpy(), position)
        with closing(iterate(self._generate, fields, max(1, choice.max_tokens))) as tokens:
            logits = next(tokens)
            while True:
                if choice.generated < self._shortest and not processed.form.grammar:
                    logits[list(processed.end_tokens)] = -1e30
                choice.consume(logits, len(choice.tokens) - 1)
                yield None
                logits = tokens.send(choice.tokens[-1])

    def _generate(self, fields: Mapping[str, Any], most: int, callback: Callable[[Any], int]) -> None:
        def pick(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            token = callback(scores[0].float().cpu().numpy())
            self._pretrained.use_granted_cores()
            forced = torch.full_like(scores, -torch.inf)
            forced[0, token] = 0
            return forced

        self._pretrained.use_granted_cores()
        self._model.generate(**fields, max_new_tokens=most, logits_processor=[pick])


def _tokenizer(theirs: Any) -> Tokenizer:
    if not hasattr(theirs, "backend_tokenizer"):
        raise ModelError(f"The model's {type(theirs).__name__} has no tokenizer.json, and none can be made from it.")
    with tempfile.TemporaryDirectory() as folder:
        theirs.backend_tokenizer.save(str(path := Path(folder, "tokenizer.json")))
        return Tokenizer({"tokenizer.json": path})
