"""Which replica has probably seen the start of a prompt. The server has no tokenizer, so it goes by the text."""

from collections.abc import Sequence

from roundhouse.core.requests import Generate, Request

_BLOCK = 256  # characters, or tokens of a prompt that is given as such
_BLOCKS = 256  # of a prompt that are looked at
_KEPT = 8192  # for each replica


def blocks_of(request: Request, version: str) -> list[int]:
    """A hash for each whole block, which also covers all before it."""
    if not isinstance(request, Generate):
        return []
    text: Sequence[object] = request.prompts[0] if request.messages is None else ""
    for message in request.messages or ():
        if len(text) >= _BLOCK * _BLOCKS:
            break
        text = f"{text}{message.role}{message.text[: _BLOCK * _BLOCKS]}"
    chain, blocks = hash((version, request.cache_owner, request.cache_salt)), []
    for end in range(_BLOCK, min(len(text), _BLOCK * _BLOCKS) + 1, _BLOCK):
        block = text[end - _BLOCK : end]
        blocks.append(chain := hash((chain, block if isinstance(block, str) else tuple(block))))
    return blocks


class Seen:
    def __init__(self) -> None:
        self._blocks: dict[int, None] = {}  # least recently used first

    def depth(self, blocks: Sequence[int]) -> int:
        return next((index for index, block in enumerate(blocks) if block not in self._blocks), len(blocks))

    def add(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prompt's end is forgotten before its start
            self._blocks.pop(block, None)
            self._blocks[block] = None
        if len(self._blocks) > _KEPT:
            self._blocks = dict.fromkeys(list(self._blocks)[-_KEPT * 3 // 4 :])
