"""A request while it runs: its choices turn logits into events."""

import time
from collections.abc import Callable

from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core import callers
from roundhouse.core.events import Event, FinishReason, Logprob, Usage
from roundhouse.generation.inputs.input_processor import ProcessedRequest, Prompt
from roundhouse.generation.outputs.output_processor import OutputProcessor
from roundhouse.generation.sampling.rwkv_runner import RunnerSampler
from roundhouse.generation.sampling.sampler import Sampler, score
from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.generation.stops import Pattern
from roundhouse.runtime.stage import Logits, SamplingRow


class RequestState:
    def __init__(
        self,
        processed: ProcessedRequest,
        tokenizer: Tokenizer,
        arrived: float,
        emit: Callable[[Event | Exception], None],
    ):
        self.owner, self._ready = callers.current.get().owner, time.monotonic()
        self._started = self._answered = 0.0
        self.processed, self.tokenizer, self.emit = processed, tokenizer, emit
        max_time, n = processed.request.stops.max_time, processed.request.n
        self.deadline = None if max_time is None else arrived + max_time
        self.cancelled = False
        self.ending: Callable[[Choice], None] = lambda _: (
            None
        )  # called while the choice still holds its part of the caches
        self.choices = [
            Choice(self, processed.prompts[index // n], index) for index in range(processed.request.choices)
        ]
        self.unfinished = len(self.choices)

    def start(self) -> None:
        """A step is about to compute some of it."""
        self._started = self._started or time.monotonic()

    def answer(self) -> None:
        """A prompt of it has been read."""
        self._answered = self._answered or time.monotonic()

    def usage(self) -> Usage:
        """Each prompt counts once, however many choices share it."""
        prompts, firsts = self.processed.prompts, self.choices[:: self.processed.request.n]
        return Usage(
            queue_seconds=max(0, self._started - self._ready),
            decoding_seconds=self._answered and time.monotonic() - self._answered,
            prompt_tokens=sum(len(prompt.tokens) for prompt in prompts),
            completion_tokens=sum(choice.generated for choice in self.choices),
            cached_tokens=sum(choice.cached or 0 for choice in firsts),
            truncated_tokens=sum(prompt.truncated for prompt in prompts),
            reasoning_tokens=sum(choice.output.reasoning_tokens for choice in self.choices),
            drafted_tokens=sum(choice.drafted for choice in self.choices),
            accepted_tokens=sum(choice.accepted for choice in self.choices),
        )


class Choice(Sequence):
    def __init__(self, generation: RequestState, prompt: Prompt, index: int) -> None:
        processed, request = generation.processed, generation.processed.request
        first_scored = request.score_from if request.echo and request.top_logprobs is not None else None
        super().__init__(
            list(prompt.tokens),
            score_from=first_scored,
            bulk=request.bulk,
            adapter=processed.adapter,
            salt=repr((request.cache_owner, request.cache_salt)),
            turn_ends=processed.turn_ends,
            owner=generation.owner,
            request=generation,
            tiles=prompt.tiles,
        )
        self.generation, self.finished = generation, False
        self._prompt, self._top = prompt, request.top_logprobs
        given = processed.sampling, prompt.tokens if processed.continues else (), index % request.n
        self._sampler = RunnerSampler(*given, processed.runner_marks) if processed.runner_marks else Sampler(*given)
        self._grammar = processed.form.grammar and processed.form.grammar.copy()
        self._forced: list[int] = []  # what is left of the tokens that end its reasoning
        self._was_forced = False
        self.output = OutputProcessor(processed, generation.tokenizer, index, generation.emit)
        self.drafted = self.accepted = 0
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

    def sampling_row(self, position: int) -> SamplingRow | None:
        """How to pick the token after `position`, if that is all that this choice wants of its logits."""
        return (
            None
            if self._grammar or self._top is not None
            else self._sampler.sampling_row(position + 1 - len(self.tokens))
        )

    def consume(self, logits: Logits | int, position: int) -> None:
        """Take the logits that follow the token at `position`, or the token that was sampled from them."""
        if position + 1 < len(self.tokens):
            self._prompt_logprobs.append(self._logprob(logits, self.tokens[position + 1]))
            return
        self.generation.answer()
        self._echo()
        if self._prompt.max_tokens == 0:
            self.finish("length")
            return
        processed = self.generation.processed
        token = self._next_token(logits)
        self.tokens.append(token)
        if token in processed.end_tokens:
            self.finish("end")
            return
        if stop := self.output.push(token, None if self._top is None else self._logprob(logits, token)):
            self.finish("stop", stop)
        elif self._grammar and self._grammar.take(token):
            self.finish("end")
        elif self.generated == self._prompt.max_tokens:
            self.finish("length")
        else:
            self.output.flush()
            if self.output.has_its_only_call:
                self.finish("end")

    def finish(self, reason: FinishReason, pattern: Pattern | None = None) -> None:
        self._echo()
        self.generation.ending(self)
        processed = self.generation.processed
        tokens = () if processed.request.earlier_tokens is None else self.tokens
        ended = bool(tokens and self.generated and tokens[-1] in processed.end_tokens)
        self.output.finish(reason, pattern, tokens[: len(tokens) - ended])
        self.finished = True
        self.generation.unfinished -= 1

    def _next_token(self, logits: Logits | int) -> int:
        """Reasoning is ended for the model when its budget is spent, or when it would stop with no answer."""
        processed = self.generation.processed
        if self._forced:
            return self._sampler.take(self._forced.pop(0))
        if not self.output.is_over_budget:
            token = self._sampler.pick(logits, self._grammar.allowed() if self._grammar else None)
            if token not in processed.end_tokens or not self.output.is_reasoning or self._was_forced:
                return token
        else:
            self._sampler.take(processed.form.reasoning_ends[self._was_forced][0])
        token, *self._forced = processed.form.reasoning_ends[self._was_forced]
        self._was_forced = True
        return token

    def _echo(self) -> None:
        if not self._echoed:
            self._echoed = True
            self.output.send(self._prompt.echo, self._prompt_logprobs)

    def _logprob(self, logits: Logits | int, token: int) -> Logprob:
        assert not isinstance(logits, int)
        piece = self.generation.tokenizer.piece
        (_, chosen), *top = score(logits, token, self._top or 0)
        return Logprob(token, piece(token), chosen, [Logprob(each, piece(each), value) for each, value in top])
