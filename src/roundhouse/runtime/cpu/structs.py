"""The structures that Python and the kernels share. Pointers are stored as integers."""

import numpy as np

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

`kernel` is its place in `KERNELS`. It has `repeat` tasks for each unit of its `split`. `picked` says that it runs on
the picked rows alone, and `top_k` that it has so many rows for each token. `chain` counts the ops from this one on that
a thread takes each row through in one go. `width` is the length of an input row. `span` is `head_dim`, or a matrix's
padded outputs. `scalar` is a norm's epsilon or a scale, and `limit` a soft cap or a clamp. `lora` covers `parts`
entries of each adapter's table, from `part` on. For `recur`, `part` is the version, and for `rope` how many values of a
head turn; other kernels say what theirs is. A state lies at `keys` in the state cache's first entry, and `head_stride`
further in each next one.
"""

STEP = np.dtype(
    _integers("graph", "ops", "threads", "claimed", "done", "scratch", "scratch_stride")
    + _integers("rows", "positions", "last_visible", "picked_rows", "picked")
    + _integers("slots", "blocks", "window_slots", "window_blocks")
    + _integers("tiles", "tile", "window_tiles", "window_tile", "chunks", "chunk", "runs", "run")
)
"""One run of the graph. All of its arrays are int64.

`claimed` counts the tasks taken, by thread and op; `done` counts the tasks finished, by op. The last four arrays hold
triples. `tile` is for attention: the first query (row * group + head in the group), how many, and where in `blocks`
their table begins. `chunk` is for recurrences: the first row, how many, and the entry in the state cache. `run` is for
adapters: the first row, how many, and the adapter's table.
"""

FACTORS = np.dtype(_integers("rank", "down", "up", "column", "outputs", "bfloat16"))
"""One entry of an adapter's table: its two packed matrices for one projection, or rank 0 for none."""
