"""A range of a transformer's layers on Triton's kernels. Its operations see a step only through its `Shape`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.core.system.machine import lasting_fault
from roundhouse.runtime.architecture import States
from roundhouse.runtime.batch import Adapter, Batch, Chunk
from roundhouse.runtime.cache import BLOCK_SIZE
from roundhouse.runtime.cuda import kernels
from roundhouse.runtime.cuda.step_inputs import Shape, StepInputs, list_name, padded_rank
from roundhouse.runtime.ops import Attention
from roundhouse.runtime.rope import Rope
from roundhouse.runtime.stage import StagePlan
from roundhouse.runtime.torch.stage import TorchStage
from roundhouse.weights.lora import Lora
from roundhouse.weights.parameters import Linear, Norm

_PROGRAMS = 256  # that attention is cut into at least, where it can be, so that a lone sequence fills the GPU too


def open_stage(plan: StagePlan, host: Host) -> TorchStage:
    """Triton needs a C compiler and a recent GPU. If a first step fails, plain PyTorch serves, and the log says why."""
    try:
        stage = TritonStage(plan, host)
        stage.warm_up(every_shape=plan.resource != "ram")  # the interpreter compiles nothing
        return stage
    except (ModelError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Triton's own errors, a compiler's, or CUDA's
        if fault := lasting_fault():
            advice = "The option custom_cuda=false runs the model without them."
            raise ModelError(f"The GPU failed in Triton's kernels: {fault}. {advice}") from error
        logging.warning("Triton's kernels do not run here, so the model runs slower, without them: %s", error)
    stage = None  # type: ignore[assignment]
    torch.cuda.empty_cache()
    return TorchStage(plan, host)


class TritonStage(TorchStage):
    joined = True

    def __init__(self, plan: StagePlan, host: Host) -> None:
        super().__init__(plan, host)
        self.backend = f"torch ({self._device}, Triton)"
        self._step = StepInputs(plan, plan.model.queries_per_kv_head, self._device, self._dtype)
        self._parts = dict(zip((name for linear in plan.adaptable() for name, _ in linear.parts), count()))
        self._tables: WeakKeyDictionary[Adapter, tuple[Tensor, int]] = WeakKeyDictionary()
        self._graphs: dict[Shape, Callable[[], Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        self._stream: Any = self._pool and torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def warm_up(self, *, every_shape: bool) -> None:
        """Triton compiles a kernel at its first launch, which takes seconds: no request should wait for that."""
        plan, graphed = self._plan, self._step.graphed
        counts = [2**power for power in range(graphed.bit_length())] + [graphed + 1] * (graphed < plan.rows)
        for rows in counts if every_shape else [1]:
            hidden = None if plan.first else np.zeros((rows, plan.model.embedding.hidden_size), np.float32)
            lengths = [min(BLOCK_SIZE, rows - start) for start in range(0, rows, BLOCK_SIZE)]
            self.forward(Batch([Chunk([0] * length, 0, [0], 1) for length in lengths]), hidden)

    def attach(self, adapter: Adapter, lora: Lora, tuned: States) -> int:
        size, table = super().attach(adapter, lora, tuned), np.zeros((len(self._parts) + 1, 3), np.int64)
        for name, (down, up) in self._adapters[adapter].items():
            table[self._parts[name]] = len(down), down.data_ptr(), up.data_ptr()
        self._tables[adapter] = torch.from_numpy(table).to(self._device), int(table[:, 0].max())
        # A run of no rows compiles the kernels for this rank, here and not in a step.
        ranks, no_run = padded_rank(self._tables[adapter][1]), torch.zeros(3, dtype=torch.int64, device=self._device)
        no_run[2] = self._tables[adapter][0].data_ptr()
        with torch.cuda.device(self._device) if self._pool else nullcontext():
            for linear in {(each.inputs, each.outputs): each for each in self._plan.adaptable()}.values():
                x, out = (no_run.new_zeros(1, size, dtype=self._dtype) for size in (linear.inputs, linear.outputs))
                for result in self.split(out, [outputs for _, outputs in linear.parts]):
                    _adapt(x, 0, result, no_run, 1, ranks)
        return size

    def compute(self, batch: Batch, hidden: NDArray[np.float32] | None) -> Tensor:
        with torch.cuda.device(self._device) if self._pool else nullcontext():
            given = None if hidden is None else torch.from_numpy(hidden)
            if hidden is None and any(chunk.embeddings is not None for chunk in batch.chunks):
                given = self._embeddings(batch)
            shape = self._step.load(batch, given, self._tables)
            if shape.graphed and self._pool and shape not in self._graphs:
                self._graphs[shape] = self._capture(shape)
            result = self._graphs[shape]() if shape in self._graphs else self._launch(shape)
        return result[: len(batch.picked if self._plan.last else batch.tokens)]

    def _capture(self, shape: Shape) -> Callable[[], Tensor]:
        """A step can run twice, since it only stores the same keys again. The first time compiles its kernels."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._launch(shape)
        graph = torch.cuda.CUDAGraph()
        # Other threads may attach adapters meanwhile. The graphs share their memory: only one's result is ever live.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = self._launch(shape)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def _launch(self, shape: Shape) -> Tensor:
        self._shape, model, x = shape, self._plan.model, self._step.hidden[: shape.rows]
        if not shape.embedded:
            table = self._tensors[f"{model.embedding.name}.weight"]
            x = table.index_select(0, self._step.lists["tokens"][: shape.rows]) * model.embedding.scale
        return self._run([x], shape.hidden_states)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        out, weight, padded = x.new_empty(x.shape), self._tensors[f"{norm.name}.weight"], next_power_of_2(norm.size)
        kernels.norm[len(x), x.shape[1] // norm.size](x, x.stride(0), weight, out, norm.epsilon, norm.size, padded)
        return out

    def linear(self, x: Tensor, linear: Linear) -> Sequence[Tensor]:
        name = linear.parts[0][0]
        (values, scales), bias = self._tensors.stored(f"{name}.weight"), self._tensors.get(f"{name}.bias")
        if scales is None:
            out = functional.linear(x, values, bias)
        else:
            out, (height, span) = x.new_empty(len(x), linear.outputs), (16, 32) if len(x) <= 16 else (64, 64)
            kernels.int8_product[cdiv(len(x), height), cdiv(linear.outputs, span)](
                x, x.stride(0), values, scales, out, len(x), linear.inputs, linear.outputs, height, span
            )
            out = out if bias is None else out + bias
        results = self.split(out, [outputs for _, outputs in linear.parts])
        if self._shape.ranks and name in self._parts:
            for (name, _), result in zip(linear.parts, results, strict=True):
                _adapt(x, self._parts[name], result, self._step.lists["runs"], self._shape.runs, self._shape.ranks)
        return results

    def swiglu(self, gate: Tensor, up: Tensor, gelu: bool = False) -> Tensor:
        out = gate.new_empty(gate.shape)
        kernels.glu[len(gate), cdiv(gate.shape[1], 1024)](gate, up, gate.stride(0), out, gate.shape[1], gelu, 1024)
        return out

    def geglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.swiglu(gate, up, gelu=True)

    def rope(self, x: Tensor, rope: Rope) -> Tensor:
        out, width = x.new_empty(x.shape), rope.head_dim
        kernels.rope[len(x), x.shape[1] // width](
            x,
            x.stride(0),
            self._step.angles[rope],
            out,
            rope.rotary_dim // 2,
            width,
            next_power_of_2(width),
            num_warps=1,
        )
        return out

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        shape, lists, spec = self._shape, self._step.lists, attention.cache
        cache, width = self._caches[spec], spec.head_dim
        slots, blocks = (lists[list_name(name, bool(spec.window))] for name in ("slots", "blocks"))
        kernels.store[(len(key),)](
            key,
            key.stride(0),
            value,
            value.stride(0),
            cache,
            slots,
            key.shape[1],
            next_power_of_2(key.shape[1]),
        )
        padded, heads, out = (
            max(16, next_power_of_2(width)),
            len(query) * attention.num_heads,
            query.new_empty(query.shape),
        )
        splits = min(16, next_power_of_2(cdiv(_PROGRAMS, shape.tiles * spec.num_kv_heads))) if shape.graphed else 1
        parts = out.new_empty(heads, splits, width, dtype=torch.float32) if splits > 1 else out
        totals = out.new_empty(heads, splits, dtype=torch.float32)
        span = max(16, min(64, 2**14 // (padded * cache.element_size())))  # of tokens, to fit in shared memory
        kernels.attend[shape.tiles, spec.num_kv_heads, splits](
            *(
                query,
                query.stride(0),
                cache,
                lists["tiles"],
                blocks,
                lists["positions"],
                lists["last_visible"],
                parts,
                totals,
            ),
            *(attention.scale, spec.window or 2**30),
            *(attention.queries_per_kv_head, width, padded, shape.height, span, splits),
            num_stages=2,
        )
        if splits > 1:
            kernels.join[(heads,)](parts, totals, out, width, padded, splits)
        return out

    def pick(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._step.lists["picked"][: self._shape.picked])


def _adapt(x: Tensor, part: int, out: Tensor, runs: Tensor, count: int, ranks: int) -> None:
    slices = kernels.SLICES.value
    narrow = x.new_empty(len(x), slices, ranks, dtype=torch.float32)
    kernels.lora_down[count, slices, ranks // kernels.RUN.value](
        x, x.stride(0), runs, part, narrow, x.shape[1], ranks, 128
    )
    kernels.lora_up[count, cdiv(out.shape[1], 128)](narrow, runs, part, out, out.stride(0), out.shape[1], ranks, 128)
