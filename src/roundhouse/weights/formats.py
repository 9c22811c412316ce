"""The layouts in which the kernels read weights."""

LANES = 16  # floats in a vector, whatever the registers hold; also columns in a panel and tokens in a block
INT8_GROUP = 64  # inputs that share one int8 scale
INT8_GROUP_BYTES = INT8_GROUP * LANES + 2 * LANES  # one group of one panel: its weights, then its bfloat16 scales
INT4_GROUP = 32  # inputs that share one int4 scale
INT4_GROUP_BYTES = INT4_GROUP * LANES // 2 + 2 * LANES
INT4_GROUP_WORDS = (
    INT4_GROUP // 4 + 2
)  # of a row that meets int4 weights: a group's int8 values, their scale and their sum
COLUMNS = 64  # packed matrices are padded to a multiple of the widest tile

# How the elements of a packed matrix or a block are stored.
FLOAT32, FLOAT16, BFLOAT16, INT8, INT4 = range(5)
