"""Compiles the kernels that nearly every text model needs. The store runs this beside a download."""

import sys
from pathlib import Path

from roundhouse.core.system import machine
from roundhouse.runtime.cpu import isa, kernel_cache

USUAL = {
    *("run_graph", "rms_norm", "add", "rope", "swiglu", "pick", "lora"),
    *("quantize_int8", "linear_int8", "store_int16", "attend_int16", "merge_attention"),
}


if __name__ == "__main__":
    kernel_cache.build(isa.choose(), USUAL, Path(sys.argv[1]), machine.cores(), lambda _: None)
