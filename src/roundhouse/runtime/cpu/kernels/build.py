"""Compile the kernels to an object file, in a process of its own. `kernel_cache.py` starts it.

It writes one byte to stdout for each finished stage, then the object.
"""

import gc
import os
import sys
import threading
from typing import Any

from llvmlite import binding as llvm
from numba import types
from numba.core import event

from roundhouse.runtime.cpu.isa import target_machine
from roundhouse.runtime.cpu.kernel_cache import BUILD_STAGES, ENTRY
from roundhouse.runtime.cpu.kernels.integer_tiles import ARM_DOT
from roundhouse.runtime.cpu.kernels.run_graph import run_graph
from roundhouse.runtime.cpu.kernels.simd import ISA, TRIPLE

# Numba's calling convention returns a status, and takes places for the result and an exception first.
_WRAPPER = """
declare i32 @"{inner}"(ptr, ptr, i64, i64, i64)
define i64 @{entry}(i64 %step, i64 %thread, i64 %start) {{
  %result = alloca i64
  %error = alloca ptr
  call i32 @"{inner}"(ptr %result, ptr %error, i64 %step, i64 %thread, i64 %start)
  %next = load i64, ptr %result
  ret i64 %next
}}
"""
_FROM_LIBC = ("memset", "memcpy", "memmove")


def optimized_module() -> Any:
    llvm.add_symbol(ARM_DOT, 1)  # never called: see `integer_tiles.py`
    dispatcher: Any = run_graph
    signature = (types.int64,) * 3
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature]
    module = llvm.parse_assembly(compiled.library.get_llvm_str().replace(ARM_DOT, "llvm.aarch64.neon.sdot.v4i32.v16i8"))
    module.link_in(llvm.parse_assembly(_WRAPPER.format(inner=compiled.fndesc.llvm_func_name, entry=ENTRY)))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != ENTRY:
            value.linkage = "internal"
    machine = target_machine(ISA, TRIPLE)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    # The sources are vectorised and unrolled by hand; more of either only spills registers.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    for function in module.functions:
        if function.is_declaration and not function.name.startswith(("llvm.", *_FROM_LIBC)):
            raise RuntimeError(f"A kernel calls {function.name}, which a worker would not have.")
    return module


class _Ticks(event.Listener):  # type: ignore[misc]
    left = BUILD_STAGES

    def on_start(self, _: Any) -> None:
        pass

    def on_end(self, _: Any) -> None:
        if self.left > BUILD_STAGES // 5:  # the rest stands for LLVM's share
            self.advance(1)

    def advance(self, stages: int) -> None:
        self.left -= stages
        os.write(sys.stdout.fileno(), b"." * stages)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.disable()  # nearly all that Numba makes stays alive, so collecting only takes time
    ticks = _Ticks()
    with event.install_listener("numba:compile", ticks):
        module = optimized_module()
    machine = target_machine(ISA, TRIPLE)
    code = machine.emit_assembly(module).encode() if "--assembly" in sys.argv else machine.emit_object(module)
    ticks.advance(ticks.left)
    sys.stdout.buffer.write(code)
    sys.stdout.flush()
    os._exit(0)  # without taking it all apart first


if __name__ == "__main__":
    main()
