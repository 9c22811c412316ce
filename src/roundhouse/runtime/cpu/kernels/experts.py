"""Sends rows to their experts and back. Between the two, a matrix has a row for each choice, sorted by expert.

    routes  for each token   its experts by rank, their weights, and the rows that they were given
    tokens  for each choice  the token's row
    groups  for each expert  its number, its first row and how many; those that nobody chose come last, with none

A token's results are added in the order of their rank, so its sum does not depend on the other tokens.
"""

import math

from roundhouse.runtime.cpu.kernels.rowwise import integers_of, row_of
from roundhouse.runtime.cpu.kernels.simd import (
    Pointer,
    Record,
    as_integers,
    at,
    exp,
    floats,
    fma,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    splat,
    store,
    within,
)
from roundhouse.runtime.ops import SIGMOID_EPSILON
from roundhouse.weights.quantize import LANES


@kernel
def route(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """`span` is how many are chosen. `part` says that scores are sigmoids, and `parts` that weights are normalised."""
    logits, count, hidden = row_of(op.x, op.x_stride, row), op.width, splat(-math.inf)
    scores, ranked, peaks, totals = scratch, at(scratch, count + -count % LANES), hidden, splat(0.0)
    for i in range(0, count, LANES):
        peaks = larger(within(load(logits, i), 0, count - i, hidden), peaks)
    for i in range(0, count, LANES):
        x = within(load(logits, i), 0, count - i, hidden)
        score = splat(1.0) / (splat(1.0) + exp(splat(0.0) - x)) if op.part else exp(x - splat(lane_max(peaks)))
        store(scores, i, score)
        store(ranked, i, within(score + load(floats(op.bias), i), 0, count - i, hidden) if op.bias else x)
        totals = totals + score
    experts, weights = integers_of(op.out, op.out_stride, row), at(row_of(op.out, op.out_stride, row), op.span)
    total = SIGMOID_EPSILON if op.part else 0.0
    for rank in range(op.span):
        best = 0
        for expert in range(count):
            if ranked[expert] > ranked[best] or not ranked[best] > -math.inf:  # so that NaN also picks some expert
                best = expert
        experts[rank], weights[rank], ranked[best] = best, scores[best], -math.inf
        total += scores[best]
    if not op.parts:
        total = 1.0 if op.part else lane_sum(totals)
    for rank in range(op.span):
        weights[rank] *= (floats(op.weight)[experts[rank]] if op.weight else 1.0) / total


@kernel
def sort_routes(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    """A counting sort, of the routes in `x` into the tokens in `out` and the groups in `y`."""
    places = as_integers(scratch)
    for expert in range(op.experts):
        places[expert] = 0
    for choice in range(step.rows * op.span):
        places[integers_of(op.x, op.x_stride, choice // op.span)[choice % op.span]] += 1
    for index in range(min(step.rows * op.span, op.experts)):
        store(row_of(op.y, op.y_stride, index), 0, splat(0.0))
    groups = first = 0
    for expert in range(op.experts):
        group, count = integers_of(op.y, op.y_stride, groups), places[expert]
        if count:
            group[0], group[1], group[2] = expert, first, count
            places[expert] = first
            groups += 1
            first += count
    for choice in range(step.rows * op.span):
        chosen = at(integers_of(op.x, op.x_stride, choice // op.span), choice % op.span)
        chosen[2 * op.span] = places[chosen[0]]
        integers_of(op.out, op.out_stride, places[chosen[0]])[0] = choice // op.span
        places[chosen[0]] += 1


@kernel
def gather(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    x = row_of(op.x, op.x_stride, integers_of(op.y, op.y_stride, row)[0])
    for i in range(0, op.width, LANES):
        store(row_of(op.out, op.out_stride, row), i, load(x, i))


@kernel
def combine(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """Of the results in `z`, by the routes in `y`."""
    out, weights = row_of(op.out, op.out_stride, row), at(row_of(op.y, op.y_stride, row), op.span)
    for rank in range(op.span):
        result = row_of(op.z, op.z_stride, integers_of(op.y, op.y_stride, row)[2 * op.span + rank])
        for i in range(0, op.width, LANES):
            store(out, i, fma(load(result, i), splat(weights[rank]), load(out, i) if rank else splat(0.0)))
