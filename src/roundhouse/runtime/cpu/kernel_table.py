"""The table of the `cpu` back end's kernels. Each is the function of its name in `kernels/MODULE.py`.

A kernel takes `(op, step, task, scratch)`. Its `split` says what one task is; threads share an op's tasks.
"""

from typing import NamedTuple, get_args

from roundhouse.runtime.ops import Activation
from roundhouse.weights.formats import FORMATS

ROWS = 0  # a row, which needs only the same row of its inputs: so neighbouring ops run as one task
GATHERED_ROWS = 1  # a row, which needs other rows
PANELS = 2  # a few panels of a matrix, for all rows
INTEGER_PANELS = 3  # the same, but a few rows take more at once
ATTENTION_TILES = 4  # a few queries of one chunk
CHUNKS = 5
ADAPTER_RUNS = 6  # a few rows that have the same adapter
EXPERT_PANELS = 7  # a few panels of one expert, for the rows that chose it
WHOLE = 8


class Kernel(NamedTuple):
    module: str
    split: int = ROWS
    writes_cache: bool = False  # so it must run even if no logits are wanted


KERNELS = {
    **dict.fromkeys(
        ["rms_norm", "layer_norm", "add", "multiply", "scale", "mix", "rope", "copy_heads"], Kernel("rowwise")
    ),
    "quantize_int8": Kernel("quantize_rows"),
    **dict.fromkeys(
        [*get_args(Activation), "swiglu", "geglu", "clamped_swiglu", "soft_cap", "clamp"], Kernel("activations")
    ),
    "pick": Kernel("rowwise", GATHERED_ROWS),
    **{
        f"linear_{name}": Kernel("linear", INTEGER_PANELS if each.integers else PANELS)
        for name, each in FORMATS.items()
    },
    **dict.fromkeys(["route", "gather", "combine"], Kernel("experts")),
    "sort_routes": Kernel("experts", WHOLE),
    "lora": Kernel("lora", ADAPTER_RUNS),
    **dict.fromkeys(["store_float32", "store_int16"], Kernel("kv_cache", writes_cache=True)),
    **dict.fromkeys(["attend_float32", "attend_int16"], Kernel("attention", ATTENTION_TILES)),
    "merge_attention": Kernel("attention"),
    **dict.fromkeys(["shift", "recur"], Kernel("rwkv", CHUNKS, writes_cache=True)),
    **dict.fromkeys(["convolve", "delta_rule"], Kernel("recurrent", CHUNKS, writes_cache=True)),
    # For training
    **{f"transposed_{name}": Kernel("transposed", WHOLE) for name in FORMATS},
    "rotate": Kernel("transposed"),
    **dict.fromkeys(["to_rank", "from_rank"], Kernel("factors", ADAPTER_RUNS)),
    **dict.fromkeys(["factor_gradient", "sum_squares", "adam"], Kernel("factors", WHOLE)),
    "attend_pack": Kernel("packed_attention", ATTENTION_TILES),
    **dict.fromkeys(["to_panels", "attend_pack_backward"], Kernel("packed_attention", WHOLE)),
    "sum_heads": Kernel("packed_attention"),
    **dict.fromkeys(["clear", "log_probability"], Kernel("gradients")),
    **{
        f"{name}_backward": Kernel("gradients")
        for name in ("rms_norm", "swiglu", "geglu", "clamped_swiglu", "soft_cap", "combine", "gather", "route")
    },
}
