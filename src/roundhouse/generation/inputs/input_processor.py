"""Holds a request against one model (its vocabulary, context and defaults), and makes it ready to run."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from roundhouse.chat.output_parser import OutputParser
from roundhouse.chat.rwkv_tokenizer import find_rwkv_tokenizer
from roundhouse.chat.template import ChatTemplate
from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.chat.tool_formats import THINK, UNTHINK
from roundhouse.core import limits
from roundhouse.core.errors import ContextOverflow, InvalidRequest
from roundhouse.core.requests import Generate, Sampling, Stops
from roundhouse.core.spec import TOOL_TEMPLATE
from roundhouse.generation.inputs.generation_config import GenerationConfig
from roundhouse.generation.stops import Pattern, compile_stops
from roundhouse.runtime.architecture import Architecture
from roundhouse.runtime.batch import Adapter

if TYPE_CHECKING:
    from roundhouse.generation.sampling.grammar import Grammar

_ROOM = 1024  # tokens left for an answer of no stated length, after a prompt that had to be cut


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    truncated: int
    max_tokens: int
    echo: str


@dataclass(frozen=True)
class ProcessedRequest:
    request: Generate
    adapter: Adapter | None
    prompts: Sequence[Prompt]
    sampling: Sampling
    end_tokens: frozenset[int]
    text_stops: Sequence[Pattern]
    token_stops: Sequence[Pattern]
    continues: bool  # whether the answer follows the prompt in one text, which an encoder-decoder's does not
    strips_space: bool
    parser: Callable[[], OutputParser] | None = None
    grammar: "Grammar | None" = None
    shown: frozenset[int] = frozenset()  # special tokens that the parser must see
    turn_ends: Sequence[int] = ()  # the tokens that end a message


class InputProcessor:
    def __init__(
        self,
        paths: Mapping[str, Path],
        tokenizer: Tokenizer,
        defaults: GenerationConfig | None = None,
        *,
        continues: bool = True,
        template: str | None = None,
        turn_starts: Sequence[str] = (),
    ) -> None:
        """`template` and `turn_starts` are those of `ChatDefaults`."""
        self.tokenizer, self._continues = tokenizer, continues
        self._adapter: Adapter | None = None
        self.turn_starts, self.chat = turn_starts, ChatTemplate(paths, self.tokenizer, usual=template)
        self._defaults = defaults or GenerationConfig(paths)

    @property
    def end_tokens(self) -> list[int]:
        # Many tuned models name their turn's end only in the tokenizer's config.
        named = self.tokenizer.special.get(self.chat.named_tokens.get("eos_token", ""))
        return [*([] if named is None else [named]), *self._defaults.end_tokens]

    @property
    def answer_ends(self) -> list[int]:
        """Those of a chat. The configs of a merged model often name the end of a text, and not that of a turn."""
        turn_end = self.tokenizer.special.get(self.chat.turn_end)
        return [*self.end_tokens, *([] if turn_end is None or turn_end in self.end_tokens else [turn_end])]

    def adapted(self, adapter: Adapter, paths: Mapping[str, Path]) -> "InputProcessor":
        """For an adapter, whose own chat template, if it has one, is what it was trained with."""
        processor = copy.copy(self)
        processor._adapter = adapter
        if (chat := ChatTemplate(paths, self.tokenizer, self.chat.named_tokens)).available and (
            chat.source != self.chat.source or TOOL_TEMPLATE in paths
        ):
            processor.chat = chat
        return processor

    def prepare(self, request: Generate, vocab_size: int, context: int) -> ProcessedRequest:
        stops = request.stops
        _check_ids("logit_bias", request.sampling.logit_bias, vocab_size)
        _check_ids("stop_token_ids", stops.token_ids, vocab_size)
        _check_ids("stop_token_sequences", (token for tokens in stops.sequences for token in tokens), vocab_size)
        if request.pictures:
            raise InvalidRequest("This model reads only text, and the messages have a picture.", "messages")
        if request.messages is not None and not self.chat.available:
            raise InvalidRequest("This model has no chat template, so it can only continue a prompt.", "messages")
        chat = None if request.messages is None else self.render(request)
        text_stops, token_stops = compile_stops(stops, self.tokenizer.special)
        if chat is not None and not (stops.ignore_eos or request.shape or request.tools.required or request.tools.only):
            spelt = self.chat.turn_end[: limits.STOP_LENGTH] if self.chat.turn_end not in self.tokenizer.special else ""
            ends = self.turn_starts or [spelt] * bool(spelt)
            text_stops += (replace(each, stop=None) for each in compile_stops(Stops(ends), {})[0])
        prompts = request.prompts if chat is None else [chat]
        processed = ProcessedRequest(
            request,
            self._adapter,
            [self._prompt(request, each, vocab_size, context) for each in prompts],
            self._defaults.fill(request.sampling, request.n),
            frozenset(() if stops.ignore_eos else self.end_tokens),
            text_stops,
            token_stops,
            self._continues,
            (chat is not None or not self._continues)
            and not request.continue_final
            and (self.tokenizer.strips_space or bool(self.turn_starts)),
        )
        return self.formed(processed, chat, vocab_size)

    def render(self, request: Generate, *, as_parts: bool = False) -> str:
        assert request.messages
        messages, begun = (
            (request.messages[:-1], request.messages[-1].text) if request.continue_final else (request.messages, "")
        )
        if not messages:
            raise InvalidRequest("The message that is continued needs one before it.", "messages")
        if begun and not self.tokenizer.strips_space and self.turn_starts:  # whose prompt ends with a colon
            begun = f" {begun.lstrip()}"
        return self.chat.render(messages, request.template_options, request.tools.offered, begun, as_parts=as_parts)

    def formed(self, processed: ProcessedRequest, chat: str | None, vocab_size: int) -> ProcessedRequest:
        """With what reads the answer to a rendered `chat`, and what holds it to its shape."""
        request, form, parser = processed.request, self.chat.calls, None
        tools, ending = request.tools, (chat or "").rstrip()
        thinking, may_think = ending.endswith(THINK), not (ending.endswith(UNTHINK) or request.continue_final)
        markers = [THINK, UNTHINK, *([form.opening, form.closing] if tools.offered else [])] if chat else []
        if chat is not None:
            names = [tool.name for tool in tools.offered]
            parser = partial(OutputParser, form if names else None, names, thinking=thinking, may_think=may_think)
        grammar, end_tokens = None, self.end_tokens if chat is None else self.answer_ends
        if (
            request.shape or tools.required or tools.only or any(tool.strict for tool in tools.offered)
        ) and not request.only_count:
            from roundhouse.generation.sampling.grammar import compile_grammar

            think = "begun" if thinking else "may" if chat and may_think and self.chat.thinks else None
            grammar = compile_grammar(self.tokenizer, vocab_size, end_tokens, request.shape, tools, form, think)
        shown = frozenset(self.tokenizer.special[each] for each in markers if each in self.tokenizer.special)
        ends = frozenset(end_tokens if grammar or not request.stops.ignore_eos else ())
        return replace(processed, end_tokens=ends, parser=parser, grammar=grammar, shown=shown, turn_ends=end_tokens)

    def _prompt(self, request: Generate, given: str | Sequence[int], vocab_size: int, context: int) -> Prompt:
        field = "prompt" if request.messages is None else "messages"
        keep = request.truncate_prompt_tokens
        most = context * (16 if len(given) <= 16 * context else self.tokenizer.longest_piece)
        if not isinstance(given, str):
            tokens = list(given)
        elif len(given) > most and (keep is None or len(given) > limits.TRUNCATED_CHARACTERS):
            # Tokenising takes a hundred times the text's size in memory.
            also = "" if keep is None else f", and more than the {limits.TRUNCATED_CHARACTERS} that can be truncated"
            raise ContextOverflow(
                f"The prompt has {len(given)} characters, far more than fit the context of {context} tokens{also}.",
                field,
            )
        elif request.messages is not None:
            tokens = self.chat.encode(given)
        else:
            tokens = self.tokenizer.encode(given, add_special=True)
        if not tokens:
            raise InvalidRequest("The prompt is empty, and this model has no start token to continue from.", field)
        _check_ids(field, tokens, vocab_size)

        answer = 1 if request.max_tokens is None else request.max_tokens
        if request.fits_answer:
            answer = max(1, min(answer, context - (len(tokens) if self._continues else 1)))
        if answer >= context:
            raise ContextOverflow(f"max_tokens is {answer}, but the context is {context} tokens in all.", "max_tokens")
        size, fit = len(tokens), context - answer if self._continues else context
        fit = size if request.only_count else fit
        if keep == -1 and size > fit and request.max_tokens is None and self._continues:
            fit = context - max(1, min(_ROOM, context // 4))
        if keep is not None:
            tokens = tokens[-min(fit, context if keep == -1 else keep) :]
        if len(tokens) > fit:
            needs = f" and the answer needs {answer} more" if self._continues else ""
            raise ContextOverflow(
                f"The prompt has {size} tokens{needs}, but the context is {context}. "
                "Shorten either, or set truncate_prompt_tokens to -1 to drop the prompt's start.",
                "max_tokens" if size < context else field,
            )
        room = context - (len(tokens) if self._continues else 1)
        max_tokens = min(room, self._defaults.max_tokens or room) if request.max_tokens is None else answer
        echo = ""
        if request.echo:
            whole = isinstance(given, str) and len(tokens) == size
            echo = str(given) if whole else b"".join(map(self.tokenizer.piece, tokens)).decode(errors="replace")
        return Prompt(tokens, size - len(tokens), max_tokens, echo)


def load_input_processor(paths: Mapping[str, Path], model: Architecture) -> InputProcessor:
    usual, vocab_size = model.chat_defaults, model.embedding.num_embeddings
    tokenizer = find_rwkv_tokenizer(paths, vocab_size) if usual.tokenizer == "rwkv" else Tokenizer(paths)
    defaults = GenerationConfig(paths)
    defaults.end_tokens = [*usual.end_tokens, *defaults.end_tokens]
    return InputProcessor(paths, tokenizer, defaults, template=usual.template, turn_starts=usual.turn_starts)


def _check_ids(field: str, tokens: Iterable[int], vocab_size: int) -> None:
    if (highest := max(tokens, default=0)) >= vocab_size:
        raise InvalidRequest(
            f"{field} has the token id {highest}, but this model's ids end at {vocab_size - 1}.", field
        )
