"""The answers that a set of examples asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from roundhouse.core.examples import Example, conversation_of, is_learned, tools_of, with_reasoning_apart, written
from roundhouse.core.messages import Message
from roundhouse.core.requests import Generate, Sampling
from roundhouse.core.tools import Tools

_LABELS, _LABEL_CHARACTERS = 100, 60
_OPEN_TOKENS, _SPARE_TOKENS = 512, 40


@dataclass(frozen=True)
class Case:
    row: int  # of its example
    example: Example  # with only the turns before the answer
    turn: dict[str, Any] | None  # that is expected
    also: Sequence[str] = ()  # other texts that are right

    @property
    def expected(self) -> Message | None:
        return with_reasoning_apart(conversation_of([self.turn])[0]) if self.turn else None

    @property
    def prompt(self) -> str:
        return written(self.example["messages"][-1])

    def request(self, max_tokens: int | None = None) -> Generate:
        """Greedy, with room for about twice the expected answer."""
        room = _SPARE_TOKENS + len(written(self.turn).encode()) // 2 if self.turn else _OPEN_TOKENS
        return Generate(
            conversation_of(self.example["messages"]),
            template_options=self.example.get("template_options", {}),
            max_tokens=max_tokens or room,
            sampling=Sampling(temperature=0),
            tools=Tools(tools_of(self.example)),
            bulk=True,
        )


def cases_of(examples: Sequence[Example]) -> list[Case]:
    """One for each turn that would be learned, after the example's earlier turns; or for a prompt with no answer."""
    cases = []
    for row, example in enumerate(examples):
        turns = example.get("messages", [])
        places = [index for index, turn in enumerate(turns) if is_learned(turn)]
        for index in places + [len(turns)] * bool(turns and turns[-1]["role"] != "assistant"):
            cases.append(Case(row, example | {"messages": turns[:index]}, next(iter(turns[index:]), None)))
    return cases


def labels_of(cases: Sequence[Case]) -> list[str]:
    """If the expected answers are a few short texts that repeat."""
    texts = [each.expected.text.strip() for each in cases if each.expected and not each.expected.tool_calls]
    labels = sorted(set(texts))
    are_few = 2 <= len(labels) <= min(_LABELS, 0.7 * len(texts)) and len(texts) == len(cases)
    return labels if are_few and all(len(each) <= _LABEL_CHARACTERS and each[:1] != "{" for each in labels) else []
