"""Holds a request against one model (its vocabulary, context and defaults), and makes it ready to run."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from roundhouse.chat.infill import infill_of
from roundhouse.chat.parsing.output_parser import Start
from roundhouse.chat.rwkv_tokenizer import find_rwkv_tokenizer
from roundhouse.chat.template import ChatTemplate
from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.chat.truncation import shortened
from roundhouse.core import limits
from roundhouse.core.errors import ContextOverflow, InvalidRequest
from roundhouse.core.events import Accepted, Tokenized
from roundhouse.core.formats.file_names import TOOL_TEMPLATE
from roundhouse.core.messages import Message
from roundhouse.core.requests import Generate, Sampling, Stops, Tokenize
from roundhouse.generation.inputs.answer_form import AnswerForm, answer_form
from roundhouse.generation.inputs.generation_config import GenerationConfig
from roundhouse.generation.inputs.pictures import Pictures
from roundhouse.generation.sampling.rwkv_runner import Marks, as_trained
from roundhouse.generation.scheduling.sequence import Tile
from roundhouse.generation.stops import Pattern, compile_stops
from roundhouse.models.vision.tower import Tower
from roundhouse.runtime.architecture import Architecture
from roundhouse.runtime.batch import Adapter

_ROOM = 1024  # tokens left for an answer of no stated length, after a prompt that had to be cut
_COUNTED = 2**18  # characters at a time
_TURN_TOKENS = 3  # about what a template puts around a message


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    truncated: int
    max_tokens: int
    echo: str
    tiles: Sequence[Tile] = ()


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
    form: AnswerForm = field(default_factory=AnswerForm)
    turn_ends: Sequence[int] = ()  # the tokens that end a message
    runner_marks: Marks | None = None

    def accepted(self) -> Accepted:
        return Accepted(sum(len(prompt.tokens) for prompt in self.prompts), self.form.relaxed)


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
        sees: bool = False,
        own_template: str | None = None,
    ) -> None:
        """`template` and `turn_starts` are those of `ChatDefaults`. A name's `own_template` replaces any other."""
        self.tokenizer, self._continues = tokenizer, continues
        self._adapter: Adapter | None = None
        self.turn_starts, self._own_template = () if own_template else turn_starts, own_template
        self.chat = ChatTemplate(paths, self.tokenizer, usual=template, as_parts=sees, instead=own_template)
        self._infill, self._sees = infill_of(tokenizer), sees
        self._defaults = defaults or GenerationConfig(paths)
        self._pictures: Pictures | None = None
        self._why_blind = ""

    def see(self, tower: Tower | None, why_not: str) -> None:
        self._sees, self._why_blind = bool(tower), why_not
        if tower:
            self._pictures = Pictures(tower, self.tokenizer)
            self.chat.picture = self._pictures.written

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

    @property
    def abilities(self) -> list[str]:
        chats = self.chat.available
        has = {"tools": chats, "thinking": chats and self.chat.traits(tools=False).reasoning}
        return [name for name, value in {**has, "vision": self._sees, "insert": self._infill}.items() if value]

    def adapted(self, adapter: Adapter | None, paths: Mapping[str, Path]) -> "InputProcessor":
        """For an adapter, whose own chat template, if it has one, is what it was trained with."""
        processor = copy.copy(self)
        processor._adapter = adapter
        if (
            not self._own_template
            and (chat := ChatTemplate(paths, self.tokenizer, self.chat.named_tokens)).available
            and (chat.source != self.chat.source or TOOL_TEMPLATE in paths)
        ):
            processor.chat, chat.picture = chat, self.chat.picture
        return processor

    def prepare(self, request: Generate, vocab_size: int, context: int, dropped: int = 0) -> ProcessedRequest:
        """`dropped` are the tokens of turns that the caller has left out of a prompt."""
        stops = request.stops
        _check_ids("logit_bias", request.sampling.logit_bias, vocab_size)
        _check_ids("context", request.earlier_tokens or (), vocab_size)
        _check_ids("stop_token_ids", stops.token_ids, vocab_size)
        _check_ids("stop_token_sequences", (token for tokens in stops.sequences for token in tokens), vocab_size)
        if request.pictures and not self._pictures:
            refusal = f"This model reads only text, and the messages have a picture. {self._why_blind}"
            raise InvalidRequest(refusal.strip(), "messages")
        if request.messages is not None and not self.chat.available:
            raise InvalidRequest("This model has no chat template, so it can only continue a prompt.", "messages")
        if request.messages is not None:
            request, dropped = self.fitted(request, context)
        chat, start = (None, None) if request.messages is None else self.render(request, request.messages)
        text_stops, token_stops = compile_stops(stops, self.tokenizer.special)
        if chat is not None and not (stops.ignore_eos or request.shape or request.tools.required or request.tools.only):
            spelt = self.chat.turn_end[: limits.STOP_LENGTH] if self.chat.turn_end not in self.tokenizer.special else ""
            ends = self.turn_starts or [spelt] * bool(spelt)
            text_stops += (replace(each, stop=None) for each in compile_stops(Stops(ends), {})[0])
        prompts = request.prompts if chat is None else [chat]
        processed = ProcessedRequest(
            request,
            self._adapter,
            [self._prompt(request, each, vocab_size, context, dropped) for each in prompts],
            self._defaults.fill(request.sampling, request.n),
            frozenset(() if stops.ignore_eos else self.end_tokens),
            text_stops,
            token_stops,
            self._continues,
            (chat is not None or not self._continues)
            and not request.continue_final
            and (self.tokenizer.strips_space or bool(self.turn_starts)),
        )
        if request.as_rwkv_runner:
            processed = replace(processed, runner_marks=self._runner_marks)
        return self.formed(processed, start, vocab_size)

    @cached_property
    def _runner_marks(self) -> Marks:
        return Marks.of(lambda text: self.tokenizer.encode(text, add_special=False))

    def tokenize(self, request: Tokenize, vocab_size: int, context: int) -> Tokenized:
        if isinstance(given := request.given, Generate):
            tokens = self.prepare(replace(given, only_count=True), vocab_size, context).prompts[0].tokens
        elif isinstance(given, str):
            encode = self.tokenizer.encode if request.parse_special else self.tokenizer.encode_literally
            tokens = encode(given, add_special=request.add_special)
        else:
            _check_ids("tokens", tokens := list(given), vocab_size)
        return Tokenized(tokens, list(map(self.tokenizer.piece, tokens)), self.tokenizer.decode(tokens))

    def render(self, request: Generate, messages: Sequence[Message]) -> tuple[str, Start]:
        messages, answer = (messages[:-1], messages[-1]) if request.continue_final else (messages, None)
        if not messages:
            raise InvalidRequest("The message that is continued needs one before it.", "messages")
        if answer and answer.text and not self.tokenizer.strips_space and self.turn_starts:  # it follows a colon
            answer = replace(answer, parts=[f" {answer.text.lstrip()}"])
        if request.earlier_tokens:
            earlier = self.tokenizer.decode(request.earlier_tokens)  # clients send their system message each time
            new = [each for each in messages if each.role != "system" or each.text.strip() not in earlier]
            return self.chat.begun(self.chat.next_turn(new, request.template_options), answer)
        return self.chat.begun(self.chat.render(messages, request.template_options, request.tools.offered), answer)

    def formed(self, processed: ProcessedRequest, start: Start | None, vocab_size: int) -> ProcessedRequest:
        """With the form of its answer, and the tokens that end that. `start` is None for a prompt that is no chat."""
        request, ends = processed.request, self.end_tokens if start is None else self.answer_ends
        if request.tools.offered and (end := self.chat.traits(tools=True).calls.end) in self.tokenizer.special:
            ends = [*ends, self.tokenizer.special[end]]
        if request.suffix is not None and self._infill:
            ends = [*ends, *self._infill.ends]
        form = answer_form(request, self.chat, start, vocab_size, ends)
        obeyed = frozenset(ends if form.grammar or not request.stops.ignore_eos else ())
        return replace(processed, end_tokens=obeyed, form=form, turn_ends=ends)

    def fitted(self, request: Generate, context: int) -> tuple[Generate, int]:
        """Without the oldest turns, if it drops those that do not fit; and about how many tokens they have."""
        messages, room = request.messages or (), context - min(request.max_tokens or _ROOM, _ROOM, context // 4)
        characters = sum(len(each.text) + sum(len(call.arguments) for call in each.tool_calls) for each in messages)
        if not (request.drops_turns and messages and self.chat.available) or characters > limits.TRUNCATED_CHARACTERS:
            return request, 0

        def seen(*some: Message) -> int:
            return (
                self._pictures.count(request, [it.data for each in some for it in each.images]) if self._pictures else 0
            )

        def size_of(message: Message) -> int:
            return self._size_of(message) + seen(message)

        def prompt_size_of(kept: Sequence[Message]) -> int:
            return len(self.chat.encode(self.render(request, kept)[0])) + seen(*kept)

        if (whole := sum(map(size_of, messages))) <= room and prompt_size_of(messages) <= room:
            return request, 0
        kept = shortened(messages, room, size_of, prompt_size_of)
        return replace(request, messages=kept), whole - sum(map(size_of, kept))

    def _size_of(self, message: Message) -> int:
        texts = (message.text, *(call.arguments for call in message.tool_calls))
        return _TURN_TOKENS + len(self.tokenizer.encode(" ".join(texts)))

    def _tokens(self, request: Generate, given: str) -> list[int]:
        earlier = list(request.earlier_tokens or ())
        if request.messages is not None:
            return earlier + self.chat.encode(given)
        if request.suffix is None:
            return earlier + self.tokenizer.encode(given, add_special=not earlier)
        if not self._infill:
            raise InvalidRequest("This model has no fill-in-the-middle tokens, so it cannot take a suffix.", "suffix")
        if request.truncate_prompt_tokens:
            raise InvalidRequest("A prompt with a suffix cannot be truncated.", "truncate_prompt_tokens")
        return self._infill.tokens(given, request.suffix)

    def _is_far_too_long(self, text: str, context: int) -> bool:
        """Tokenising takes a hundred times a text's size in memory, so a long one is first counted piece by piece."""
        if len(text) <= min(16 * context, _COUNTED):
            return False
        if len(text) > context * self.tokenizer.longest_piece:
            return True
        pieces = (text[at : at + _COUNTED] for at in range(0, len(text), _COUNTED))
        counts = accumulate(len(self.tokenizer.encode(self.chat.spelled(piece))) for piece in pieces)
        return len(text) > _COUNTED and any(count > 2 * context for count in counts)

    def _prompt(
        self, request: Generate, given: str | Sequence[int], vocab_size: int, context: int, dropped: int
    ) -> Prompt:
        field = "prompt" if request.messages is None else "messages"
        keep, length = request.truncate_prompt_tokens, len(given) + len(request.suffix or "")
        any_size = keep is not None or request.only_count
        must_fit = not any_size or length > limits.TRUNCATED_CHARACTERS
        if isinstance(given, str) and must_fit and self._is_far_too_long(given + (request.suffix or ""), context):
            also = f", and more than the {limits.TRUNCATED_CHARACTERS} that can be truncated" if any_size else ""
            raise _overflow(f"{length} characters{also}", context, field)
        tiles: Sequence[Tile] = ()
        if self._pictures and request.pictures:
            tokens, tiles = self._pictures.encode(request, self.chat, str(given))
        else:
            tokens = self._tokens(request, given) if isinstance(given, str) else list(given)
        tokens = (
            as_trained(tokens, vocab_size)
            if request.as_rwkv_runner and isinstance(given, str) and not tiles
            else tokens
        )
        if not tokens:
            raise InvalidRequest("The prompt is empty, and this model has no start token to continue from.", field)
        _check_ids(field, tokens, vocab_size)

        size, asked = len(tokens), request.max_tokens
        fit = size if request.only_count else context - (self._continues and asked != 0)
        if tiles and keep is not None:
            check_uncut(request, size)
            keep = None
        if keep is not None and self._continues and not request.only_count:
            if asked is not None and asked < context:
                fit = context - asked
            elif keep == -1 and size > fit:
                fit = context - max(1, min(_ROOM, context // 4))
        if keep is not None:
            tokens = tokens[-min(fit, context if keep == -1 else keep) :]
        if len(tokens) > fit:
            raise _overflow(f"{size} tokens > {fit}", context, field)
        room = context - (len(tokens) if self._continues else 1)
        echo = ""
        if request.echo:
            whole = isinstance(given, str) and len(tokens) == size
            echo = str(given) if whole else b"".join(map(self.tokenizer.piece, tokens)).decode(errors="replace")
        max_tokens = min(room, (self._defaults.max_tokens or room) if asked is None else asked)
        return Prompt(tokens, dropped + size - len(tokens), max_tokens, echo, tiles)


def check_uncut(request: Generate, size: int) -> None:
    """A cut might go through a picture. So such a prompt is whole, or else refused."""
    if 0 < (request.truncate_prompt_tokens or 0) < size:
        raise InvalidRequest("A prompt with pictures cannot be truncated.", "truncate_prompt_tokens")


def _overflow(size: str, context: int, field: str) -> ContextOverflow:
    """In the words by which Claude Code and LiteLLM know that they must shorten a conversation."""
    return ContextOverflow(
        f"The prompt is too long: {size}. This model's maximum context length is {context} tokens, with the answer.",
        field,
    )


def load_input_processor(paths: Mapping[str, Path], model: Architecture, template: str | None = None) -> InputProcessor:
    usual, vocab_size = model.chat_defaults, model.embedding.num_embeddings
    tokenizer = find_rwkv_tokenizer(paths, vocab_size) if usual.tokenizer == "rwkv" else Tokenizer(paths)
    defaults = GenerationConfig(paths)
    defaults.end_tokens = [*usual.end_tokens, *defaults.end_tokens]
    return InputProcessor(
        paths, tokenizer, defaults, template=usual.template, turn_starts=usual.turn_starts, own_template=template
    )


def _check_ids(field: str, tokens: Iterable[int], vocab_size: int) -> None:
    if (highest := max(tokens, default=0)) >= vocab_size:
        raise InvalidRequest(
            f"{field} has the token id {highest}, but this model's ids end at {vocab_size - 1}.", field
        )
