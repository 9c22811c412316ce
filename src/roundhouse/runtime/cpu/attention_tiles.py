"""Cuts a step's attention into tasks."""

from roundhouse.runtime.batch import Batch
from roundhouse.runtime.cache import blocks_for
from roundhouse.runtime.cpu.structs import QUERIES, SEGMENT

_ALL_SEGMENTS = (0, 2**30, 0)


def cut_attention(
    batch: Batch, group: int, window: int | None, threads: int, height: int, most_partials: int
) -> tuple[list[int], list[int]]:
    """The lists `tile` and `partials` of `structs.STEP`. A row has a `group` of queries for each kv head.

    A prompt has queries enough for all threads. A chunk with few is cut by segment, so that a long sequence that
    decodes alone also uses every core.
    """
    queries = min(QUERIES, height * max(1, len(batch.tokens) * group // (2 * threads * height)))
    tiles, partials, table, spare = list[int](), [0], 0, most_partials - len(batch.tokens)
    for chunk, rows in batch.rows():
        first, count, length = rows.start * group, len(chunk.tokens) * group, len(chunk.tokens)
        segments = range(max(0, chunk.start + 1 - (window or chunk.end)) // SEGMENT, (chunk.end - 1) // SEGMENT + 1)
        if count <= QUERIES and (more := length * (len(segments) - 1)) <= spare:
            spare, parts = spare - more, len(segments)
            for index, segment in enumerate(segments):
                tiles += (first, count, table, segment, segment + 1, index)
        else:
            parts = 1
            for start in range(0, count, queries):
                tiles += (first + start, min(queries, count - start), table, *_ALL_SEGMENTS)
        partials += range(partials[-1] + parts, partials[-1] + parts * length + 1, parts)
        table += blocks_for(chunk.end)
    return tiles, partials
