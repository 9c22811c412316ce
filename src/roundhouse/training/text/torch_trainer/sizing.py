"""What a job on the `torch` trainer takes, worked out before any weights load."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from roundhouse.runtime.architecture import Architecture
from roundhouse.runtime.cache import RecurrentState
from roundhouse.runtime.devices import CUDA_CONTEXT_BYTES
from roundhouse.weights.parameters import Linear

_LIBRARY_BYTES = 700 * 2**20
_MASK_BYTES = 20  # for each pair of a pack's tokens: their distance, and two masks as flags and as numbers
_CHECKPOINTING_BYTES = 2 * 2**30  # of activations, past which they are recomputed instead of kept


def size(model: Architecture, lengths: Sequence[int], job: Mapping[str, Any], cards: Sequence[str]) -> dict[str, Any]:
    """Its `memory`, and how many layers are `recomputed`: all or none. `lengths` are the examples', sorted."""
    table, gpus = model.embedding, job["gpu_ids"]
    linears = [each for layer in model.layers for each in layer.weights() if isinstance(each, Linear)]
    chosen, adapted = model.experts[1], [each for each in linears if not each.experts]
    tokens = max(lengths[-1], min(job["pack_tokens"], sum(lengths[-job["batch_size"] :])))
    element = 2 if job["precision"] == "bf16" or (gpus and not job["precision"]) else 4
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
        states + (kept * 3 / (len(model.layers) + 1) if recompute else kept) + 12 * tokens * table.num_embeddings
    )
    activations += _MASK_BYTES * tokens**2 * any(not isinstance(each.cache, RecurrentState) for each in model.layers)
    each = int(weights + 2 * element * table.num_embeddings * table.hidden_size + adapter + activations)
    memory = dict.fromkeys(cards, each + CUDA_CONTEXT_BYTES)
    memory["ram"] = job["processes"] * (_LIBRARY_BYTES + (2 * 2**30 if gpus else each))
    return {"memory": memory, "recomputed": len(model.layers) * recompute}
