"""Puts a request's pictures in its prompt: each tile of a picture becomes a run of tokens."""

import hashlib
import threading
from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from roundhouse.chat.template import ChatTemplate
from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.pictures import read_sent_picture
from roundhouse.core.requests import Generate
from roundhouse.generation.scheduling.sequence import Tile
from roundhouse.models.vision.tiling import Size
from roundhouse.models.vision.tower import Tower

_REMEMBERED = 4096  # pictures' sizes, so that a conversation's are not decoded again at each turn


class Pictures:
    def __init__(self, tower: Tower, tokenizer: Tokenizer) -> None:
        self._tower, self.written = tower, tower.framed.format(tower.marker)
        self._tokenizer = tokenizer
        marker, self._before, self._after = (
            tokenizer.encode(text, add_special=False) for text in (tower.marker, *tower.around)
        )
        if max(map(len, (marker, self._before, self._after))) > 1:
            raise ModelError(f"The tokenizer lacks the tokens for pictures, such as {tower.marker}.")
        self._marker, self._filler = marker[0], marker[0] if tower.filler is None else tower.filler
        self._sizes, self._lock = dict[bytes, Size](), threading.Lock()

    def _read(self, request: Generate, data: bytes) -> tuple[bytes, Size]:
        """Its digest is the caller's own, so that no cache tells one what another has sent."""
        digest = hashlib.sha256(repr((request.cache_owner, request.cache_salt)).encode() + data).digest()
        with self._lock:
            size = self._sizes.pop(digest, None)
        size = size or read_sent_picture(data, f"Picture {request.pictures.index(data) + 1}", attrgetter("size"))
        with self._lock:
            self._sizes[digest] = size
            if len(self._sizes) > _REMEMBERED:
                del self._sizes[next(iter(self._sizes))]
        return digest, size

    def count(self, request: Generate, pictures: Sequence[bytes]) -> int:
        """About how many tokens they take."""
        sizes = [self._read(request, data)[1] for data in pictures]
        around = self._tokenizer.encode("".join(map(self._tower.text, sizes)), add_special=False)
        return len(around) + sum(down * across + 1 for size in sizes for down, across in self._tower.grids(size))

    def encode(self, request: Generate, chat: ChatTemplate, rendered: str) -> tuple[list[int], list[Tile]]:
        tower, tokens, tiles = self._tower, list(request.earlier_tokens or ()), list[Tile]()
        first, *rest = rendered.split(tower.marker)
        if len(rest) != len(request.pictures):
            raise InvalidRequest(
                f"The messages have {len(request.pictures)} pictures, but the model's chat template shows "
                f"{len(rest)}. Send them in a user's message.",
                "messages",
            )
        found = list(map(partial(self._read, request), request.pictures))
        text = first + "".join(tower.text(size) + after for (_, size), after in zip(found, rest, strict=True))
        waiting = (
            (data, hashlib.sha256(digest + repr(each).encode()).digest(), *each)
            for data, (digest, size) in zip(request.pictures, found, strict=True)
            for each in enumerate(tower.grids(size))
        )
        for token in chat.encode(text):
            if token != self._marker:
                tokens.append(token)
                continue
            data, digest, index, grid = next(waiting)
            start, count = len(tokens) + len(self._before), grid[0] * grid[1]
            tiles.append(Tile(start, start + count, digest, tower.bidirectional, grid[1], data, index))
            tokens += [*self._before, *[self._filler] * count, *self._after]
        if tiles[-1].stop == len(tokens):
            raise InvalidRequest("The model's chat template ends the prompt with a picture.", "messages")
        return tokens, tiles
