"""The compiled kernels: built once for a processor, cached as an object file, and loaded without importing Numba."""

import ctypes
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO

import llvmlite
from llvmlite import binding as llvm

from roundhouse.core.engine import Report
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Progress
from roundhouse.core.system.files import build_once
from roundhouse.runtime import ops
from roundhouse.runtime.cpu.isa import Isa, runnable, target_machine
from roundhouse.weights import formats, low_bit_floats, quantize
from roundhouse.weights.memory_map import release_code

ENTRY = "roundhouse_run_graph"
BUILD_STAGES = 40
_CHECKSUM = 32  # bytes of SHA-256 before the object: LLVM aborts the process on a damaged one


class KernelLibrary:
    def __init__(self, isa: Isa, cache: Path, report: Report) -> None:
        triple = llvm.get_process_triple()

        def write(file: BinaryIO) -> None:
            code = compile_kernels(isa, triple, report)
            file.write(hashlib.sha256(code).digest() + code)

        path = build_once(cache / "kernels" / f"{isa.name}-{cache_key(isa, triple)}.o", _is_whole, write)
        self.isa = isa
        self._jit = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa, triple))
        self._jit.add_object_file(llvm.ObjectFileRef.from_data(path.read_bytes()[_CHECKSUM:]))
        self._jit.finalize_object()
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
        self._run_graph = signature(self._jit.get_function_address(ENTRY))
        release_code("libllvmlite")  # loading the kernels touched tens of megabytes of it

    def run_graph(self, step: int, thread: int, start: int) -> int:
        """See `kernels/run_graph.py`. The GIL is released meanwhile."""
        return int(self._run_graph(step, thread, start))


def cache_key(isa: Isa, triple: str, sources: Path = Path(__file__).parent) -> str:
    digest = hashlib.sha256(repr((isa, triple, version("numba"), llvmlite.__version__)).encode())
    shared = [sources / name for name in ("isa.py", "structs.py", "kernel_table.py")]
    shared += [Path(str(module.__file__)) for module in (ops, formats, low_bit_floats, quantize)]
    for path in (*shared, *sorted(sources.glob("kernels/*.py"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


def compile_kernels(isa: Isa, triple: str, report: Report, *, assembly: bool = False) -> bytes:
    """Numba fixes its target when it is imported and never returns its memory, so it gets its own process."""
    own = isa.features if triple == llvm.get_process_triple() else ()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | {
        "ROUNDHOUSE_KERNEL_TARGET": json.dumps({"isa": asdict(isa), "triple": triple}),
        # Numba also compiles each function for itself. That code never runs, but all its instructions must exist.
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in {*own, *runnable()[0].features}),
        "NUMBA_OPT": "0",  # the whole program is optimised once, at the end
    }
    command = [sys.executable, "-P", "-m", f"{__package__}.kernels.build", *(["--assembly"] if assembly else [])]
    task = f"Compiling kernels for {isa.name}"
    report(Progress(task, 0, BUILD_STAGES))
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log) as build,
    ):
        assert build.stdout
        for stage in range(BUILD_STAGES):
            if build.stdout.read(1):
                report(Progress(task, stage + 1, BUILD_STAGES))
        code = build.stdout.read()
        if build.wait():
            log.seek(0)
            sys.stderr.write(log.read().decode(errors="replace"))
            raise ModelError(f"The kernels did not compile for {isa.name} (status {build.returncode}); see the log.")
    return code


def _is_whole(path: Path) -> bool:
    content = path.read_bytes()
    return content[:_CHECKSUM] == hashlib.sha256(content[_CHECKSUM:]).digest()
