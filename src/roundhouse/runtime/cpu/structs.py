"""The structures that Python and the kernels share. Pointers are stored as integers."""

import numpy as np

from roundhouse.weights.quantize import GROUP, LANES, Integers

GROUP_WORDS = GROUP // 4 + 4
"""A group of activations: its int8 values, what each run's sums start from, the same for both, and its scale.

A matrix of them is [group][row], so a tile finds all its rows from one pointer. Weights are stored with 128 added, so
a sum starts from -128 times the activations that go into it. For unsigned weights those three words have sums of the
activations in their place, as int16: of each 16, and then of each run.
"""

SEGMENT = 256  # tokens that attention takes at a time, whose keys and values stay in a core's own cache
QUERIES = 48  # the most in a task of attention
TILE_FIELDS = 6

# For training
TURNED = Integers(8, GROUP).unpacked  # how a transposed product has quantised weights
TURNED_OUTPUTS = 4096  # that it takes at a time
PACK_QUERIES = 24  # in a tile
FACTOR_COLUMNS = 64  # in a task


def attention_scratch(head_dim: int) -> int:
    return 2 * SEGMENT + QUERIES * (SEGMENT + 2 * head_dim + 3 * LANES)


_OPERANDS = [f"{name}{end}" for name in (*"xyzwa", "out") for end in ("", "_stride")]  # strides are in 4-byte units


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


OP = np.dtype(
    _integers("kernel", "split", "repeat", "picked", "top_k", "chain", *_OPERANDS, "width", "span", "weight", "bias")
    + _integers("keys", "values", "head_stride", "num_kv_heads", "window", "windowed", "part", "parts")
    + _integers("experts", "expert_stride")
    + [("scalar", np.float64), ("limit", np.float64)]
)
"""One node of the graph.

`kernel` is its address. It has `repeat` tasks for each unit of its `split`. `picked` says that it runs on
the picked rows alone, and `top_k` that it has so many rows for each token. `chain` counts the ops from this one on that
a thread takes each row through in one go. `width` is the length of an input row. `span` is `head_dim`, or a matrix's
padded outputs. `scalar` is a norm's epsilon or a scale, and `limit` a soft cap or a clamp. `lora` covers `parts`
entries of each adapter's table, from `part` on. For `recur`, `part` is the version, for `rope` how many values of a
head turn, and for attention the words in a block. There, `parts` is how far a row sees ahead, and `expert_stride` the
length of a head's table of distances. A state lies at `keys` in the state cache's first entry, and
`head_stride` further in each next one.
"""

STEP = np.dtype(
    _integers("graph", "ops", "threads", "claimed", "done", "scratch", "scratch_stride")
    + _integers("rows", "positions", "last_visible", "picked_rows", "picked")
    + _integers("slots", "blocks", "partials", "window_slots", "window_blocks", "window_partials")
    + _integers("tiles", "tile", "window_tiles", "window_tile", "chunks", "chunk", "runs", "run")
)
"""One run of the graph. All of its arrays are int64.

`claimed` counts the tasks taken, by thread and op; `done` counts the tasks finished, by op. `partials` has each row's
first partial result of attention, and then their number. A `tile` of attention is the first query (row * group + head
in the group), how many, where in `blocks` their table begins, the first segment, the one past the last, and which of
a row's partial results it writes. A `chunk` is for recurrences: the first row, how many, and the entry in the state
cache. A `run` is for adapters: the first row, how many, and the adapter's table.
"""

FACTORS = np.dtype(_integers("rank", "down", "up", "column", "outputs", "bfloat16"))
"""One entry of an adapter's table: its two packed matrices for one projection, or rank 0 for none."""
