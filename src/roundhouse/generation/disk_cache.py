"""The prefix cache on disk. Steps write through to it, and a prompt's start is read back as it is admitted.

Entries have the hashes that they have in memory, so callers' keys and adapters are kept apart in the same way.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from roundhouse.core.engine import Host
from roundhouse.generation.model_runner import ModelRunner
from roundhouse.generation.prefix_files import Parts, PrefixFiles
from roundhouse.generation.scheduling.block_tables import DROPPED
from roundhouse.generation.scheduling.cache_manager import CacheManager
from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.runtime.batch import Chunk
from roundhouse.runtime.cache import BLOCK_SIZE, STATES

_EARLIER = 1000  # nanoseconds by which each block counts as older than the last, so that a prefix goes from its end


@dataclass
class _Progress:
    began: int = field(default_factory=time.time_ns)
    saved: int = 0  # blocks


class DiskCache:
    def __init__(self, files: PrefixFiles, memory: Callable[[int, int], Parts]) -> None:
        """`memory` gives where a block or a state lies, from its kind of cache and its number."""
        self._files, self._memory = files, memory
        self._seen: WeakKeyDictionary[Sequence, _Progress] = WeakKeyDictionary()

    def restore(self, caches: CacheManager, sequence: Sequence) -> None:
        """Bring what the disk has of its start into the prefix cache, as far as there is room."""
        if not sequence.bulk and (length := self._longest(caches, sequence)):
            for kind, tables in caches.kv.items():
                tables.pool.restore(list(map(sequence.hash, tables.visible(length))), partial(self._read, kind))
            if caches.states:
                caches.states.restore(sequence, length, partial(self._read, STATES))

    def save_states(self, work: Iterable[tuple[Sequence, Chunk]]) -> None:
        """Before the step: the snapshots that its chunks go on from."""
        for sequence, chunk in work:
            if not sequence.bulk and (entry := chunk.copied_state) is not None:
                used = self._seen.setdefault(sequence, _Progress()).began - _EARLIER * (chunk.start // BLOCK_SIZE)
                self._save(STATES, sequence, chunk.start, entry, used)

    def save_blocks(self, caches: CacheManager, sequences: Iterable[Sequence]) -> None:
        """After their step."""
        for sequence in sequences:
            if not sequence.bulk:
                progress = self._seen.setdefault(sequence, _Progress())
                for index in range(progress.saved, sequence.computed // BLOCK_SIZE):
                    for kind, tables in caches.kv.items():
                        if (block := tables.tables[sequence][index]) != DROPPED:
                            self._save(
                                kind, sequence, BLOCK_SIZE * (index + 1), block, progress.began - _EARLIER * index
                            )
                    progress.saved = index + 1

    def _longest(self, caches: CacheManager, sequence: Sequence) -> int:
        """The longest start that memory and disk have together, if that is more than memory has alone."""

        def has(kind: int, index: int) -> bool:
            return sequence.hash(index) in caches.kv[kind].pool or self._files.has(_key(kind, sequence.hash(index)))

        most, step = sequence.unscored, BLOCK_SIZE if caches.kv else 1
        for kind in (kind for kind, tables in caches.kv.items() if not tables.window):
            most = next((BLOCK_SIZE * index for index in range(most // BLOCK_SIZE) if not has(kind, index)), most)
        windowed = [(kind, tables) for kind, tables in caches.kv.items() if tables.window]
        for length in range(most - most % step, caches.longest_hit(sequence), -step):
            has_state = not caches.states or self._files.has(_key(STATES, sequence.hash_of_first(length)))
            if has_state and all(has(kind, at) for kind, each in windowed for at in reversed(each.visible(length))):
                return length
        return 0

    def _read(self, kind: int, digest: bytes, number: int) -> bool:
        return self._files.read(_key(kind, digest), self._memory(kind, number))

    def _save(self, kind: int, sequence: Sequence, length: int, number: int, used: int) -> None:
        """What had to be computed is written in any case, since a file that it has may be damaged."""
        key = _key(kind, sequence.hash_of_first(length))
        if length > (sequence.cached or 0) or not self._files.touch(key, used):
            self._files.write(key, self._memory(kind, number), used)


def open_disk_cache(runner: ModelRunner, files: Mapping[str, str], host: Host) -> DiskCache:
    """Its folder is removed with the model's weights."""
    plan = runner.plan
    fingerprint = hashlib.sha256(repr((sorted(files.items()), plan.strategy)).encode() + runner.fingerprint()).digest()
    folder = host.cache / "derived" / plan.stages[0].checkpoint.anchor / "prefixes"
    return DiskCache(PrefixFiles(folder, plan.disk_cache, fingerprint), runner.cached)


def _key(kind: int, digest: bytes) -> bytes:
    return bytes([kind]) + digest
