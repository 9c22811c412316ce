"""The Triton kernels. A matrix comes with the stride of its rows, and sums are kept in float32.

All that changes from step to step is read from memory, never passed as a number, so that a CUDA graph can replay them.
"""

import triton
import triton.language as tl

from roundhouse.runtime import cache as kv_cache

BLOCK_SIZE = tl.constexpr(kv_cache.BLOCK_SIZE)
INT8_GROUP = tl.constexpr(64)  # inputs that share an int8 scale
RUN = tl.constexpr(16)  # rows of one adapter that go together, and ranks at a time
SLICES = tl.constexpr(8)  # into which the inputs of an adapter's first matrix are cut


@triton.jit
def norm(
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    width: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    """A program for each row and head."""
    row, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, padded)
    values = tl.load(x + row * stride + head * width + at, at < width, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 0) / width + epsilon) * tl.load(weight + at, at < width, 0.0)
    tl.store(out + (row * tl.num_programs(1) + head) * width + at, values, at < width)


@triton.jit
def glu(
    gate: tl.tensor,
    up: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    gelu: tl.constexpr,
    span: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.program_id(1) * span + tl.arange(0, span)
    x = tl.load(gate + row * stride + at, at < width, 0.0).to(tl.float32)
    opening = x * (1.5957691216057 + 0.0713548162726 * x * x) if gelu else x
    y = tl.load(up + row * stride + at, at < width, 0.0).to(tl.float32)
    tl.store(out + row * width + at, x * tl.sigmoid(opening) * y, at < width)


@triton.jit
def rope(
    x: tl.tensor,
    stride: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    half: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    """A program for each row and head, of whose values the first two `half`s turn."""
    row, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, padded)
    start, turns = x + row * stride + head * width, at < 2 * half
    own = tl.load(start + at, at < width, 0.0).to(tl.float32)
    other = tl.load(start + (at + half) % (2 * half), turns, 0.0).to(tl.float32)
    cos = tl.load(angles + row * 2 * half + at % half, turns, 1.0)
    sin = tl.load(angles + row * 2 * half + half + at % half, turns, 0.0)
    turned = own * cos + tl.where(at < half, -other, other) * sin
    tl.store(out + (row * tl.num_programs(1) + head) * width + at, turned, at < width)


@triton.jit
def store(
    key: tl.tensor,
    key_stride: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    width: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    """The cache is [slot][key or value][kv head][dimension]. A row that only pads the step has the slot -1."""
    row, at = tl.program_id(0), tl.arange(0, padded)
    slot = tl.load(slots + row)
    if slot >= 0:
        real = at < width
        tl.store(cache + 2 * slot * width + at, tl.load(key + row * key_stride + at, real), real)
        tl.store(cache + (2 * slot + 1) * width + at, tl.load(value + row * value_stride + at, real), real)


@triton.jit
def attend(
    query: tl.tensor,
    stride: tl.tensor,
    cache: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    group: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    height: tl.constexpr,
    span: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """A program for each tile, kv head, and one of `splits` stretches of the tokens. A tile is a few rows of one
    sequence, given as the first, how many, and where its blocks begin; their queries for this head share each key.

    With several splits, `out` gets each one's own result, and `totals` the logarithm of its weight.
    """
    tile, kv_head, split, num_kv_heads = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    first, count, own_blocks = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
    index, at = tl.arange(0, height), tl.arange(0, padded)
    row, head, real = first + index // group, kv_head * group + index % group, index < count * group
    cells = real[:, None] & (at < width)[None, :]
    queries = tl.load(query + (row * stride + head * width)[:, None] + at[None, :], cells, 0.0)
    position, last = tl.load(positions + row, real, -1).to(tl.int32), tl.load(last_visible + row, real, -1).to(tl.int32)
    high, low = tl.max(last, 0) + 1, tl.maximum(tl.load(positions + first).to(tl.int32) + 1 - window, 0)
    stretch = tl.cdiv(tl.maximum(high - low, 0), splits * span) * span
    stop = tl.minimum(high, low + (split + 1) * stretch)

    peak, total = tl.full([height], -1e30, tl.float32), tl.zeros([height], tl.float32)
    result = tl.zeros([height, padded], tl.float32)
    for start in range(low + split * stretch, stop, span):
        token = start + tl.arange(0, span)
        slot = tl.load(blocks + own_blocks + token // BLOCK_SIZE, token < stop, 0) * BLOCK_SIZE + token % BLOCK_SIZE
        keys = cache + ((2 * slot * num_kv_heads + kv_head) * width)[:, None] + at[None, :]
        stored = (token < stop)[:, None] & (at < width)[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(keys, stored, 0.0)), input_precision="ieee") * scale
        visible = (token[None, :] <= last[:, None]) & (position[:, None] - token[None, :] < window)
        scores = tl.where(visible & (token < stop)[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(keys + num_kv_heads * width, stored, 0.0)
        result = result * fading[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        peak, total = higher, total * fading + tl.sum(weights, 1)

    place, total = (row * num_kv_heads * group + head) * splits + split, tl.maximum(total, 1e-30)
    tl.store(out + (place * width)[:, None] + at[None, :], result / total[:, None], cells)
    if splits > 1:
        tl.store(totals + place, peak + tl.log(total), real)


@triton.jit
def join(
    parts: tl.tensor, totals: tl.tensor, out: tl.tensor, width: tl.constexpr, padded: tl.constexpr, splits: tl.constexpr
) -> None:
    """A program for each head of each row."""
    place, at = tl.program_id(0) * splits + tl.arange(0, splits), tl.arange(0, padded)
    logarithms = tl.load(totals + place)
    weights = tl.exp(logarithms - tl.max(logarithms, 0))
    results = tl.load(parts + (place * width)[:, None] + at[None, :], (at < width)[None, :], 0.0)
    tl.store(
        out + tl.program_id(0) * width + at, tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0), at < width
    )


@triton.jit(do_not_specialize=["rows"])
def int8_product(
    x: tl.tensor,
    stride: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    height: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """The weights, [output][group][input], are widened in registers, so a step reads half the bytes."""
    row, at, groups = (
        tl.program_id(0) * height + tl.arange(0, height),
        tl.arange(0, INT8_GROUP),
        tl.cdiv(inputs, INT8_GROUP),
    )
    column = tl.program_id(1).to(tl.int64) * span + tl.arange(0, span)
    result = tl.zeros([height, span], tl.float32)
    for group in range(groups):
        inner = group * INT8_GROUP + at
        given = tl.load(
            x + row[:, None] * stride + inner[None, :], (row < rows)[:, None] & (inner < inputs)[None, :], 0.0
        )
        steps = tl.load(
            weights + column[None, :] * groups * INT8_GROUP + inner[:, None], (column < outputs)[None, :], 0
        )
        scale = tl.load(scales + column * groups + group, column < outputs, 0.0)
        result += tl.dot(given, steps.to(given.dtype), input_precision="ieee") * scale[None, :]
    tl.store(
        out + row[:, None] * outputs + column[None, :], result, (row < rows)[:, None] & (column < outputs)[None, :]
    )


@triton.jit
def _run_of(runs: tl.tensor, part: tl.tensor) -> tl.tuple:
    """A run is its first row, how many, and the address of its adapter's table. That has a rank, and the addresses of
    two matrices, for each projection."""
    run = runs + 3 * tl.program_id(0)
    count = tl.load(run + 1)
    entry = tl.load(run + 2).to(tl.pointer_type(tl.int64)) + 3 * part
    rank, down, up = tl.load(entry, count > 0, 0), tl.load(entry + 1, count > 0, 0), tl.load(entry + 2, count > 0, 0)
    return tl.load(run) + tl.arange(0, RUN), tl.arange(0, RUN) < count, rank.to(tl.int32), down, up


@triton.jit(do_not_specialize=["part"])
def lora_down(
    x: tl.tensor,
    stride: tl.tensor,
    runs: tl.tensor,
    part: tl.tensor,
    narrow: tl.tensor,
    inputs: tl.tensor,
    ranks: tl.tensor,
    span: tl.constexpr,
) -> None:
    """A program for each run, slice and span of ranks. `narrow` is [row][slice][rank]."""
    row, real, rank, down, _ = _run_of(runs, part)
    if tl.program_id(2) * RUN < rank:
        r, matrix = tl.program_id(2) * RUN + tl.arange(0, RUN), down.to(tl.pointer_type(x.dtype.element_ty))
        result = tl.zeros([RUN, RUN], tl.float32)
        for start in range(tl.program_id(1) * span, inputs, SLICES * span):
            at = start + tl.arange(0, span)
            given = tl.load(x + row[:, None] * stride + at[None, :], real[:, None] & (at < inputs)[None, :], 0.0)
            factors = tl.load(
                matrix + r[None, :] * inputs + at[:, None], (r < rank)[None, :] & (at < inputs)[:, None], 0.0
            )
            result += tl.dot(given, factors, input_precision="ieee")
        tl.store(narrow + ((row * SLICES + tl.program_id(1)) * ranks)[:, None] + r[None, :], result, real[:, None])


@triton.jit(do_not_specialize=["part"])
def lora_up(
    narrow: tl.tensor,
    runs: tl.tensor,
    part: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    outputs: tl.tensor,
    ranks: tl.tensor,
    span: tl.constexpr,
) -> None:
    """A program for each run and span of columns, to which it adds."""
    row, real, rank, _, up = _run_of(runs, part)
    if rank > 0:
        column, matrix = tl.program_id(1) * span + tl.arange(0, span), up.to(tl.pointer_type(out.dtype.element_ty))
        cells, wanted = out + row[:, None] * stride + column[None, :], real[:, None] & (column < outputs)[None, :]
        result = tl.load(cells, wanted, 0.0).to(tl.float32)
        for start in range(0, rank, RUN):
            r, given = start + tl.arange(0, RUN), tl.zeros([RUN, RUN], tl.float32)
            for each in tl.static_range(SLICES):
                given += tl.load(narrow + ((row * SLICES + each) * ranks)[:, None] + r[None, :], real[:, None], 0.0)
            factors = tl.load(
                matrix + column[None, :] * rank + r[:, None], (r < rank)[:, None] & (column < outputs)[None, :], 0.0
            )
            result += tl.dot(given.to(factors.dtype), factors, input_precision="ieee")
        tl.store(cells, result, wanted)
