"""From one choice's tokens to its events: text up to a stop, reasoning, tool calls, and how it ended."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from roundhouse.chat.parsing.output_parser import Parsed
from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.events import Delta, Event, Finish, FinishReason, Logprob, ToolCall
from roundhouse.generation.inputs.input_processor import ProcessedRequest
from roundhouse.generation.outputs.detokenizer import Detokenizer
from roundhouse.generation.stops import Pattern


class OutputProcessor:
    def __init__(
        self, processed: ProcessedRequest, tokenizer: Tokenizer, index: int, emit: Callable[[Event], None]
    ) -> None:
        self._processed, self._tokenizer, self._index, self._emit = processed, tokenizer, index, emit
        self._detokenizer = Detokenizer(processed.text_stops, processed.token_stops, processed.strips_space)
        self._parser = processed.form.parser and processed.form.parser()
        self._call: ToolCall | None = None  # the latest
        self.reasoning_tokens = 0

    @property
    def has_its_only_call(self) -> bool:
        return bool(self._parser and self._parser.is_done)

    @property
    def is_reasoning(self) -> bool:
        """And could stop just here, between two characters."""
        return bool(self._parser and self._parser.is_reasoning) and not self._detokenizer.within_character

    @property
    def is_over_budget(self) -> bool:
        budget = self._processed.form.thinking_budget
        return budget is not None and self.reasoning_tokens >= budget and self.is_reasoning

    def push(self, token: int, logprob: Logprob | None) -> Pattern | None:
        """The stop that this token completes, if any. Nothing is sent yet."""
        self.reasoning_tokens += bool(self._parser and self._parser.is_reasoning)
        shown = token in self._processed.form.shown
        piece = self._tokenizer.piece(token) if shown else self._tokenizer.visible_piece(token)
        return self._detokenizer.push(token, piece, logprob)

    def flush(self) -> None:
        self.send(*self._detokenizer.take())

    def finish(self, reason: FinishReason, pattern: Pattern | None, tokens: Sequence[int] = ()) -> None:
        cut = reason in ("length", "deadline")
        self.send(*self._detokenizer.take(final=True), cut)
        reason = "tools" if self._call and not cut else reason
        self._emit(Finish(self._index, reason, pattern.stop if pattern else None, tokens))

    def send(self, text: str, logprobs: list[Logprob], cut: bool | None = None) -> None:
        """`cut` is given with the last of the text."""
        parsed = [Parsed("text", text)] if text else []
        if self._parser:
            parsed = self._parser.feed(text) if cut is None else self._parser.end(text, cut=cut)
        events: list[Delta | ToolCall] = []
        for kind, group in groupby(parsed, lambda each: each.kind):
            text = "".join(each.text for each in group)
            if kind == "call":
                number = self._call.index + 1 if self._call else 0
                events.append(call := ToolCall(self._index, number, secrets.token_hex(8), text, ""))
                self._call = call
            elif kind == "arguments":
                assert self._call
                events[-1:] = [
                    *(each for each in events[-1:] if each is not self._call),
                    replace(self._call, arguments=text),
                ]
            else:
                events.append(
                    Delta(self._index, text, logprobs) if kind == "text" else Delta(self._index, "", logprobs, text)
                )
                logprobs = []
        for event in (*events, *([Delta(self._index, "", logprobs)] if logprobs else [])):
            self._emit(event)
