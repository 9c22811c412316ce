"""What a job on the `torch` trainer takes, worked out before any weights load."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from roundhouse.generation.inputs.training_labels import Segment
from roundhouse.runtime.architecture import Architecture
from roundhouse.runtime.cache import RecurrentState
from roundhouse.runtime.cpu import isa
from roundhouse.runtime.devices import CUDA_CONTEXT_BYTES
from roundhouse.training.processes.launch import NODE_GPUS
from roundhouse.training.text.packing import sampled_packs
from roundhouse.weights.parameters import Linear

_LIBRARY_BYTES, _LAUNCHER_BYTES = 700 * 2**20, 240 * 2**20  # of each process, and of `accelerate launch`
_MASK_BYTES = 20  # for each pair of a pack's tokens: their distance, and two masks as flags and as numbers
_CHECKPOINTING_BYTES = 2 * 2**30  # of activations, past which they are recomputed instead of kept


def size(
    model: Architecture, segments: Sequence[Segment], job: Mapping[str, Any], cards: Sequence[str]
) -> dict[str, Any]:
    """Its `memory`, and how many layers are `recomputed`: all or none."""
    table, gpus = model.embedding, job["gpu_ids"]
    linears = [each for layer in model.layers for each in layer.weights() if isinstance(each, Linear)]
    chosen, adapted = model.experts[1], [each for each in linears if not each.experts]
    (tokens, rows), element = _largest(segments, job, padded=model.is_recurrent), _element_bytes(job)
    kept = (
        tokens * element * sum(2 * (each.inputs + each.outputs) * (chosen if each.experts else 1) for each in linears)
    )
    recompute = kept > _CHECKPOINTING_BYTES if job["gradient_checkpointing"] is None else job["gradient_checkpointing"]
    weights = sum(each.inputs * each.outputs for each in adapted) * (0.6 if job["load_in_4bit"] else element)
    weights += element * sum(each.inputs * each.outputs * each.experts for each in linears)  # which 4 bits leave whole
    weights += element * sum(math.prod(shape) for each in model.input_weights()[1:] for _, shape in each.tensors())
    adapter = 20 * job["rank"] * sum(each.inputs * len(each.parts) + each.outputs for each in adapted)
    caches = (each.cache for each in model.layers if isinstance(each.cache, RecurrentState))
    state = max((sum(each.sizes.values()) for each in caches), default=0)
    # RWKV keeps one layer's for every token, as it is recomputed; the others keep one for each 64 tokens.
    states = 16 * tokens * state if "rwkv" in model.details else len(model.layers) * tokens * state // 4
    activations = (
        states + (kept * 3 / (len(model.layers) + 1) if recompute else kept) + 12 * rows * table.num_embeddings
    )
    activations += _MASK_BYTES * tokens**2 * any(not isinstance(each.cache, RecurrentState) for each in model.layers)
    tables = len({table.name, model.head.projection and model.head.projection.parts[0][0]})
    each = int(weights + tables * element * table.num_embeddings * table.hidden_size + adapter + activations)
    memory = dict.fromkeys(cards, each + CUDA_CONTEXT_BYTES)
    memory["ram"] = _LAUNCHER_BYTES + job["processes"] * (_LIBRARY_BYTES + (2 * 2**30 if gpus else each))
    return {"memory": memory, "recomputed": len(model.layers) * recompute}


def _largest(segments: Sequence[Segment], job: Mapping[str, Any], *, padded: bool) -> tuple[int, int]:
    """The most tokens of a pack, and the most that get logits."""
    some = sampled_packs(segments, job, padded=padded)
    if not padded:
        return max(len(each.tokens) for each in some), max(len(each.rows) for each in some)
    shapes = [(len(rows := each.padded()), len(rows[0]), len(set(each.places[1]))) for each in some]
    return max(count * length for count, length, _ in shapes), max(count * kept for count, _, kept in shapes)


def _element_bytes(job: Mapping[str, Any]) -> int:
    """As the trainer will choose. A node's processor may be unlike this one."""
    if job["precision"]:
        return 2 if job["precision"] == "bf16" else 4
    return 2 if job["gpu_ids"] or (NODE_GPUS not in os.environ and isa.multiplies_bfloat16()) else 4
