"""The `torch` back end in its plain form: each operation is a few PyTorch calls."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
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
from roundhouse.runtime.ops import SIGMOID_EPSILON, Activation, Attention, Convolution, DeltaRule, Recurrence, Routing
from roundhouse.runtime.rope import Rope, RopeTable
from roundhouse.runtime.stage import Logits, SamplingRow, StagePlan
from roundhouse.runtime.torch.recurrent import convolve, delta_rule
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
        self._expert = 0  # whose matrices `linear` takes
        self._ropes: dict[Rope, RopeTable] = {}
        self._caches = {  # [slot][key or value][kv head][dimension]
            each: torch.empty(0, 2, each.num_kv_heads, each.head_dim, device=self._device, dtype=self._dtype)
            for each in plan.kv_caches
        }
        for windowed in plan.windows if plan.triton else ():  # a graph holds their addresses
            self._grow_caches(windowed, max(plan.cache_sizes) * BLOCK_SIZE)

    def attach(self, adapter: Adapter, lora: Lora, tuned: States) -> int:
        names = [name for linear in self._plan.adaptable() for name, _ in linear.all_parts() if name in lora]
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
            xs = self.split(torch.from_numpy(hidden).to(self._device), self._plan.input_widths)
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

    def drop_caches(self) -> None:
        """Here the budget is charged for all of them, so they stay."""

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
        for name, _ in (linear.expert(self._expert) if linear.experts else linear).parts:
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
        return (_heads(x, x.shape[-1] // y.shape[-1]) * y[..., None]).flatten(1).to(x.dtype)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else x * factor

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return torch.tanh(x / cap) * cap

    def lookup(self, table: Embedding) -> Tensor:
        return self._look_up(table, self._batch.tokens)

    def given(self, index: int, width: int) -> Tensor:
        return self._upload(self._batch.given(index, width))

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    def experts(self, x: Tensor, logits: Tensor, routing: Routing, mlp: Callable[[Tensor], Tensor]) -> Tensor:
        logits, everyone = logits.float(), self._adapted
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        ranked = scores + self.constant(routing.bias) if routing.bias else logits
        chosen = ranked.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
        weights = scores.gather(1, chosen)
        if routing.normalized:
            weights /= weights.sum(1, keepdim=True) + SIGMOID_EPSILON * routing.sigmoid
        if routing.scales:
            weights *= self.constant(routing.scales)[chosen]
        out, listed = torch.zeros_like(x, dtype=torch.float32), chosen.cpu().numpy()
        for self._expert in np.unique(listed).tolist():
            rows, ranks = np.nonzero(listed == self._expert)
            self._adapted = [(each, slice(*rows.searchsorted([own.start, own.stop]))) for each, own in everyone]
            taken = self._indices(rows.tolist())
            out.index_add_(0, taken, mlp(x[taken]) * weights[taken, self._indices(ranks.tolist()), None])
        self._adapted = everyone
        return out.to(x.dtype)

    def mix(self, x: Tensor, y: Tensor, amount: Tensor) -> Tensor:
        return torch.lerp(x, y, amount)

    def shift(self, x: Tensor, name: str) -> Tensor:
        before, part = x.roll(1, 0), self._plan.states[name]
        for entries, rows in self._groups:
            before[rows[:, 0]] = self._states[entries, part].to(x.dtype)
            self._states[entries, part] = x[rows[:, -1]].float()
        return before

    def recur(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        def run(states: Tensor, *taken: Tensor) -> tuple[Tensor, Tensor]:
            return recur(recurrence, self.constant(recurrence.settings), taken, states, self._scan)

        return self._scanned(recurrence.name, run, inputs[0], *inputs)

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        kernel = self.constant(convolution.kernel).view(-1, convolution.width)
        return self._scanned(convolution.kernel.name, partial(convolve, kernel), x, x)

    def delta_rule(
        self, rule: DeltaRule, query: Tensor, key: Tensor, value: Tensor, rate: Tensor, time_step: Tensor
    ) -> Tensor:
        run = partial(delta_rule, rule, self.constant(rule.settings))
        return self._scanned(rule.settings.name, run, value, query, key, value, rate, time_step)

    def _scanned(self, name: str, run: Callable[..., tuple[Tensor, Tensor]], like: Tensor, *inputs: Tensor) -> Tensor:
        """`run` takes states and inputs as [chunk][token], and gives the results and the new states."""
        out, part = torch.empty_like(like, dtype=torch.float32), self._plan.states[name]
        for entries, rows in self._groups:
            taken = (x.expand(len(out), -1)[rows].float() for x in inputs)
            out[rows], self._states[entries, part] = run(self._states[entries, part], *taken)
        return out.to(like.dtype)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def geglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.gelu(gate, approximate="tanh") * up

    def clamped_swiglu(self, gate: Tensor, up: Tensor, alpha: float, limit: float) -> Tensor:
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)

    def split_heads(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        return [each.flatten(1) for each in self.split(_heads(x, sum(sizes)), sizes)]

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
            visible &= distance >= -(chunk.end if attention.ahead is None else attention.ahead)
            if attention.distances:
                table = self.constant(attention.distances).view(attention.num_heads, -1)
                visible = table[:, table.shape[1] // 2 - distance].masked_fill(~visible, -torch.inf).to(keys.dtype)
            results.append(self._attended(rows.transpose(0, 1), keys, values, visible, attention).transpose(0, 1))
        return torch.cat(results).flatten(1)

    def _attended(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, attention: Attention) -> Tensor:
        """All are [head][token][dimension]."""
        if not (attention.soft_cap or attention.sinks):
            return functional.scaled_dot_product_attention(
                queries[None], keys[None], values[None], visible, scale=attention.scale, enable_gqa=True
            )[0]
        grouped = queries.reshape(len(keys), -1, keys.shape[-1])
        scores = (grouped * attention.scale @ keys.mT).float().view(*queries.shape[:2], -1)
        scores = self.soft_cap(scores, attention.soft_cap) if attention.soft_cap else scores
        scores = scores.masked_fill(~visible, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total.logaddexp(self.constant(attention.sinks)[:, None, None]) if attention.sinks else total
        return ((scores - total).exp().to(values.dtype).view(*grouped.shape[:2], -1) @ values).view(queries.shape)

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
