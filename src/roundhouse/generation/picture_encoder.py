"""Encodes the tiles that running sequences are about to need, one at a time, in a thread beside the engine's loop.

A tile that the prefix cache covers is never asked for. The latest are kept, since a prefix ends with a whole block:
another question about a picture may need its last few rows again.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Listed
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

import numpy as np

from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.core.pictures import read_sent_picture
from roundhouse.generation.scheduling.sequence import Sequence, Tile
from roundhouse.models.vision.tiling import Pixels
from roundhouse.models.vision.tower import Places, Tower
from roundhouse.runtime.architecture import Floats
from roundhouse.runtime.batch import Batch, Chunk
from roundhouse.runtime.cache import blocks_for
from roundhouse.runtime.stage import Stage

S = TypeVar("S", bound=Sequence)

_WAIT_SECONDS = 0.01  # after which the loop looks for new requests


def kept_bytes(tower: Tower) -> int:
    return max(2**25, 2 * 4 * tower.tokens * tower.depth * tower.width)


class PictureEncoder:
    def __init__(self, tower: Tower, stages: Listed[Stage], embed: Callable[[Listed[int]], Floats], host: Host) -> None:
        """`embed` gives the language model's rows for tokens."""
        self._tower, self._stages, self._embed, self._working = tower, stages, embed, host.working
        self._rows = OrderedDict[bytes, Floats]()
        self._thread = ThreadPoolExecutor(1, "pictures")
        self._job: tuple[Tile, Future[Floats]] | None = None
        self._cut: tuple[bytes, list[Pixels]] = b"", []  # the last picture's

    def has(self, tile: Tile) -> bool:
        return tile.digest in self._rows

    def advance(self, running: Iterable[S]) -> list[tuple[S, Exception]]:
        """Before each step: take what is done, and begin the next. Returns those whose tile has failed."""
        ahead = ((each, each.tiles_between(each.computed, len(each.tokens))) for each in running if each.tiles)
        wanted = [(each, tiles[0]) for each, tiles in ahead if tiles]
        if self._job and self._job[1].done():
            (done, result), self._job = self._job, None
            if isinstance(error := result.exception(), Exception):
                return [(each, error) for each, tile in wanted if tile.digest == done.digest]
            self._rows[done.digest] = result.result()
        if not self._job and (missing := [(each, tile) for each, tile in wanted if not self.has(tile)]):
            tile = min(missing, key=lambda it: (it[0].bulk, it[0].lacking))[1]
            if self._make_room(tile, {each.digest for _, each in wanted}):
                self._job = tile, self._thread.submit(self._encode, tile)
        return []

    def wait(self) -> None:
        """For a step with nothing else to do."""
        if self._job:
            wait([self._job[1]], _WAIT_SECONDS)

    def _make_room(self, tile: Tile, needed: set[bytes]) -> bool:
        excess = 4 * (tile.stop - tile.start) * self._tower.depth * self._tower.width - kept_bytes(self._tower)
        excess += sum(each.nbytes for each in self._rows.values())
        for digest in [each for each in self._rows if each not in needed]:
            excess -= self._rows.pop(digest).nbytes if excess > 0 else 0
        return excess <= 0

    def fill(self, sequence: Sequence, chunk: Chunk) -> None:
        """Give a chunk what its sequence's pictures call for."""
        chunk.places = partial(_places, sequence.tiles)
        if not (tiles := sequence.tiles_between(chunk.start, chunk.end)):
            return
        rows = np.zeros((len(chunk.tokens), self._tower.depth, self._tower.width), np.float32)
        rows[:, 0], spans = self._embed(chunk.tokens), []
        for tile in tiles:
            first, stop = max(tile.start, chunk.start), min(tile.stop, chunk.end)
            self._rows.move_to_end(tile.digest)
            own = self._rows[tile.digest][first - tile.start : stop - tile.start]
            rows[first - chunk.start : stop - chunk.start] = own.reshape(len(own), *rows.shape[1:])
            spans += [range(first, stop)] * tile.bidirectional
        chunk.embeddings, chunk.given, chunk.bidirectional = rows[:, 0], rows, spans

    def _encode(self, tile: Tile) -> Floats:
        if self._cut[0] != tile.picture:
            self._cut = tile.picture, read_sent_picture(tile.picture, "A picture", self._tower.tiling.cut)
        pixels = self._cut[1][tile.index]
        if tile.index + 1 == len(self._cut[1]):
            self._cut = b"", []
        with self._working():
            return self.encode(pixels)

    def encode(self, pixels: Pixels) -> Floats:
        rows, places = self._tower.inputs(pixels)
        rows = _run(self._stages[1], self._tower.joined(_run(self._stages[0], rows, places)), places)
        if not np.isfinite(rows).all():
            raise ModelError("The vision tower's output is not finite. With a 16-bit strategy, try fp32 or bf16.")
        return rows.copy()


def _run(stage: Stage, rows: Floats, places: Places) -> Floats:
    count = len(rows)
    chunk = Chunk([0] * count, 0, range(blocks_for(count)), 0, bidirectional=[range(count)], places=lambda *_: places)
    return stage.forward(Batch([chunk]), rows)


def _places(tiles: Listed[Tile], start: int, stop: int) -> Places:
    """In time, height and width. A tile's tokens share a time, and the text goes on after its longer side."""
    tokens, skipped = np.arange(start, stop), 0
    places = np.repeat(tokens[:, None], 3, 1)
    for tile in tiles:
        inside, after = (tile.start <= tokens) & (tokens < tile.stop), tokens >= tile.stop
        down, across = np.divmod(tokens[inside] - tile.start, tile.across)
        places[inside] = tile.start - skipped + np.stack([0 * down, down, across], 1)
        count = tile.stop - tile.start
        skipped += count - max(tile.across, count // tile.across)
        places[after] = tokens[after, None] - skipped
    return places
