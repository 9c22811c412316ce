"""`Ops` that record their kernels as the serving ones do, and remember how to record their gradients after them.

Only the gradients of the adapter, and of the matrices that depend on it, are computed: the base is frozen.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from roundhouse.runtime.architecture import Layer
from roundhouse.runtime.cpu.graph import Matrix
from roundhouse.runtime.cpu.recorder import Recorder
from roundhouse.runtime.cpu.structs import GROUP_WORDS, PACK_QUERIES, TURNED, TURNED_OUTPUTS
from roundhouse.runtime.cpu.training.gradients import Gradients
from roundhouse.runtime.cpu.training.trained_adapter import Factor, TrainedAdapter
from roundhouse.runtime.ops import Attention, Routing
from roundhouse.runtime.stage import StagePlan
from roundhouse.weights.formats import Format
from roundhouse.weights.memory_map import address, round_up
from roundhouse.weights.packed_weights import PackedWeights
from roundhouse.weights.parameters import Linear
from roundhouse.weights.quantize import GROUP, LANES, NARROW_STARTS, RUN

Rule = Callable[[Matrix], None]  # from the gradient of an operation's result


class Tape(Recorder):
    def __init__(self, plan: StagePlan, weights: PackedWeights, adapter: TrainedAdapter) -> None:
        super().__init__(plan, weights, {})
        self._adapter, self.gradients = adapter, Gradients(self.graph)
        self._steps: list[Callable[[], None]] = []
        self._tracked: set[int] = set()  # the buffers that depend on the adapter
        self.backward_angles: dict[Matrix, Matrix] = {}  # with their sines negated

    def track(self, x: Matrix) -> None:
        self._tracked.add(x.buffer)

    def backward(self) -> None:
        """Record the gradients of all that was recorded, from those that `gradients` has been given."""
        while self._steps:
            self._steps.pop()()

    def recomputed(self, layer: Layer, xs: Sequence[Matrix]) -> Sequence[Matrix]:
        """The layer's results, with nothing kept of how they came about: its backward pass runs it again first."""
        count, results = len(self._steps), layer.forward(self, xs)

        def again() -> None:
            for old, new in zip(results, layer.forward(self, xs), strict=True):
                self.gradients.move(old, new)

        self._steps[count:] = [again]
        return results

    def _remember(self, out: Matrix, rule: Rule, *inputs: Matrix) -> None:
        """Without `inputs`, it has gradients of its own to compute."""

        def step() -> None:
            if given := self.gradients.take(out):
                rule(given)

        if not inputs or any(map(self._needs_gradient, inputs)):
            self.track(out)
            self._steps.append(step)

    def _needs_gradient(self, x: Matrix) -> bool:
        return x.buffer in self._tracked

    def _give(self, x: Matrix, share: Matrix) -> None:
        if self._needs_gradient(x):
            self.gradients.give(x, share)

    def _plain(self, kernel: str, x: Matrix, **fields: Any) -> Matrix:
        return super()._map(kernel, x, **fields)

    def pick(self, x: Matrix) -> Matrix:
        """The head is given only rows that have a label."""
        return x

    # The operations that keep to their row

    def _map(self, kernel: str, x: Matrix, **fields: Any) -> Matrix:
        out = self._plain(kernel, x, **fields)
        if kernel != "combine":  # which `experts` sees to
            rule = partial(_ROW_RULES[kernel], self, x=x, out=out, fields=fields)
            self._remember(out, rule, x, *(each for each in fields.values() if isinstance(each, Matrix)))
        return out

    def _add(self, given: Matrix, x: Matrix, out: Matrix, fields: dict[str, Any]) -> None:
        self._give(x, given)
        self._give(fields["y"], given)

    def _scale(self, given: Matrix, x: Matrix, out: Matrix, fields: dict[str, Any]) -> None:
        assert "y" not in fields or not self._needs_gradient(fields["y"]), "only the hybrids scale by what they compute"
        self._give(x, self._plain("scale", given, **fields))

    def _rope(self, given: Matrix, x: Matrix, out: Matrix, fields: dict[str, Any]) -> None:
        if (angles := fields["y"]) not in self.backward_angles:
            self.backward_angles[angles] = self.graph.input(angles.width)
        self._give(x, self._plain("rope", given, **fields | {"y": self.backward_angles[angles]}))

    def _rms_norm(self, given: Matrix, x: Matrix, out: Matrix, fields: dict[str, Any]) -> None:
        self._give(x, self._plain("rms_norm_backward", x, z=given, **fields))

    def _soft_cap(self, given: Matrix, x: Matrix, out: Matrix, fields: dict[str, Any]) -> None:
        self._give(x, self._plain("soft_cap_backward", out, z=given, **fields))

    def _gate(self, given: Matrix, x: Matrix, out: Matrix, fields: dict[str, Any], kernel: str) -> None:
        self.graph.add(f"{kernel}_backward", x, z=given, out=(both := self._like(x, 2 * x.width)), **fields)
        for each, share in zip((x, fields["y"]), self.split(both, [x.width] * 2), strict=True):
            self._give(each, share)

    # Products

    def _adapt(self, x: Matrix, out: Matrix, matrix: Linear, stored: Format) -> None:
        adapter, groups, widths, adapted = self._adapter, self._groups, [each for _, each in matrix.parts], []
        for index, ((name, _), part) in enumerate(zip(matrix.parts, self.split(out, widths), strict=True)):
            if name in adapter.factors:
                down, up = adapter.factors[name]
                self._from_rank(narrow := self._to_rank(x, down), up, part)
                adapted.append((index, narrow, down, up))

        def rule(given: Matrix) -> None:
            share = self._transposed(given, matrix, stored, groups) if self._needs_gradient(x) else None
            for index, narrow, down, up in adapted:
                back = self._to_rank(part := self.split(given, widths)[index], up)
                for factor, wide, other in ((up, part, narrow), (down, x, back)):
                    fields = {"keys": address(factor.gradient), "part": factor.stride, "span": adapter.rank}
                    self.graph.add("factor_gradient", wide, y=other, repeat=factor.tasks, **fields)
                if share:
                    self._from_rank(back, down, share)
            if share:
                self._give(x, share)

        self._remember(replace(out, width=matrix.outputs), rule, *() if adapted else [x])

    def _to_rank(self, x: Matrix, factor: Factor) -> Matrix:
        adapter = self._adapter
        fields = {"weight": address(factor.transposed), "span": adapter.padded_rank, "scalar": adapter.scale}
        self.graph.add("to_rank", x, out=(out := self._like(x, adapter.rank)), **fields)
        return out

    def _from_rank(self, x: Matrix, factor: Factor, out: Matrix) -> None:
        self.graph.add("from_rank", x, out=out, weight=address(factor.values), span=out.width, part=factor.stride)

    def _transposed(self, given: Matrix, matrix: Linear, stored: Format, groups: Matrix | None) -> Matrix:
        assert not self._weights.tiling(matrix), "only the hybrids have such matrices"
        graph, out = self.graph, self._like(given, round_up(matrix.inputs, GROUP))
        graph.need_scratch(GROUP * RUN + 2 * TURNED_OUTPUTS // GROUP * TURNED.group_bytes // 4)
        if stored.integers:
            rounded = graph.interleaved(given, -(-given.width // GROUP) * GROUP_WORDS)
            graph.add("quantize_int8", given, out=rounded, parts=NARROW_STARTS)
            given = rounded
        fields: dict[str, Any] = {
            "weight": self._weights.address(matrix),
            "span": matrix.inputs,
            "part": out.width // RUN,
        }
        if matrix.experts:
            fields |= {"y": groups, "experts": matrix.experts, "expert_stride": self._weights.expert_stride(matrix)}
        graph.add(f"transposed_{stored.name}", given, out=out, repeat=fields["part"] * (matrix.experts or 1), **fields)
        if stored.integers and stored.integers.rotated:
            graph.add("rotate", out, out=out)
        return replace(out, width=matrix.inputs)

    def experts(self, x: Matrix, logits: Matrix, routing: Routing, mlp: Callable[[Matrix], Matrix]) -> Matrix:
        assert not routing.sigmoid, "only the hybrids route so"
        inner: dict[str, Any] = {}

        def of_gathered(given: Matrix) -> None:
            self._give(x, self._plain("gather_backward", x, y=inner["routes"], z=given, span=routing.top_k))

        def watched(gathered: Matrix) -> Matrix:
            self._remember(gathered, of_gathered, x)
            inner.update(routes=self._routes, tokens=self._tokens, results=(results := mlp(gathered)))
            return results

        def of_sum(given: Matrix) -> None:
            routes, results = inner["routes"], inner["results"]
            fields = {"y": routes, "z": given, "w": results, "span": routing.top_k, "part": given.width}
            self._give(logits, self._plain("route_backward", logits, parts=routing.normalized, **fields))
            share = self._like(results, given.width)
            self.graph.add("combine_backward", given, y=routes, z=inner["tokens"], out=share, top_k=routing.top_k)
            self._give(results, share)

        out = super().experts(x, logits, routing, watched)
        self._remember(out, of_sum, x, logits)
        return out

    def attend(self, query: Matrix, key: Matrix, value: Matrix, attention: Attention) -> Matrix:
        graph, cache, heads = self.graph, attention.cache, attention.num_heads
        self._check_heads(cache.head_dim)
        graph.need_scratch(3 * PACK_QUERIES * (self._plan.rows + 4 * LANES))
        fields: dict[str, Any] = {"span": cache.head_dim, "parts": attention.queries_per_kv_head, "repeat": heads}
        fields |= {"scalar": attention.scale, "limit": attention.soft_cap or 0, "bias": self._address(attention.sinks)}
        fields["window"] = cache.window or 2**30
        out = self._plain("attend_pack", query, y=value, z=self._panels(key), **fields)

        def rule(given: Matrix) -> None:
            shares, panels = self._like(query, 3 * query.width), {"z": self._panels(key), "w": self._panels(value)}
            graph.add("attend_pack_backward", query, y=key, a=given, out=shares, **panels, **fields)
            of_query, of_others = self.split(shares, [query.width, 2 * query.width])
            summed = self._like(key, 2 * key.width)
            graph.add("sum_heads", of_others, out=summed, span=cache.head_dim, parts=attention.queries_per_kv_head)
            for each, share in zip((query, key, value), (of_query, *self.split(summed, [key.width] * 2)), strict=True):
                self._give(each, share)

        self._remember(out, rule, query, key, value)
        return out

    def _panels(self, x: Matrix) -> Matrix:
        return self._plain("to_panels", x, repeat=self._plan.rows // LANES)


_ROW_RULES: dict[str, Callable[..., None]] = {
    "add": Tape._add,
    "scale": Tape._scale,
    "rope": Tape._rope,
    "rms_norm": Tape._rms_norm,
    "soft_cap": Tape._soft_cap,
    **{name: partial(Tape._gate, kernel=name) for name in ("swiglu", "geglu", "clamped_swiglu")},
}
