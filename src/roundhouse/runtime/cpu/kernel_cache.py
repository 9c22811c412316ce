"""The compiled kernels. Each is built when a model first needs it, cached, and loaded without Numba."""

import ctypes
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import llvmlite
from llvmlite import binding as llvm

from roundhouse.core.engine import Host, Report
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Progress
from roundhouse.core.system.files import replacing
from roundhouse.runtime import ops
from roundhouse.runtime.cpu.isa import Isa, runnable, target_machine
from roundhouse.weights import formats, gguf_types, low_bit_floats, quantize
from roundhouse.weights.memory_map import release_code

ENTRY, PREFIX = "run_graph", "roundhouse_"
_CHECKSUM = 32  # bytes of SHA-256 before the object: LLVM aborts the process on a damaged one
_COMPILERS = 8  # the most processes: with more, the slowest kernel sets the time


class KernelLibrary:
    def __init__(self, isa: Isa, kernels: Collection[str], host: Host) -> None:
        objects = build(isa, {ENTRY, *kernels}, host.cache, max(host.cores, host.threads()), host.report)
        self.isa, self.key = isa, cache_key(isa, llvm.get_process_triple())
        self._jit = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa, llvm.get_process_triple()))
        for code in objects.values():
            self._jit.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._jit.finalize_object()
        self.addresses: dict[str, int] = {name: self._jit.get_function_address(PREFIX + name) for name in objects}
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
        self._run_graph = signature(self.addresses[ENTRY])
        release_code("libllvmlite")  # loading the kernels touched tens of megabytes of it

    def run_graph(self, step: int, thread: int, start: int) -> int:
        """See `kernels/run_graph.py`. The GIL is released meanwhile."""
        return int(self._run_graph(step, thread, start))


def build(isa: Isa, kernels: Collection[str], cache: Path, cores: int, report: Report) -> dict[str, bytes]:
    """Their object code. Of several processes that lack some, one compiles and the others wait."""
    triple = llvm.get_process_triple()
    folder = cache / "kernels" / f"{isa.name}-{cache_key(isa, triple)}"
    if len(objects := _cached(folder, kernels)) == len(kernels):
        return objects
    from filelock import FileLock  # slow to import, and a warm start never needs it

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        objects = _cached(folder, kernels)
        # The products take longest, so they start first.
        missing = deque(
            sorted({*kernels} - {*objects}, key=lambda name: not name.startswith(("linear", "transposed", "attend")))
        )
        task, total, found = f"Compiling kernels for {isa.name}", len(missing), len(objects)

        def work(_: int) -> None:
            with compiler(isa, triple) as compile_kernel, suppress(IndexError):
                while name := missing.popleft():
                    objects[name] = code = compile_kernel(name)
                    with replacing(folder / f"{name}.o", folder / f"{name}.part") as file:
                        file.write(hashlib.sha256(code).digest() + code)
                    report(Progress(task, len(objects) - found, total))

        if missing:
            report(Progress(task, 0, total))
            with ThreadPoolExecutor(count := min(cores, _COMPILERS, total)) as threads:
                list(threads.map(work, range(count)))
    return objects


def _cached(folder: Path, kernels: Collection[str]) -> dict[str, bytes]:
    files = {name: path.read_bytes() for name in kernels if (path := folder / f"{name}.o").exists()}
    return {
        name: content[_CHECKSUM:]
        for name, content in files.items()
        if content[:_CHECKSUM] == hashlib.sha256(content[_CHECKSUM:]).digest()
    }


def cache_key(isa: Isa, triple: str, sources: Path = Path(__file__).parent) -> str:
    digest = hashlib.sha256(repr((isa, triple, version("numba"), llvmlite.__version__)).encode())
    shared = [sources / name for name in ("isa.py", "structs.py", "kernel_table.py")]
    shared += [Path(str(module.__file__)) for module in (ops, formats, gguf_types, low_bit_floats, quantize)]
    for path in (*shared, *sorted(sources.glob("kernels/*.py"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


@contextmanager
def compiler(isa: Isa, triple: str, *, assembly: bool = False) -> Iterator[Callable[[str], bytes]]:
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
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log) as child,
    ):

        def compile_kernel(name: str) -> bytes:
            assert child.stdin and child.stdout
            with suppress(OSError):  # it has ended, which Windows reports as EINVAL
                os.write(child.stdin.fileno(), f"{name}\n".encode())
            size = int.from_bytes(child.stdout.read(8), "little")
            if size and len(code := child.stdout.read(size)) == size:
                return code
            status = child.wait()
            log.seek(0)
            sys.stderr.write(log.read().decode(errors="replace"))
            raise ModelError(f"The kernel {name} did not compile for {isa.name} (status {status}); see the log.")

        yield compile_kernel
