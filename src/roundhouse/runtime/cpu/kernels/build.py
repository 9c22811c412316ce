"""Compiles kernels, in a process of its own that `kernel_cache.py` starts.

For each name on stdin, it writes the object's size in 8 bytes and then the object.
"""

import gc
import os
import sys
from importlib import import_module
from typing import Any

from llvmlite import binding as llvm
from numba import types

from roundhouse.core.system.lifetime import take_standard_streams
from roundhouse.runtime.cpu.isa import target_machine
from roundhouse.runtime.cpu.kernel_cache import ENTRY, PREFIX
from roundhouse.runtime.cpu.kernel_table import KERNELS
from roundhouse.runtime.cpu.kernels.products import ARM_DOT
from roundhouse.runtime.cpu.kernels.simd import ISA, TASK, TRIPLE

# Numba's calling convention returns a status, and takes places for the result and an exception first.
_WRAPPER = """
declare i32 @"{inner}"(ptr, ptr, {arguments})
define i64 @{name}({arguments}) {{
  %result = alloca i64
  %error = alloca ptr
  call i32 @"{inner}"(ptr %result, ptr %error, {arguments})
  %returned = load i64, ptr %result
  ret i64 %returned
}}
"""
_FROM_LIBC = ("memset", "memcpy", "memmove")


def optimized_module(name: str) -> Any:
    signature, arguments = TASK, "ptr %op, ptr %step, i64 %task, ptr %scratch"
    if name == ENTRY:
        signature, arguments = (types.int64,) * 3, "i64 %step, i64 %thread, i64 %start"  # type: ignore[assignment]
    dispatcher = getattr(import_module(f"{__package__}.{ENTRY if name == ENTRY else KERNELS[name].module}"), name)
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature]
    module = llvm.parse_assembly(compiled.library.get_llvm_str().replace(ARM_DOT, "llvm.aarch64.neon.sdot.v4i32.v16i8"))
    wrapper = _WRAPPER.format(inner=compiled.fndesc.llvm_func_name, name=PREFIX + name, arguments=arguments)
    module.link_in(llvm.parse_assembly(wrapper))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != PREFIX + name:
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


def main() -> None:
    gc.disable()  # nearly all that Numba makes stays alive, so collecting only takes time
    llvm.add_symbol(ARM_DOT, 1)  # never called: see `products.py`
    llvm.initialize_native_asmparser()
    machine = target_machine(ISA, TRIPLE)
    # Whatever a library printed would be taken for a size, for which the parent would wait. And no thread may wait on
    # the pipe meanwhile: on Windows, that blocks each library that is loaded, as its C runtime looks at the streams.
    incoming, outgoing = take_standard_streams()
    for line in os.fdopen(incoming):
        module = optimized_module(line.strip())
        code = machine.emit_assembly(module).encode() if "--assembly" in sys.argv else machine.emit_object(module)
        outgoing.write(len(code).to_bytes(8, "little") + code)
        outgoing.flush()
    os._exit(0)  # without taking it all apart first


if __name__ == "__main__":
    main()
