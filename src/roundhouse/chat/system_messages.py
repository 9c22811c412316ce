"""A conversation's system messages in other places, for templates that would drop or refuse them where they are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Turn = Mapping[str, Any]


def arrangements(turns: Sequence[Turn]) -> Iterator[Sequence[Turn]]:
    """As it is; with one system message, the first; and with none. The others open the user's next turn."""
    yield turns
    leading = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    if leading > 1 or any(turn["role"] == "system" for turn in turns[leading:]):
        yield [*([_joined(turns[:leading], turns[0])] if leading else []), *_as_user(turns[leading:])]
    if leading:
        yield _as_user(turns)


def _as_user(turns: Sequence[Turn]) -> list[Turn]:
    placed, waiting = list[Turn](), list[Turn]()
    for turn in (*turns, None):
        if turn and turn["role"] == "system":
            waiting.append(turn)
            continue
        if waiting and turn and turn["role"] == "user":
            turn = _joined([*waiting, turn], turn)
        elif waiting and placed and placed[-1]["role"] == "user":
            placed[-1] = _joined([placed[-1], *waiting], placed[-1])
        elif waiting:
            placed.append(_joined(waiting, {"role": "user"}))
        placed += [turn] if turn else []
        waiting = []
    return placed


def _joined(turns: Sequence[Turn], like: Turn) -> Turn:
    contents = [turn["content"] for turn in turns]
    if all(isinstance(each, str) for each in contents):
        return {**like, "content": "\n\n".join(contents)}
    parts = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents)
    return {**like, "content": [part for each in parts for part in each]}
