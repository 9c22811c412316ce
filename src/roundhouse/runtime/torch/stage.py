"""The `torch` back end in its plain form: each operation is a few PyTorch calls."""

from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from roundhouse.core.engine import Host
from roundhouse.runtime.architecture import States
from roundhouse.runtime.batch import Adapter, Batch
from roundhouse.runtime.cache import BLOCK_SIZE, first_block
from roundhouse.runtime.devices import find_device
from roundhouse.runtime.ops import Activation, Attention, Recurrence
from roundhouse.runtime.rope import Rope, RopeTable
from roundhouse.runtime.stage import Logits, SamplingRow, StagePlan
from roundhouse.runtime.torch.rwkv import ACTIVATIONS, Scan, recur, scan
from roundhouse.runtime.torch.sampling import sample_on_device
from roundhouse.runtime.torch.weights import Weights
from roundhouse.weights.lora import Lora
from roundhouse.weights.parameters import Embedding, LayerNorm, Linear, Norm, Vector

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_GROWTH = 64 * BLOCK_SIZE  # the cache grows by at least this many tokens


def _heads(x: Tensor, width: int) -> Tensor:
    return torch.unflatten(x, -1, (x.shape[-1] // width, width))


class TorchStage:
    """Both a `Stage` and the `Ops` that it runs its layers with."""

    joined = False

    def __init__(self, plan: StagePlan, host: Host) -> None:
        self._plan, self._threads = plan, host.threads
        self._device, self._dtype = find_device(plan.segment.device), _DTYPES[plan.segment.dtype]
        triton = plan.triton and bool(plan.states)
        self.backend = f"torch ({self._device}{', Triton' * triton}{', streamed' * plan.segment.streamed})"
        self._tensors = Weights(plan, self._device, self._dtype, host.report, joined=self.joined)
        self._states = torch.zeros(plan.cache_sizes.states, plan.state_size, device=self._device)
        self._initial: WeakKeyDictionary[Adapter, Tensor] = WeakKeyDictionary()
        self._usual = torch.from_numpy(plan.initial_state({})).to(self._device)
        self._scan: Scan = import_module("roundhouse.runtime.cuda.rwkv").scan if triton else scan
        self._adapters: WeakKeyDictionary[Adapter, dict[str, tuple[Tensor, Tensor]]] = WeakKeyDictionary()
        self._ropes: dict[Rope, RopeTable] = {}
        self._caches = {  # [slot][key or value][kv head][dimension]
            each: torch.empty(0, 2, each.num_kv_heads, each.head_dim, device=self._device, dtype=self._dtype)
            for each in plan.kv_caches
        }
        for windowed in plan.windows if plan.triton else ():  # a graph holds their addresses
            self._grow_caches(windowed, max(plan.cache_sizes) * BLOCK_SIZE)

    def attach(self, adapter: Adapter, lora: Lora, tuned: States) -> int:
        names = [name for linear in self._plan.adaptable() for name, _ in linear.parts if name in lora]
        factors = {name: (self._upload(lora[name].down()), self._upload(lora[name].up())) for name in names}
        self._adapters[adapter] = factors
        self._initial[adapter] = (
            torch.from_numpy(self._plan.initial_state(tuned)).to(self._device) if tuned else self._usual
        )
        return sum(down.nbytes + up.nbytes for down, up in factors.values()) + (self._usual.nbytes if tuned else 0)

    def forward(self, batch: Batch, hidden: NDArray[np.float32] | None) -> NDArray[np.float32]:
        return self.compute(batch, hidden).float().cpu().numpy()

    def sample(
        self, batch: Batch, hidden: NDArray[np.float32] | None, rows: Sequence[SamplingRow | None]
    ) -> list[Logits | int]:
        return sample_on_device(self.compute(batch, hidden), rows)

    def compute(self, batch: Batch, hidden: NDArray[np.float32] | None) -> Tensor:
        if torch.get_num_threads() != self._threads():
            torch.set_num_threads(self._threads())
        self._batch, self._angles = batch, dict[Rope, Tensor]()
        self._adapted = [(self._adapters[adapter], slice(rows.start, rows.stop)) for adapter, rows in batch.adapted()]
        model = self._plan.model
        self._prepare_states(batch)
        self._prepare_blocks(batch)
        if hidden is None:
            xs: Sequence[Tensor] = [self._embeddings(batch)]
        else:
            xs = torch.from_numpy(hidden).to(self._device).chunk(model.carried, -1)
        dtype = torch.float32 if model.stays_in_float32 else self._dtype
        return self._run([x.to(dtype) for x in xs], batch.hidden_states)

    def _run(self, xs: Sequence[Tensor], hidden_states: bool) -> Tensor:
        xs, head = self._plan.run_layers(self, xs), self._plan.model.head
        if not self._plan.last:
            return xs[0] if len(xs) == 1 else torch.cat(list(xs), -1)
        x = head.hidden_states(self, xs[0])
        return x if hidden_states else head.logits(self, x)

    def embed(self, table: Embedding, ids: Sequence[int]) -> NDArray[np.float32]:
        return self._look_up(table, ids).float().cpu().numpy()

    def state(self, entry: int, name: str) -> NDArray[np.float32] | None:
        return self._states[entry, self._plan.states[name]].cpu().numpy().copy() if name in self._plan.states else None

    def _look_up(self, table: Embedding, ids: Sequence[int]) -> Tensor:
        return self._tensors[f"{table.name}.weight"][self._indices(ids)] * table.scale

    def _embeddings(self, batch: Batch) -> Tensor:
        x = self._look_up(self._plan.model.embedding, batch.tokens)
        for chunk, rows in batch.rows():
            if chunk.embeddings is not None:
                x[rows] = self._upload(chunk.embeddings)
        return x

    def _prepare_blocks(self, batch: Batch) -> None:
        """For each kind of cache: the rows' slots, and those of all tokens that each chunk may attend to."""
        self._slots, self._histories = dict[bool, Tensor](), dict[bool, list[Tensor]]()
        self._last_visible, offsets = self._indices(batch.last_visible), torch.arange(BLOCK_SIZE, device=self._device)
        for windowed, window in self._plan.windows.items():
            slots, self._histories[windowed] = batch.slots(windowed), []
            self._slots[windowed] = self._indices(slots)
            self._grow_caches(windowed, (max(slots) // BLOCK_SIZE + 1) * BLOCK_SIZE)
            for chunk in batch.chunks:
                first = first_block(chunk.start, window)
                history = self._indices(chunk.table(windowed)[first:])[:, None] * BLOCK_SIZE + offsets
                self._histories[windowed].append(history.flatten()[: chunk.end - first * BLOCK_SIZE])

    def _prepare_states(self, batch: Batch) -> None:
        """Chunks of one length run together: their entries in the state cache, and each one's rows."""
        groups, self._groups = defaultdict[int, list[tuple[int, int]]](list), []
        if self._plan.states:
            batch.copy_states(self._states, self._initial, self._usual)
            for chunk, rows in batch.rows():
                groups[len(chunk.tokens)].append((chunk.state, rows.start))
        for length, members in groups.items():
            entries, firsts = map(self._indices, zip(*members, strict=True))
            self._groups.append((entries, firsts[:, None] + torch.arange(length, device=self._device)))

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        unit = functional.rms_norm(_heads(x.float(), norm.size), (norm.size,), eps=norm.epsilon)
        return (unit * self._tensors[f"{norm.name}.weight"]).to(self._dtype).flatten(1)

    def linear(self, x: Tensor, linear: Linear) -> Sequence[Tensor]:
        results, given = [], x.dtype
        headroom = 64 if linear.outgrows_half and self._dtype == torch.float16 else 1
        x = (x / headroom if headroom > 1 else x).to(self._dtype)
        for name, _ in linear.parts:
            result = functional.linear(x, self._tensors[f"{name}.weight"], self._tensors.get(f"{name}.bias"))
            for factors, rows in self._adapted:
                if name in factors:
                    down, up = factors[name]
                    result[rows] += x[rows] @ down.T @ up.T
            results.append(result.to(given) * headroom if headroom > 1 else result.to(given))
        return results

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        weight, bias = (self._tensors[name].to(x.dtype) for name, _ in norm.tensors())
        return functional.layer_norm(x, [norm.size], weight, bias, norm.epsilon)

    def constant(self, vector: Vector) -> Tensor:
        return self._tensors[vector.name]

    def activate(self, x: Tensor, function: Activation) -> Tensor:
        return ACTIVATIONS[function](x)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def mix(self, x: Tensor, y: Tensor, amount: Tensor) -> Tensor:
        return torch.lerp(x, y, amount)

    def shift(self, x: Tensor, name: str) -> Tensor:
        before, part = x.roll(1, 0), self._plan.states[name]
        for entries, rows in self._groups:
            before[rows[:, 0]] = self._states[entries, part].to(x.dtype)
            self._states[entries, part] = x[rows[:, -1]].float()
        return before

    def recur(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        out, part = torch.empty_like(inputs[0], dtype=torch.float32), self._plan.states[recurrence.name]
        settings = self.constant(recurrence.settings)
        for entries, rows in self._groups:
            taken, states = [x.expand_as(out)[rows].float() for x in inputs], self._states[entries, part]
            out[rows], self._states[entries, part] = recur(recurrence, settings, taken, states, self._scan)
        return out.to(inputs[0].dtype)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def geglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.gelu(gate, approximate="tanh") * up

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(sizes), -1)

    def rope(self, x: Tensor, rope: Rope) -> Tensor:
        if rope not in self._angles:
            table = self._ropes.setdefault(rope, RopeTable(rope))
            self._angles[rope] = self._upload(table.rows(self._batch))[:, None]
        cos, sin = self._angles[rope].chunk(2, -1)
        low, high, rest = _heads(x, rope.head_dim).tensor_split([rope.rotary_dim // 2, rope.rotary_dim], -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).flatten(1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        cache, head_dim, window = self._caches[attention.cache], attention.cache.head_dim, attention.cache.window
        cache[self._slots[bool(window)]], results = _heads(torch.stack([key, value], 1), head_dim), []
        for (chunk, own), history in zip(self._batch.rows(), self._histories[bool(window)], strict=True):
            rows, (keys, values) = _heads(query[own], head_dim), cache[history].permute(1, 2, 0, 3)
            positions = torch.arange(chunk.end - len(history), chunk.end, device=self._device)
            distance = positions[-len(rows) :, None] - positions
            visible = (positions <= self._last_visible[own, None]) & (distance < (window or chunk.end))
            heads = functional.scaled_dot_product_attention(
                rows.transpose(0, 1)[None], keys[None], values[None], visible, scale=attention.scale, enable_gqa=True
            )
            results.append(heads[0].transpose(0, 1).flatten(1))
        return torch.cat(results)

    def pick(self, x: Tensor) -> Tensor:
        return x[self._indices(self._batch.picked)]

    def _grow_caches(self, windowed: bool, slots: int) -> None:
        for spec, cache in self._caches.items():
            if bool(spec.window) == windowed and len(cache) < slots:
                size = min(self._plan.cache_sizes.blocks_of(spec) * BLOCK_SIZE, slots + max(_GROWTH, slots // 2))
                self._caches[spec] = cache.new_empty(size, *cache.shape[1:])
                self._caches[spec][: len(cache)] = cache

    def _upload(self, array: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(array).to(self._device, self._dtype).contiguous()

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
