"""Compiles, for a GPU that need not be there, each kernel as a step launches it, and prints its name.

Arguments: a scratch folder, and optionally a compute capability, a type and a head's width.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from roundhouse.core.spec import ModelSpec
from roundhouse.generation.memory_plan import MemoryPlan
from roundhouse.runtime.batch import Adapter, Batch, Chunk
from roundhouse.runtime.cuda import rwkv
from roundhouse.runtime.cuda.stage import TritonStage
from tests.checkpoints import host_for, make_model

SHARED_MEMORY = 64 * 2**10  # what the smallest GPU that Triton supports gives a program


def main(scratch, capability="86", dtype="bf16", head_dim="128"):
    built = set()

    def build(kernel, *arguments, grid, warmup, **options):
        constants = {
            each.name: value for each, value in zip(kernel.params, arguments, strict=True) if each.is_constexpr
        }
        types = {
            name: "constexpr" if name in constants else mangle_type(value)
            for name, value in zip(kernel.arg_names, arguments, strict=True)
        }
        addresses = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
        aligned = {  # as a launch tells the compiler, which then stages loads in shared memory
            (each.num,): [["tt.divisibility", 16]]
            for each, value in zip(kernel.params, addresses, strict=True)
            if type(value) is int and value % 16 == 0 and not (each.is_constexpr or each.do_not_specialize)
        }
        if (key := repr((types, constants))) not in built:
            built.add(key)
            source = triton.compiler.ASTSource(kernel, types, constants, aligned)
            compiled = triton.compile(source, GPUTarget("cuda", int(capability), 32), options)
            assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY, (key, compiled.metadata.shared)
            print(kernel.__name__)

    JITFunction.run = build
    folder = make_model(Path(scratch, "model"), num_hidden_layers=1, head_dim=int(head_dim))
    host, digests = host_for(folder, Path(scratch, "cache"))
    [plan] = MemoryPlan(ModelSpec("text", digests, f"torch-cpu {dtype}i8", 2**20), host).stages
    stage, adapter = TritonStage(replace(plan, triton=True), host), Adapter(b"")
    stage.attach(adapter, {}, {})
    for rows in (1, 300):
        stage.compute(Batch([Chunk([0] * rows, 0, range(20), 1, adapter)]), None)
    for count in (4, 6):
        rwkv.scan(torch.zeros(1, 2, 64, 64), [torch.zeros(1, 3, 2, 64)] * count)


if __name__ == "__main__":
    main(*sys.argv[1:])
