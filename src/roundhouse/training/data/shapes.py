"""One record's cells as an example, whichever trainer they were written for."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from operator import eq
from typing import Any

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.examples import Example, is_learned
from roundhouse.core.requests import check_template_options
from roundhouse.training.data.turns import Keys, Turn, read_calls, read_tools, read_turns
from roundhouse.training.data.values import is_blank, text_of, unpacked, with_numbers

_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")  # in a transcript, as hh-rlhf has them


def example_of(
    record: Mapping[str, Any], columns: Mapping[str, str], keys: Keys, weight: float, *, needs_answer: bool
) -> Example | None:
    """None if all of its answers are marked as not to be learned."""
    if "text" in columns:
        return {"text": text_of(record[columns["text"]], columns["text"])}
    cells = _Cells(record, columns, keys)
    tools = read_tools(cells.get("tools"), keys)
    prompt = cells.prompt()
    is_open = not (prompt and prompt[-1]["role"] == "assistant")
    role = "chosen" if "chosen" in columns else "answer"
    if role in columns and (role == "chosen" or is_open) and (needs_answer or not is_blank(cells.get(role))):
        turns = cells.answered(prompt, role, bool(tools))
    else:
        turns = prompt
        keys.leave({columns[role]: cells.get(role)} if role in columns else {})
    is_alone = role != "chosen" and [turn["role"] for turn in turns] == ["assistant"]
    if needs_answer and is_alone and is_learned(turns[0]):  # ms-swift's text
        return {"text": turns[0]["content"]}
    if not is_blank(thought := cells.get("reasoning")) and turns and turns[-1]["role"] == "assistant":
        turns[-1] = turns[-1] | {"reasoning_content": text_of(thought, columns["reasoning"])}
    example: Example = {"tools": tools} if tools else {}
    if not is_blank(cells.get("rejected")):
        rejected = cells.answered(turns[:-1] if turns is prompt else prompt, "rejected", bool(tools))
        turns, example["rejected"] = _parted(turns, rejected)
    elif "chosen" in columns:
        raise InvalidRequest(f"its {columns['rejected']} is empty")
    if options := unpacked(cells.get("options"), columns.get("options", "")):
        options = (
            {key: each for key, each in options.items() if not is_blank(each)} if type(options) is dict else options
        )
        check_template_options(options := with_numbers(options))
        example["template_options"] = options
    turns = _settled([*cells.system(turns), *turns], tools, weight, needs_answer=needs_answer)
    return {"messages": turns, **example} if turns else None


class _Cells:
    def __init__(self, record: Mapping[str, Any], columns: Mapping[str, str], keys: Keys) -> None:
        self._record, self._columns, self._keys = record, columns, keys

    def get(self, role: str) -> Any:
        return self._record[self._columns[role]] if role in self._columns else None

    def _text(self, role: str) -> str:
        return text_of(self.get(role), self._columns[role])

    def _turns(self, role: str) -> list[Turn]:
        return read_turns(unpacked(self.get(role), f"{self._columns[role]} cell"), self._keys)

    def _has_turns(self, role: str) -> bool:
        first = next(iter(value), None) if isinstance(value := self.get(role), list) else value
        return isinstance(first, dict) and bool({"role", "from"} & first.keys())

    def system(self, turns: list[Turn]) -> list[Turn]:
        given = self.get("system")
        given = given if isinstance(given, dict) else {"content": given}
        found = read_turns([given | {"role": "system"}], self._keys)
        return [] if found == turns[:1] else found

    def prompt(self) -> list[Turn]:
        has_history = unpacked(self.get("history"), "history")
        history = self._turns("history") if has_history else []
        if "messages" in self._columns:
            return history + self._turns("messages")
        if self._has_turns("prompt"):  # as in TRL, only what completes it is learned
            turns = history + self._turns("prompt")
            is_closed = bool(turns) and turns[-1]["role"] == "assistant"
            return turns if is_blank(self.get("answer")) or is_closed else _as_context(turns)
        if "prompt" not in self._columns:
            return history
        text = self._text("prompt") + ("" if is_blank(self.get("context")) else f"\n\n{self._text('context')}")
        return [*history, {"role": "user", "content": text}]

    def answered(self, prompt: list[Turn], role: str, has_tools: bool) -> list[Turn]:
        """The whole conversation, which the cell may hold by itself."""
        if self._has_turns(role):
            turns = read_turns(given if isinstance(given := self.get(role), list) else [given], self._keys)
            return [*prompt, *turns] if not turns or turns[0]["role"] == "assistant" else turns
        if not prompt and _SPEAKER.match(text := self._text(role).lstrip()):
            _, *pieces = _SPEAKER.split(text)
            return read_turns([{who: said} for who, said in zip(pieces[::2], pieces[1::2], strict=True)], self._keys)
        with suppress(InvalidRequest):
            if has_tools and (calls := read_calls(self.get(role), "answer")):
                return [*prompt, {"role": "assistant", "content": "", "tool_calls": calls}]
        return [*prompt, {"role": "assistant", "content": self._text(role)}]


def _parted(chosen: list[Turn], rejected: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """The conversation with the chosen answer, which is all that it teaches; and what is rejected in its place."""
    shared = sum(takewhile(bool, map(eq, chosen, rejected)))
    if [turn["role"] for turn in chosen[shared : shared + 1] + rejected[shared : shared + 1]] != ["assistant"] * 2:
        raise InvalidRequest("its chosen and rejected answers are the same, or do not follow the same prompt")
    return [*_as_context(chosen[:shared]), *chosen[shared:]], rejected[shared:]


def _as_context(turns: list[Turn]) -> list[Turn]:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def _settled(turns: list[Turn], tools: list[Any], weight: float, *, needs_answer: bool) -> list[Turn]:
    """Through the last turn that is learned, each with its whole weight."""
    if not (asked := [index for index, turn in enumerate(turns) if turn["role"] == "user"]):
        raise InvalidRequest("it has no user's turn, so no prompt leads to its answer")
    if turns[-1]["role"] == "user" and needs_answer:
        raise InvalidRequest("it ends on a user turn, so there is no answer to learn")
    offered = {tool["function"]["name"] for tool in tools}
    for index, turn in enumerate(turns):
        if turn["role"] == "assistant" and (whole := turn.get("weight", 1) * weight * (index > asked[0])) != 1:
            turn = turns[index] = turn | {"weight": whole or 0}
        for call in turn.get("tool_calls", ()) if is_learned(turn) else ():
            if (name := call["function"]["name"]) not in offered:
                raise InvalidRequest(f"it calls {name!r:.60}, which is not among its tools")
    if turns[-1]["role"] == "user" or not (
        needs_answer or turns[-1]["role"] == "assistant" or any(map(is_learned, turns))
    ):
        return turns
    return turns[: max((index + 1 for index, turn in enumerate(turns) if is_learned(turn)), default=0)]
