"""The structures and layouts that Python and the kernels share. Pointers are stored as integers."""

import numpy as np

NORM, ADD, SWIGLU, ROPE, PICK, QUANTIZE, STORE, LINEAR, ATTEND, LORA, LAYER_NORM, GELU = range(12)
APPLY, BLEND, SHIFT, RECUR, GEGLU = range(12, 17)
ROW_BY_ROW = (NORM, ADD, SWIGLU, GEGLU, ROPE, QUANTIZE, STORE, LAYER_NORM, GELU, APPLY, BLEND)
SIGMOID, TANH, SQUARED_RELU, DECAY_6, DECAY_7 = range(5)  # in the order of `ops.Function`

_OPERANDS = [f"{name}{end}" for name in (*"xyzwa", "out") for end in ("", "_stride")]  # strides are in 4-byte units

OP = np.dtype(
    [(name, np.int64) for name in ("kind", "picked", "chain", *_OPERANDS, "width", "span", "storage", "weight", "bias")]
    + [(name, np.int64) for name in ("keys", "values", "head_stride", "num_kv_heads", "window", "part", "parts")]
    + [("scalar", np.float64)]
)
"""One entry of the graph.

`picked` says that it runs on the picked rows alone. `chain` counts the ops from this one on that a thread takes each
row through in one go. `width` is the length of an input row. `span` is a head's width, or a matrix's padded outputs.
`scalar` is a norm's epsilon or attention's scale. A LoRA op covers `parts` entries of each adapter's table, from `part`
on. For APPLY, `part` is the function, for RECUR the version, and for ROPE how many values of a head turn. A state lies
at `keys` in the first slot, and `head_stride` further in each next one.
"""

STEP = np.dtype(
    [(name, np.int64) for name in ("graph", "ops", "threads", "claimed", "done", "scratch", "scratch_stride")]
    + [(name, np.int64) for name in ("rows", "positions", "slots", "picked_rows", "picked", "blocks", "tiles", "tile")]
    + [(name, np.int64) for name in ("runs", "run")]
)
"""One run of the graph. All of its arrays are int64.

`claimed` counts the tasks taken, by thread and op; `done` counts the tasks finished, by op. `tile` lists `tiles`
triples for attention: the first query (row * group + head in the group), how many, and where in `blocks` their
sequence's blocks begin. `run` lists `runs` triples for adapters: the first row, how many, and the adapter's table.
"""

FACTORS = np.dtype([(name, np.int64) for name in ("rank", "down", "up", "column", "outputs", "storage")])
"""One entry of an adapter's table: its two packed matrices for one projection, or rank 0 for none."""
