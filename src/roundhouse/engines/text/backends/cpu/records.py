"""The structures and layouts that Python and the kernels share. Pointers are stored as integers."""

import numpy as np

LANES = 16  # floats in a vector, whatever the registers hold; also columns in a panel and tokens in a page
GROUP = 64  # inputs that share one int8 scale
GROUP_BYTES = GROUP * LANES + 2 * LANES  # one group of one panel: its weights, then its bfloat16 scales
BLOCK = 32  # inputs that share one int4 scale
BLOCK_BYTES = BLOCK * LANES // 2 + 2 * LANES
BLOCK_WORDS = BLOCK // 4 + 2  # of a row that meets int4 weights: a block's int8 values, their scale and their sum
COLUMNS = 64  # packed matrices are padded to a multiple of the widest tile

# How the elements of a packed matrix or a page are stored.
FLOAT32, FLOAT16, BFLOAT16, INT8, INT4 = range(5)

NORM, ADD, SWIGLU, ROPE, PICK, QUANTIZE, STORE, LINEAR, ATTEND, LORA, LAYER_NORM, GELU = range(12)
APPLY, BLEND, SHIFT, RECUR, GEGLU = range(12, 17)
ROW_BY_ROW = (NORM, ADD, SWIGLU, GEGLU, ROPE, QUANTIZE, STORE, LAYER_NORM, GELU, APPLY, BLEND)
SIGMOID, TANH, SQUARED_RELU, DECAY_6, DECAY_7 = range(5)  # in the order of `ops.Function`

_OPERANDS = [f"{name}{end}" for name in (*"xyzwa", "out") for end in ("", "_stride")]  # strides are in 4-byte units

OP = np.dtype(
    [(name, np.int64) for name in ("kind", "picked", "chain", *_OPERANDS, "width", "span", "storage", "weight", "bias")]
    + [(name, np.int64) for name in ("keys", "values", "head_stride", "kv_heads", "window", "part", "parts")]
    + [("scalar", np.float64)]
)
"""One entry of the tape.

`picked` says that it runs on the picked rows alone. `chain` counts the ops from this one on that a thread takes each
row through in one go. `width` is the length of an input row. `span` is a head's width, or a matrix's padded outputs.
`scalar` is a norm's epsilon or attention's scale. A LoRA op covers `parts` entries of each adapter's table, from `part`
on. For APPLY, `part` is the function, for RECUR the version, and for ROPE how many values of a head turn. A state lies
at `keys` in the first slot, and `head_stride` further in each next one.
"""

STEP = np.dtype(
    [(name, np.int64) for name in ("tape", "ops", "threads", "claimed", "done", "scratch", "scratch_stride")]
    + [(name, np.int64) for name in ("rows", "positions", "slots", "picked_rows", "picked", "pages", "tiles", "tile")]
    + [(name, np.int64) for name in ("runs", "run")]
)
"""One run of the tape. All of its arrays are int64.

`claimed` counts the tasks taken, by thread and op; `done` counts the tasks finished, by op. `tile` lists `tiles`
triples for attention: the first query (row * group + head in the group), how many, and where in `pages` their
sequence's pages begin. `run` lists `runs` triples for adapters: the first row, how many, and the adapter's table.
"""

FACTORS = np.dtype([(name, np.int64) for name in ("rank", "down", "up", "column", "outputs", "storage")])
"""One entry of an adapter's table: its two packed matrices for one projection, or rank 0 for none."""
