"""What a job on the `cpu` trainer takes, worked out before any weights load."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NoReturn

from roundhouse.core.engine import Host
from roundhouse.core.strategy import parse
from roundhouse.generation.inputs.training_labels import Segment
from roundhouse.runtime.architecture import Architecture
from roundhouse.runtime.cpu.training.backprop import HEAD_ROWS, Backprop
from roundhouse.runtime.cpu.training.trained_adapter import TrainedAdapter, trainable
from roundhouse.runtime.stage import StagePlan
from roundhouse.store.files import blobs
from roundhouse.store.home import Home
from roundhouse.training.text.packing import Pack, sampled_packs
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.packed_weights import PackedWeights
from roundhouse.weights.parameters import Linear

_PROCESS_BYTES = 75 * 2**20  # Python, NumPy and LLVM, as measured on Linux
_TOKEN_BYTES = 40  # in Python's lists
_KEPT_BYTES, _BUDGET_SHARE = 2**29, 8  # of activations, past which those of the first layers are recomputed
_TURNING_ROWS = 24  # that take as long as a product's start: reading its weights, and transposing them


def host_in(home: Home, threads: int) -> Host:
    def call(*_: object) -> NoReturn:
        raise NotImplementedError("A trainer asks no other model.")

    locate = partial(blobs.verified, home)
    return Host(
        locate,
        home.cache,
        {},
        lambda _: None,
        lambda: threads,
        call,
        nullcontext,
        cores=threads,
        reread=partial(locate, reread=True),
    )


def plan_of(model: Architecture, checkpoint: Checkpoint, strategy: str, rows: int) -> tuple[StagePlan, PackedWeights]:
    """The weights are laid out as a serving worker's are, so both map one file."""
    plan = StagePlan(model, checkpoint, parse(strategy)[0], range(len(model.layers) + 1), rows)
    return plan, PackedWeights(checkpoint, plan.weights(), plan.segment.quantization)


def work_of(model: Architecture, recomputed: int, some: Sequence[Pack]) -> float:
    """In multiplications, about."""
    linears = (each for layer in model.layers for each in layer.weights() if isinstance(each, Linear))
    body: float = sum(each.inputs * each.outputs * (model.experts[1] if each.experts else 1) for each in linears)
    body, head = (
        body * (2 + recomputed / len(model.layers)),
        2 * model.embedding.num_embeddings * model.embedding.hidden_size,
    )
    return sum(
        body * (len(pack.tokens) + _TURNING_ROWS)
        + head * (len(pack.rows) + _TURNING_ROWS * -(-len(pack.rows) // HEAD_ROWS))
        for pack in some
    )


def size(
    home: Home,
    model: Architecture,
    checkpoint: Checkpoint,
    segments: Sequence[Segment],
    job: Mapping[str, Any],
    budget: int,
) -> dict[str, Any]:
    """The `memory` of its own, the mapped file that it may have `shared`, and how many layers are `recomputed`."""
    largest = sampled_packs(segments, job)
    plan, weights = plan_of(model, checkpoint, job["strategy"], max(len(each.tokens) for each in largest))
    adapter, layers = TrainedAdapter(trainable(model), job["rank"], job["alpha"]), len(model.layers)

    @cache
    def activations(recomputed: int) -> int:
        return Backprop(plan, weights, adapter, max(len(each.rows) for each in largest), recomputed).size()

    allowed = min(_KEPT_BYTES, budget // _BUDGET_SHARE)
    recomputed = layers * bool(job["gradient_checkpointing"])
    if job["gradient_checkpointing"] is None and activations(0) > allowed:
        recomputed = bisect_left(range(layers), True, key=lambda count: activations(count) <= allowed)
    tokens, is_private = (
        sum(len(each.tokens) + len(each.labels) for each in segments),
        weights.is_in_memory(host_in(home, 1)),
    )
    saving = adapter.state[0].nbytes
    own = _PROCESS_BYTES + _TOKEN_BYTES * tokens + adapter.size + saving + activations(recomputed)
    shared = {} if is_private else {weights.key: weights.resident}
    return {"memory": {"ram": own + weights.resident * is_private}, "shared": shared, "recomputed": recomputed}
