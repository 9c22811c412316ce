"""The `cpu` back end's `Ops`. They run once, at load, and only add their kernels to a graph."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import ModelError
from roundhouse.runtime.cache import BLOCK_SIZE, KVCache
from roundhouse.runtime.cpu.graph import Graph, Matrix
from roundhouse.runtime.cpu.kernel_table import EXPERT_PANELS
from roundhouse.runtime.cpu.structs import GROUP_WORDS, attention_scratch
from roundhouse.runtime.ops import Activation, Attention, Convolution, DeltaRule, Recurrence, Routing
from roundhouse.runtime.rope import Rope
from roundhouse.runtime.stage import StagePlan
from roundhouse.weights.formats import Format
from roundhouse.weights.memory_map import address, reserve, round_up
from roundhouse.weights.packed_weights import PackedWeights
from roundhouse.weights.parameters import Embedding, LayerNorm, Linear, Norm, Vector
from roundhouse.weights.quantize import COLUMNS, GROUP, LANES

assert BLOCK_SIZE == LANES, "the attention kernel holds a block's tokens in one vector"

PARTIALS_PER_ROW = 4  # of the most rows in a step: enough to cut one sequence of 390,000 tokens by segment
_CONVOLVED = 512  # the most channels in one task


class Recorder:
    def __init__(self, plan: StagePlan, weights: PackedWeights, states: Mapping[str, NDArray[np.float32]]) -> None:
        """`states` are views with a row for each entry of the state cache."""
        self._plan, self._weights, self._states, self.graph = plan, weights, states, Graph(plan.rows)
        self._routes: Matrix | None = None  # within `experts`
        self._groups: Matrix | None = None
        self._tokens: Matrix | None = None
        self._adapter_entries = 0
        self._stored: dict[KVCache, tuple[Matrix, Matrix]] = {}  # last, in each
        self.caches: dict[KVCache, list[NDArray[Any]]] = {}
        self.adaptable: list[Linear] = []  # in the order of an adapter's table
        self.angles: dict[Rope, Matrix] = {}
        self.lookups: dict[Embedding, Matrix] = {}
        self.givens: dict[int, Matrix] = {}
        self.queries_per_kv_head: dict[bool, int] = {}  # by whether the layers have a window

    def rms_norm(self, x: Matrix, norm: Norm) -> Matrix:
        _check_sizes(norm.size)
        return self._map("rms_norm", x, span=norm.size, weight=self._weights.address(norm), scalar=norm.epsilon)

    def layer_norm(self, x: Matrix, norm: LayerNorm) -> Matrix:
        _check_sizes(x.width)
        return self._map("layer_norm", x, weight=self._weights.address(norm), scalar=norm.epsilon)

    def linear(self, x: Matrix, linear: Linear) -> Sequence[Matrix]:
        _check_sizes(x.width)
        groups, rounded, results = -(-x.width // GROUP), dict[object, Matrix](), list[Matrix]()
        for matrix, stored in self._weights.matrices(linear):
            operand = x
            if integers := stored.integers:
                self.graph.need_scratch(COLUMNS // LANES * groups * integers.unpacked.group_bytes // 4)
                if (form := (integers.rotated, integers.needs)) not in rounded:
                    ordered = self._tiled(x, *tiling) if (tiling := self._weights.tiling(matrix)) else x
                    rounded[form] = self.graph.interleaved(x, groups * GROUP_WORDS)
                    self.graph.add("quantize_int8", ordered, out=rounded[form], part=form[0], parts=form[1])
                operand = rounded[form]
            out = self._like(x, round_up(matrix.outputs, COLUMNS))
            fields: dict[str, Any] = {"weight": self._weights.address(matrix), "bias": self._weights.bias(matrix)}
            if matrix.experts:
                fields |= {"split": EXPERT_PANELS, "y": self._groups, "experts": matrix.experts}
                fields["expert_stride"] = self._weights.expert_stride(matrix)
            self.graph.add(f"linear_{stored.name}", operand, out=out, span=out.width, **fields)
            self._adapt(x, out, matrix, stored)
            results += self.split(out, [outputs for _, outputs in matrix.parts])
        return results

    def _adapt(self, x: Matrix, out: Matrix, matrix: Linear, stored: Format) -> None:
        if not x.picked:
            fields = {"part": self._adapter_entries, "parts": len(matrix.parts), "y": self._routes or 0}
            self.graph.add("lora", x, out=out, repeat=len(matrix.parts), **fields)
            self._adapter_entries += len(matrix.parts) * (matrix.experts or 1)
            self.adaptable.append(matrix)

    def _tiled(self, x: Matrix, together: int, size: int) -> Matrix:
        """The first of every so many heads, then each second, and so on."""
        out = self._like(x, x.width)
        for head, part in zip(
            self.split(x, [size] * together), self.split(out, [x.width // together] * together), strict=True
        ):
            self.graph.add("copy_heads", head, out=part, width=part.width, span=size, part=together * size)
        return out

    def experts(self, x: Matrix, logits: Matrix, routing: Routing, mlp: Callable[[Matrix], Matrix]) -> Matrix:
        """`kernels/experts.py` describes the lists."""
        graph, top_k = self.graph, routing.top_k
        graph.need_scratch(2 * round_up(logits.width, LANES))
        routes, (tokens, groups) = self._like(x, 3 * top_k), (graph.new(LANES, False, top_k) for _ in range(2))
        vectors = {"weight": self._address(routing.scales), "bias": self._address(routing.bias)}
        graph.add("route", logits, out=routes, span=top_k, part=routing.sigmoid, parts=routing.normalized, **vectors)
        graph.add("sort_routes", routes, out=tokens, y=groups, span=top_k, experts=logits.width)
        graph.add("gather", x, y=tokens, out=(gathered := graph.new(x.width, False, top_k)), top_k=top_k)
        self._routes, self._groups, self._tokens = routes, groups, tokens
        results = mlp(gathered)
        self._routes = self._groups = None
        return self._map("combine", x, y=routes, z=results, span=top_k)

    def split(self, x: Matrix, sizes: Sequence[int]) -> Sequence[Matrix]:
        starts = accumulate(sizes, initial=x.offset)
        return [replace(x, width=width, offset=start) for width, start in zip(sizes, starts, strict=False)]

    def split_heads(self, x: Matrix, sizes: Sequence[int]) -> Sequence[Matrix]:
        results = [self._like(x, x.width // sum(sizes) * size) for size in sizes]
        for first, out in zip(self.split(x, sizes), results, strict=True):
            self.graph.add("copy_heads", first, out=out, width=out.width, span=first.width, part=sum(sizes))
        return results

    def lookup(self, table: Embedding) -> Matrix:
        self.lookups[table] = self.graph.input(table.hidden_size)
        return self.lookups[table]

    def given(self, index: int, width: int) -> Matrix:
        self.givens[index] = self.graph.input(width)
        return self.givens[index]

    def clamp(self, x: Matrix, low: float, high: float) -> Matrix:
        return self._map("clamp", x, scalar=low, limit=high)

    def add(self, x: Matrix, y: Matrix) -> Matrix:
        return self._map("add", x, y=y)

    def multiply(self, x: Matrix, y: Matrix) -> Matrix:
        if y.width == x.width:
            return self._map("multiply", x, y=y)
        _check_sizes(span := x.width // y.width)
        return self._map("scale", x, y=y, span=span)

    def scale(self, x: Matrix, factor: float) -> Matrix:
        return x if factor == 1 else self._map("scale", x, scalar=factor, span=x.width)

    def soft_cap(self, x: Matrix, cap: float) -> Matrix:
        return self._map("soft_cap", x, limit=cap)

    def mix(self, x: Matrix, y: Matrix, amount: Matrix) -> Matrix:
        return self._map("mix", x, y=y, z=amount)

    def activate(self, x: Matrix, function: Activation) -> Matrix:
        return self._map(function, x)

    def swiglu(self, gate: Matrix, up: Matrix) -> Matrix:
        return self._map("swiglu", gate, y=up)

    def geglu(self, gate: Matrix, up: Matrix) -> Matrix:
        return self._map("geglu", gate, y=up)

    def clamped_swiglu(self, gate: Matrix, up: Matrix, alpha: float, limit: float) -> Matrix:
        return self._map("clamped_swiglu", gate, y=up, scalar=alpha, limit=limit)

    def rope(self, x: Matrix, rope: Rope) -> Matrix:
        if rope not in self.angles:
            self.angles[rope] = self.graph.input(rope.rotary_dim)
        return self._map("rope", x, y=self.angles[rope], span=rope.head_dim, part=rope.rotary_dim)

    def attend(self, query: Matrix, key: Matrix, value: Matrix, attention: Attention) -> Matrix:
        cache, group = attention.cache, attention.queries_per_kv_head
        if self.queries_per_kv_head.setdefault(bool(cache.window), group) != group:
            raise ModelError("The cpu back end needs the same number of queries for each kv head in like layers.")
        self._check_heads(cache.head_dim)
        dtype, words = "int16" if self._plan.int16_cache else "float32", self._plan.head_block_bytes(cache) // 4
        blocks = self._plan.cache_sizes.blocks_of(cache)
        if cache not in self.caches:
            self.caches[cache] = [
                reserve(math.prod(shape := (cache.num_kv_heads, blocks, words)), np.int32).reshape(shape)
                for _ in range(2)
            ]
        fields: dict[str, Any] = {
            "keys": address(self.caches[cache][0]),
            "values": address(self.caches[cache][1]),
            "head_stride": blocks * words,
            "part": words,
            "num_kv_heads": cache.num_kv_heads,
            "span": cache.head_dim,
            "window": cache.window or 2**30,
            "windowed": bool(cache.window),
        }
        if self._stored.get(cache) != (key, value):
            self._stored[cache] = key, value
            self.graph.add(f"store_{dtype}", key, y=value, **fields)
        partials = self.graph.new(attention.num_heads * (cache.head_dim + LANES), False, 0, PARTIALS_PER_ROW)
        fields |= {"scalar": attention.scale, "limit": attention.soft_cap or 0, "bias": self._address(attention.sinks)}
        fields["parts"] = 2**30 if attention.ahead is None else attention.ahead
        if table := attention.distances:
            fields |= {"weight": self._weights.address(table), "expert_stride": table.size // attention.num_heads}
        self.graph.add(f"attend_{dtype}", query, out=partials, repeat=cache.num_kv_heads, **fields)
        return self._map("merge_attention", replace(partials, width=query.width), **fields)

    def constant(self, vector: Vector) -> Matrix:
        return self.graph.fixed(self._weights.address(vector), vector.size)

    def shift(self, x: Matrix, name: str) -> Matrix:
        _check_sizes(x.width)
        return self._map("shift", x, **self._state(name))

    def recur(self, recurrence: Recurrence, *inputs: Matrix) -> Matrix:
        self._check_heads(recurrence.head_dim)
        fields = {"part": recurrence.version, "span": recurrence.head_dim, "repeat": recurrence.num_heads}
        fields |= {"weight": self._weights.address(recurrence.settings), **self._state(recurrence.name)}
        return self._map("recur", inputs[0], **fields, **dict(zip("yzwa", inputs[1:], strict=False)))

    def convolve(self, x: Matrix, convolution: Convolution) -> Matrix:
        _check_sizes(x.width)
        span, kernel = math.gcd(x.width, _CONVOLVED), convolution.kernel
        fields = {"span": span, "repeat": x.width // span, "parts": convolution.taps, **self._state(kernel.name)}
        return self._map("convolve", x, weight=self._weights.address(kernel), **fields)

    def delta_rule(
        self, rule: DeltaRule, query: Matrix, key: Matrix, value: Matrix, rate: Matrix, time_step: Matrix
    ) -> Matrix:
        self._check_heads(rule.key_dim, rule.value_dim)
        fields = {"span": rule.value_dim, "repeat": rule.value_heads, "part": rule.key_dim}
        fields |= {"num_kv_heads": rule.key_heads, "weight": self._weights.address(rule.settings)}
        fields |= self._state(rule.settings.name)
        return self._map("delta_rule", value, y=query, z=key, w=rate, a=time_step, **fields)

    def pick(self, x: Matrix) -> Matrix:
        return self._map("pick", replace(x, picked=True))

    def _state(self, name: str) -> dict[str, int]:
        part = self._states[name]
        return {"keys": address(part), "head_stride": part.strides[0] // 4}

    def _address(self, vector: Vector | None) -> int:
        return self._weights.address(vector) if vector else 0

    def _check_heads(self, *sizes: int) -> None:
        _check_sizes(*sizes)
        self.graph.need_scratch(attention_scratch(max(sizes)))  # a recurrence needs far less

    def _like(self, x: Matrix, width: int) -> Matrix:
        return self.graph.new(width, x.picked, x.top_k)

    def _map(self, kernel: str, x: Matrix, **fields: Any) -> Matrix:
        self.graph.add(kernel, x, out=(out := self._like(x, x.width)), **fields)
        return out


def _check_sizes(*sizes: int) -> None:
    """Elementwise kernels need none of this, since rows are padded."""
    for size in sizes:
        if size % LANES:
            raise ModelError(
                f"The cpu back end needs hidden, intermediate and head sizes that are multiples of {LANES}, "
                f"and this model has one of {size}. Use the strategy 'torch-cpu fp32'."
            )
