"""Splits a chat's answer, as it comes, into reasoning, text and tool calls. No split into tokens changes the result."""

import json
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from roundhouse.chat.formats import CallFormat, ReasoningFormat
from roundhouse.chat.parsing.arguments import as_json, pass_comma, read_key, read_object, read_tags, read_value
from roundhouse.chat.parsing.reader import Malformed, Reader, Reading, words_of
from roundhouse.core.formats.json_schema import Schema

Kind = Literal["reasoning", "text", "call", "arguments"]
Start = Literal["open", "reasoning", "reasoned", "answer"]
"""Where the prompt leaves the answer: at its very start, inside its reasoning, just after that, or inside its text."""

_NAME = re.compile(r"[\w.:-]*", re.ASCII)
_ARGUMENTS, _OTHER_KEYS = ("arguments", "parameters", "args"), ("type", "id")
_BODY, _MESSAGE_ENDS = "<|message|>", ("<|end|>", "<|call|>")  # Harmony's
_HEADER_STARTS = ("<|channel|>", "<|start|>", "to=")


class Parsed(NamedTuple):
    kind: Kind
    text: str  # of a call, its name. Its `arguments` follow, as pieces of JSON


class OutputParser:
    """Markup that turns out to be no call is given as text.

    If it `streams` calls, that holds only up to a call's name: from then on, what is malformed is given as arguments.
    """

    def __init__(
        self,
        calls: CallFormat,
        reasoning: ReasoningFormat,
        tools: Mapping[str, Schema],
        start: Start = "open",
        *,
        streams: bool = False,
        parallel: bool = True,
    ) -> None:
        self._form, self._reasoning, self._tools = calls, reasoning, tools
        self._streams, self._parallel = streams, parallel
        self._openings = tuple(filter(None, (calls.opening, *calls.other_openings))) if tools else ()
        self._reader, self._out = Reader(), list[Parsed]()
        self._call: list[Parsed] = []  # what there is of the one that is being read, if it is held back
        self._calling = False  # whether one is being read
        self._space = ""  # that has been taken, and is text unless markup follows
        self.is_reasoning, self.is_done = start == "reasoning", False
        self._steps = self._channels(start) if reasoning.answer else self._turn(start)

    def feed(self, text: str) -> list[Parsed]:
        self._reader.add(text)
        next(self._steps, None)
        out, self._out = self._out, []
        return out

    def end(self, text: str, *, cut: bool) -> list[Parsed]:
        """What had begun as markup when the answer was `cut` short is left out, and no call is completed."""
        self._reader.ended = not cut
        out, held = self.feed(text), self._space + self._reader.rest
        is_text = held.isspace() and not (self.is_reasoning or self._calling)
        return [*out, Parsed("text", held)] if cut and is_text else out

    def _turn(self, start: Start) -> Reading[None]:
        reader, form = self._reader, self._reasoning
        if start == "open":
            reader.taken.clear()
            yield from self._hold_space()
            self.is_reasoning = bool((yield from reader.skip(form.opening)))
            reader.put_back("" if self.is_reasoning else self._space)
            self._space = ""
        if self.is_reasoning:
            yield from reader.space()
            yield from reader.until((form.closing,), self._think, trim=True)
            yield from reader.skip(form.closing)
            self.is_reasoning = False
            yield from reader.space()
        if self._form.bare and self._tools and start != "answer":
            reader.taken.clear()
            yield from self._hold_space()
            if (yield from reader.peek(self._form.start or "{")):
                yield from self._calls()
            reader.put_back(self._space)
            self._space = ""
        while not self.is_done:
            opening = yield from reader.until(self._openings, self._say, trim=bool(self._openings))
            if not opening:
                self._say(reader.take(len(reader.rest)))
                return
            reader.taken.clear()
            yield from reader.space()
            reader.take(0 if opening in self._form.before_name else len(opening))
            yield from self._calls()
        yield from reader.until((), lambda _: None)

    def _hold_space(self) -> Reading[None]:
        while (yield from self._reader.next()).isspace():
            self._space += self._reader.take(1)

    def _calls(self) -> Reading[None]:
        """From just after their opening."""
        reader, form, self._space = self._reader, self._form, ""
        try:
            yield from reader.skip("[")
            while True:
                yield from self._object() if form.in_object else self._named()
                if self.is_done or not (yield from reader.skip(",", ";")):
                    break
        except Malformed:
            yield from self._give_up((*words_of(form.closing)[-1:], *self._openings))
            return
        for word in ("]", *words_of(form.closing)):
            yield from reader.skip(word)
        yield from reader.space()

    def _object(self) -> Reading[None]:
        reader, name, held, streamed = self._reader, None, list[str](), False
        stray = False  # a key that may have been meant as an argument
        yield from reader.expect("{")
        while not (yield from reader.skip("}")):
            stray |= (key := (yield from read_key(reader))) not in ("name", *_ARGUMENTS, *_OTHER_KEYS)
            if stray and not name:
                raise Malformed
            yield from reader.space()
            if key in _ARGUMENTS and name and not streamed and (yield from reader.peek("{")):
                self._begin(name)
                yield from read_object(reader, self._argue)
                streamed = True
                if not (yield from reader.skip(",")):
                    yield from reader.skip("}")  # which small models forget
                    break
                continue
            parts: list[str] = []
            yield from read_value(reader, parts.append)
            held = parts if key in _ARGUMENTS else held
            if key == "name" and not name:
                name = self._known(json.loads("".join(parts)))
            yield from pass_comma(reader, "}")
        if not streamed:
            arguments = "{}" if held in ([], ["null"]) else "".join(held)
            arguments = as_json(json.loads(arguments)) if arguments.startswith('"') else arguments
            if not arguments.startswith("{") or (stray and not held):
                raise Malformed
            self._begin(self._known(name))
            self._argue(arguments)
        self._end_call()

    def _named(self) -> Reading[None]:
        reader, form = self._reader, self._form
        yield from reader.expect(form.before_name)
        yield from reader.space()
        name = self._known((yield from reader.run(_NAME)))
        if form.before_id and (yield from reader.skip(form.before_id)):
            yield from reader.run(_NAME)
        yield from reader.expect(form.after_name)
        self._begin(name)
        if form.pairs and form.pairs.quote == "":
            yield from read_tags(reader, form.pairs, self._tools[name], self._argue)
            ends = words_of(form.after_arguments + form.closing)
            if not (yield from reader.peek(*ends)) and (yield from reader.next()):
                raise Malformed
            self._argue("}")
            self._end_call()
            yield from reader.skip(*words_of(form.after_arguments))
        else:
            yield from read_object(reader, self._argue)
            self._end_call()

    def _channels(self, start: Start) -> Reading[None]:
        """Harmony: a turn is several messages, and the header of each says what it is."""
        reader = self._reader
        header: str | None = {"reasoning": self._reasoning.opening, "answer": self._reasoning.answer}.get(start)
        while not self.is_done:
            try:
                if header is None:
                    yield from reader.space()
                    header = (yield from reader.through(_BODY)) if (yield from reader.peek(*_HEADER_STARTS)) else ""
            except Malformed:
                return
            reader.taken.clear()
            recipient = re.search(r"to=(?:functions\.)?([\w.:-]+)", header)
            if recipient and recipient[1] in self._tools:
                try:
                    self._begin(recipient[1])
                    yield from read_object(reader, self._argue)
                    self._end_call()
                except Malformed:
                    yield from self._give_up(_MESSAGE_ENDS)
            elif recipient:
                self._say(f"{recipient[0]} ")
            self.is_reasoning = "<|channel|>analysis" in header and not recipient
            end = yield from reader.until(_MESSAGE_ENDS, self._think if self.is_reasoning else self._say)
            if not end:
                return
            reader.take(len(end))
            self.is_reasoning, header = False, None
        yield from reader.until((), lambda _: None)

    def _known(self, name: object) -> str:
        if not isinstance(name, str) or name not in self._tools:
            raise Malformed
        return name

    def _begin(self, name: str) -> None:
        self._calling = True
        (self._out if self._streams else self._call).append(Parsed("call", name))

    def _argue(self, text: str) -> None:
        if self._streams:
            self._reader.taken.clear()
        (self._out if self._streams else self._call).append(Parsed("arguments", text))

    def _end_call(self) -> None:
        self._out += self._call
        self._call, self._calling, self.is_done = [], False, not self._parallel
        self._reader.taken.clear()

    def _give_up(self, ends: tuple[str, ...]) -> Reading[None]:
        """On a malformed call."""
        reader, self._call = self._reader, []
        if self._calling and self._streams:
            self._argue("".join(reader.taken).lstrip())
            yield from reader.until(ends, self._argue, trim=True)
            self._end_call()
            yield from reader.skip(*words_of(self._form.closing)[-1:])
            yield from reader.space()
        else:
            self._say("".join(reader.taken))
            self._calling = False

    def _say(self, text: str) -> None:
        if text:
            self._out.append(Parsed("text", text))

    def _think(self, text: str) -> None:
        self._out.append(Parsed("reasoning", text))
