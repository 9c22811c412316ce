"""The layouts in which the kernels read weights."""

LANES = 16  # floats in a vector, whatever the registers hold; also columns in a panel and tokens in a page
GROUP = 64  # inputs that share one int8 scale
GROUP_BYTES = GROUP * LANES + 2 * LANES  # one group of one panel: its weights, then its bfloat16 scales
BLOCK = 32  # inputs that share one int4 scale
BLOCK_BYTES = BLOCK * LANES // 2 + 2 * LANES
BLOCK_WORDS = BLOCK // 4 + 2  # of a row that meets int4 weights: a block's int8 values, their scale and their sum
COLUMNS = 64  # packed matrices are padded to a multiple of the widest tile

# How the elements of a packed matrix or a page are stored.
FLOAT32, FLOAT16, BFLOAT16, INT8, INT4 = range(5)
