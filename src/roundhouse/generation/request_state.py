"""A request while it runs: its choices turn logits into events."""

import secrets
from collections.abc import Callable

from roundhouse.chat.output_parser import ParsedOutput
from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.events import Delta, Event, Finish, FinishReason, Logprob, ToolCall, Usage
from roundhouse.generation.inputs.input_processor import ProcessedRequest, Prompt
from roundhouse.generation.outputs.detokenizer import Detokenizer
from roundhouse.generation.outputs.stops import Pattern
from roundhouse.generation.sampling.sampler import Sampler, score
from roundhouse.generation.scheduling.scheduler import Sequence
from roundhouse.runtime.stage import Draw, Logits


class Generation:
    def __init__(
        self,
        processed: ProcessedRequest,
        tokenizer: Tokenizer,
        arrived: float,
        emit: Callable[[Event | Exception], None],
    ):
        self.processed, self.tokenizer, self.emit = processed, tokenizer, emit
        max_time, n = processed.request.stops.max_time, processed.request.n
        self.deadline = None if max_time is None else arrived + max_time
        self.cancelled = False
        self.ending: Callable[[Choice], None] = lambda _: None  # called while the choice still holds its blocks
        self.choices = [
            Choice(self, processed.prompts[index // n], index) for index in range(processed.request.choices)
        ]
        self.unfinished = len(self.choices)

    def usage(self) -> Usage:
        """Each prompt counts once, however many choices share it."""
        prompts, firsts = self.processed.prompts, self.choices[:: self.processed.request.n]
        return Usage(
            prompt_tokens=sum(len(prompt.tokens) for prompt in prompts),
            completion_tokens=sum(choice.generated for choice in self.choices),
            cached_tokens=sum(choice.cached or 0 for choice in firsts),
            truncated_tokens=sum(prompt.truncated for prompt in prompts),
            reasoning_tokens=sum(choice.reasoned for choice in self.choices),
            drafted_tokens=sum(choice.drafted for choice in self.choices),
            accepted_tokens=sum(choice.accepted for choice in self.choices),
        )


class Choice(Sequence):
    def __init__(self, generation: Generation, prompt: Prompt, index: int) -> None:
        processed, request = generation.processed, generation.processed.request
        first_scored = request.score_from if request.echo and request.top_logprobs is not None else None
        super().__init__(
            list(prompt.tokens),
            score_from=first_scored,
            bulk=request.bulk,
            adapter=processed.adapter,
            salt=repr((request.cache_owner, request.cache_salt)),
        )
        self.generation, self.finished = generation, False
        self._prompt, self._index, self._top = prompt, index, request.top_logprobs
        self._sampler = Sampler(processed.sampling, prompt.tokens if processed.continues else (), index % request.n)
        strip_space = processed.strips_space
        self._detokenizer = Detokenizer(processed.text_stops, processed.token_stops, strip_space)
        self._parser, self._grammar = (
            processed.parser and processed.parser(),
            processed.grammar and processed.grammar.copy(),
        )
        self._calls = self.reasoned = self.drafted = self.accepted = 0
        self._echoed = not request.echo
        first = prompt.tokens[0]
        self._prompt_logprobs = (
            [Logprob(first, generation.tokenizer.piece(first), None)] if self._top is not None else []
        )

    @property
    def max_tokens(self) -> int:
        return self._prompt.max_tokens

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self._prompt.tokens)

    @property
    def left(self) -> int:
        return self.max_tokens - self.generated

    def draw(self, position: int) -> Draw | None:
        """How to pick the token after `position`, if that is all that this choice wants of its logits."""
        return None if self._grammar or self._top is not None else self._sampler.draw(position + 1 - len(self.tokens))

    def consume(self, logits: Logits | int, position: int) -> None:
        """Take the logits that follow the token at `position`, or the token that its `draw` gave."""
        if position + 1 < len(self.tokens):
            self._prompt_logprobs.append(self._logprob(logits, self.tokens[position + 1]))
            return
        self._echo()
        if self._prompt.max_tokens == 0:
            self.finish("length")
            return
        processed, tokenizer = self.generation.processed, self.generation.tokenizer
        token = self._sampler.pick(logits, self._grammar.allowed() if self._grammar else None)
        self.tokens.append(token)
        if token in processed.end_tokens:
            self.finish("end")
            return
        logprob = None if self._top is None else self._logprob(logits, token)
        piece = tokenizer.piece(token) if token in processed.shown else tokenizer.visible_piece(token)
        if stop := self._detokenizer.push(token, piece, logprob):
            self.finish("stop", stop)
        elif self._grammar and self._grammar.take(token):
            self.finish("end")
        elif self.generated == self._prompt.max_tokens:
            self.finish("length")
        else:
            self._send(*self._detokenizer.take())
            if self._calls and not processed.request.tools.parallel:
                self.finish("end")

    def finish(self, reason: FinishReason, pattern: Pattern | None = None) -> None:
        self._echo()
        cut = reason in ("length", "deadline")
        self._send(*self._detokenizer.take(final=True), cut)
        reason = "tools" if self._calls and not cut else reason
        self.generation.ending(self)
        self.finished = True
        self.generation.unfinished -= 1
        self.generation.emit(Finish(self._index, reason, pattern.stop if pattern else None))

    def _echo(self) -> None:
        if not self._echoed:
            self._echoed = True
            self._send(self._prompt.echo, self._prompt_logprobs)

    def _send(self, text: str, logprobs: list[Logprob], cut: bool | None = None) -> None:
        """`cut` is given with the last of the text."""
        parsed = ParsedOutput(text)
        if self._parser:
            parsed = self._parser.feed(text) if cut is None else self._parser.end(text, cut=cut)
        if parsed.text or parsed.reasoning or logprobs:
            self.reasoned = self.generated if parsed.reasoning else self.reasoned
            self.generation.emit(Delta(self._index, parsed.text, logprobs, parsed.reasoning))
        for name, arguments in parsed.calls:
            if self.generation.processed.request.tools.parallel or not self._calls:
                self.generation.emit(ToolCall(self._index, self._calls, secrets.token_hex(8), name, arguments))
                self._calls += 1

    def _logprob(self, logits: Logits | int, token: int) -> Logprob:
        assert not isinstance(logits, int)
        piece = self.generation.tokenizer.piece
        (_, chosen), *top = score(logits, token, self._top or 0)
        return Logprob(token, piece(token), chosen, [Logprob(each, piece(each), value) for each, value in top])
