"""From one choice's tokens to its events: text up to a stop, reasoning, tool calls, and how it ended."""

import secrets
from collections.abc import Callable

from roundhouse.chat.output_parser import ParsedOutput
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
        self._parser = processed.parser and processed.parser()
        self._tokens = self._calls = self.reasoning_tokens = 0

    @property
    def has_its_only_call(self) -> bool:
        return bool(self._calls) and not self._processed.request.tools.parallel

    def push(self, token: int, logprob: Logprob | None) -> Pattern | None:
        """The stop that this token completes, if any. Nothing is sent yet."""
        self._tokens += 1
        shown = token in self._processed.shown
        piece = self._tokenizer.piece(token) if shown else self._tokenizer.visible_piece(token)
        return self._detokenizer.push(token, piece, logprob)

    def flush(self) -> None:
        self.send(*self._detokenizer.take())

    def finish(self, reason: FinishReason, pattern: Pattern | None) -> None:
        cut = reason in ("length", "deadline")
        self.send(*self._detokenizer.take(final=True), cut)
        reason = "tools" if self._calls and not cut else reason
        self._emit(Finish(self._index, reason, pattern.stop if pattern else None))

    def send(self, text: str, logprobs: list[Logprob], cut: bool | None = None) -> None:
        """`cut` is given with the last of the text."""
        parsed = ParsedOutput(text)
        if self._parser:
            parsed = self._parser.feed(text) if cut is None else self._parser.end(text, cut=cut)
        if parsed.text or parsed.reasoning or logprobs:
            self.reasoning_tokens = self._tokens if parsed.reasoning else self.reasoning_tokens
            self._emit(Delta(self._index, parsed.text, logprobs, parsed.reasoning))
        for name, arguments in parsed.calls:
            if not self.has_its_only_call:
                self._emit(ToolCall(self._index, self._calls, secrets.token_hex(8), name, arguments))
                self._calls += 1
