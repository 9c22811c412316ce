"""The instruction sets that kernels are built for, and which of them this processor runs."""

import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

from roundhouse.core.errors import ModelError


@dataclass(frozen=True)
class Isa:
    """A target, and the register tiles that suit it. Weights and blocks are laid out alike for all."""

    name: str
    cpu: str  # LLVM's name for the processor to schedule for
    features: tuple[str, ...]
    int_rows: int  # the integer tiles' rows and panels
    int_panels: int
    float_rows: int
    plain_dots: bool = False  # sum as VNNI does, in ordinary instructions: so that any machine can test that path


_AVX2 = ("avx", "avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_X86 = platform.machine().lower() in ("x86_64", "amd64")

ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512-vnni", "x86-64", (*_AVX512, "avx512vnni"), int_rows=6, int_panels=2, float_rows=8),
        Isa("avx512", "x86-64", _AVX512, int_rows=6, int_panels=2, float_rows=8),
        Isa("avx-vnni", "x86-64", (*_AVX2, "avxvnni"), int_rows=6, int_panels=1, float_rows=6),
        Isa("avx2", "x86-64", _AVX2, int_rows=6, int_panels=1, float_rows=6),
        Isa("neon-dot", "generic", ("neon", "dotprod"), int_rows=4, int_panels=1, float_rows=6),
        Isa("portable", "x86-64" if _X86 else "generic", (), int_rows=2, int_panels=1, float_rows=3),
    )
}


def runnable() -> list[Isa]:
    """The best first."""
    features = llvm.get_host_cpu_features() if _X86 else dict.fromkeys(("neon", "dotprod"), _has_arm_dot())
    return [isa for isa in ISAS.values() if all(features.get(feature) for feature in isa.features)]


def multiplies_bfloat16() -> bool:
    """Other processors only emulate that, far more slowly than they multiply float32."""
    return _X86 and bool(llvm.get_host_cpu_features().get("avx512bf16"))


def _has_arm_dot() -> bool:
    """LLVM's own list for an Arm host leaves this out."""
    try:
        return sys.platform == "darwin" or "asimddp" in Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False


def choose() -> Isa:
    choices = {isa.name: isa for isa in runnable()}
    name = os.environ.get("ROUNDHOUSE_ISA") or next(iter(choices))
    if name not in choices:
        raise ModelError(f"ROUNDHOUSE_ISA is {name!r}, but this processor runs only {', '.join(choices)}.")
    return choices[name]


def target_machine(isa: Isa, triple: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=isa.cpu, features=",".join(f"+{feature}" for feature in isa.features), opt=3, jit=True
    )
