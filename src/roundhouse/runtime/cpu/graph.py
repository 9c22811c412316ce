"""Records an architecture's operations once, so that a step costs one native call instead of one for each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import ModelError
from roundhouse.runtime.cache import BLOCK_SIZE, KVCache
from roundhouse.runtime.cpu import structs
from roundhouse.runtime.cpu.kernel_table import KERNELS, ROWS
from roundhouse.runtime.ops import Activation, Attention, Recurrence
from roundhouse.runtime.rope import Rope
from roundhouse.runtime.stage import StagePlan
from roundhouse.weights.memory_map import address, reserve, round_up
from roundhouse.weights.packed_weights import PackedWeights
from roundhouse.weights.parameters import LayerNorm, Linear, Norm, Vector
from roundhouse.weights.quantize import COLUMNS, INT4_GROUP, INT4_GROUP_WORDS, INT8_GROUP, LANES

assert BLOCK_SIZE == LANES, "the attention kernel holds a block's tokens in one vector"

_NUMBERS = {name: number for number, name in enumerate(KERNELS)}
_QUANTIZED_WORDS = {  # that a row of so many values takes, as `kernels/rowwise.py` writes it
    "int16": lambda values: LANES + round_up(values, INT8_GROUP) // 2,
    "int8": lambda values: round_up(values, INT4_GROUP) // INT4_GROUP * INT4_GROUP_WORDS,
}


@dataclass(frozen=True)
class Matrix:
    """Some columns of a buffer that has no memory yet."""

    buffer: int
    width: int
    picked: bool
    offset: int = 0


class Graph:
    """`Ops` that only takes notes. After `finish`, `ops` is what the kernels run."""

    def __init__(self, plan: StagePlan, weights: PackedWeights, states: Mapping[str, NDArray[np.float32]]) -> None:
        """`states` are views with a row for each entry of the state cache."""
        self._plan, self._weights, self._states, self._rows = plan, weights, states, plan.rows
        self._notes: list[dict[str, Any]] = []
        self._strides: list[int] = []
        self._inputs: list[Matrix] = []
        self._fixed: dict[int, int] = {}  # the addresses of buffers that are weights
        self._memory: dict[int, NDArray[np.float32]] = {}
        self._caches: dict[KVCache, list[NDArray[Any]]] = {}
        self.adaptable: list[Linear] = []  # in the order of an adapter's table
        self.angles: dict[Rope, Matrix] = {}
        self.caching_ops = 0  # through the last that writes a cache
        self.head_dim = 0  # the largest
        self.queries_per_kv_head = 0
        self.ops = np.zeros(0, structs.OP)

    def __len__(self) -> int:
        return len(self._notes)

    def input(self, width: int) -> Matrix:
        """A matrix that Python fills before each step."""
        self._inputs.append(self._new(width, picked=False))
        return self._inputs[-1]

    def rms_norm(self, x: Matrix, norm: Norm) -> Matrix:
        return self._map("rms_norm", x, span=norm.size, weight=self._weights.address(norm), scalar=norm.epsilon)

    def layer_norm(self, x: Matrix, norm: LayerNorm) -> Matrix:
        return self._map("layer_norm", x, weight=self._weights.address(norm), scalar=norm.epsilon)

    def linear(self, x: Matrix, linear: Linear) -> Sequence[Matrix]:
        operands, results = {"float32": x}, list[Matrix]()
        for matrix, stored in self._weights.matrices(linear):
            if (rounding := stored.activations) not in operands:
                operands[rounding] = replace(self._new(_QUANTIZED_WORDS[rounding](x.width), x.picked), width=x.width)
                self._note(f"quantize_{rounding}", x, out=operands[rounding])
            out = self._new(round_up(matrix.outputs, COLUMNS), x.picked)
            weight, bias = self._weights.address(matrix), self._weights.bias(matrix)
            self._note(f"linear_{stored.name}", operands[rounding], out=out, span=out.width, weight=weight, bias=bias)
            if not (x.picked or matrix.exact):
                before, parts = sum(len(each.parts) for each in self.adaptable), len(matrix.parts)
                self._note("lora", x, out=out, part=before, parts=parts, repeat=parts)
                self.adaptable.append(matrix)
            results += self.split(out, [outputs for _, outputs in matrix.parts])
        return results

    def split(self, x: Matrix, sizes: Sequence[int]) -> Sequence[Matrix]:
        starts = accumulate(sizes, initial=x.offset)
        return [replace(x, width=width, offset=start) for width, start in zip(sizes, starts, strict=False)]

    def add(self, x: Matrix, y: Matrix) -> Matrix:
        return self._map("add", x, y=y)

    def multiply(self, x: Matrix, y: Matrix) -> Matrix:
        return self._map("multiply", x, y=y)

    def mix(self, x: Matrix, y: Matrix, amount: Matrix) -> Matrix:
        return self._map("mix", x, y=y, z=amount)

    def activate(self, x: Matrix, function: Activation) -> Matrix:
        return self._map(function, x)

    def swiglu(self, gate: Matrix, up: Matrix) -> Matrix:
        return self._map("swiglu", gate, y=up)

    def geglu(self, gate: Matrix, up: Matrix) -> Matrix:
        return self._map("geglu", gate, y=up)

    def rope(self, x: Matrix, rope: Rope) -> Matrix:
        if rope not in self.angles:
            self.angles[rope] = self.input(rope.rotary_dim)
        return self._map("rope", x, y=self.angles[rope], span=rope.head_dim, part=rope.rotary_dim)

    def attend(self, query: Matrix, key: Matrix, value: Matrix, attention: Attention) -> Matrix:
        cache, dtype = attention.cache, f"float{8 * self._plan.kv_element}"
        if self.queries_per_kv_head not in (0, attention.queries_per_kv_head):
            raise ModelError("The cpu back end needs the same number of queries for each kv head in every layer.")
        self.queries_per_kv_head, self.head_dim = attention.queries_per_kv_head, max(self.head_dim, cache.head_dim)
        head_stride = self._plan.cache_sizes.blocks_of(cache) * BLOCK_SIZE * cache.head_dim
        if cache not in self._caches:
            self._caches[cache] = [reserve(cache.num_kv_heads * head_stride, dtype) for _ in range(2)]
        keys, values = self._caches[cache]
        fields = {
            "keys": address(keys),
            "values": address(values),
            "head_stride": head_stride,
            "num_kv_heads": cache.num_kv_heads,
            "span": cache.head_dim,
            "window": cache.window or 2**30,
            "windowed": bool(cache.window),
        }
        self._note(f"store_{dtype}", key, y=value, **fields)
        return self._map(f"attend_{dtype}", query, scalar=attention.scale, repeat=cache.num_kv_heads, **fields)

    def constant(self, vector: Vector) -> Matrix:
        """A buffer that is the packed weights themselves, with no step from row to row."""
        self._strides.append(0)
        self._fixed[len(self._strides) - 1] = self._weights.address(vector)
        return Matrix(len(self._strides) - 1, vector.size, False)

    def shift(self, x: Matrix, name: str) -> Matrix:
        return self._map("shift", x, **self._state(name))

    def recur(self, recurrence: Recurrence, *inputs: Matrix) -> Matrix:
        fields = {"part": recurrence.version, "span": recurrence.head_dim, "repeat": recurrence.num_heads}
        fields |= {"weight": self._weights.address(recurrence.settings), **self._state(recurrence.name)}
        return self._map("recur", inputs[0], **fields, **dict(zip("yzwa", inputs[1:], strict=False)))

    def _state(self, name: str) -> dict[str, int]:
        part = self._states[name]
        return {"keys": address(part), "head_stride": part.strides[0] // 4}

    def pick(self, x: Matrix) -> Matrix:
        return self._map("pick", replace(x, picked=True))

    def finish(self, *results: Matrix) -> None:
        """Give each buffer memory, reusing that of buffers whose last reader has run, so that it stays in cache."""
        for note in self._notes:
            note |= {
                name: self._fixed[each.buffer]
                for name, each in note.items()
                if isinstance(each, Matrix) and each.buffer in self._fixed
            }
        operands = [[value for value in note.values() if isinstance(value, Matrix)] for note in self._notes]
        last_use = {matrix.buffer: index for index, matrices in enumerate(operands) for matrix in matrices}
        spare: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)

        def allocate(buffer: int) -> None:
            if buffer not in self._memory:
                stride = self._strides[buffer]
                self._memory[buffer] = (
                    spare[stride].pop() if spare[stride] else reserve(self._rows * stride, np.float32)
                )

        for matrix in (*self._inputs, *results):
            allocate(matrix.buffer)
            last_use[matrix.buffer] = len(self._notes)
        self.ops = np.zeros(len(self._notes), structs.OP)
        for index, (op, note) in enumerate(zip(self.ops, self._notes, strict=True)):
            for name, value in note.items():
                if isinstance(value, Matrix):
                    allocate(value.buffer)
                    op[name] = address(self._memory[value.buffer]) + 4 * value.offset
                    op[f"{name}_stride"] = self._strides[value.buffer]
                else:
                    op[name] = value
            for buffer in {matrix.buffer for matrix in operands[index] if last_use[matrix.buffer] == index}:
                spare[self._strides[buffer]].append(self._memory[buffer])
        self._chain()

    def _chain(self) -> None:
        """Neighbouring ops that keep to their row need no barrier between them, and find that row in the cache."""
        first = self.ops[0]
        for op in self.ops:
            both = first["split"] == ROWS and op["split"] == ROWS
            first = first if both and op["picked"] == first["picked"] else op
            first["chain"] += 1

    def view(self, matrix: Matrix) -> NDArray[np.float32]:
        return self._memory[matrix.buffer].reshape(self._rows, -1)[:, matrix.offset : matrix.offset + matrix.width]

    def _new(self, width: int, picked: bool) -> Matrix:
        # An odd number of cache lines, so that a tile's rows do not compete for one set of the cache.
        self._strides.append((round_up(width, LANES) // LANES | 1) * LANES)
        return Matrix(len(self._strides) - 1, width, picked)

    def _map(self, kernel: str, x: Matrix, **fields: Any) -> Matrix:
        out = self._new(x.width, x.picked)
        self._note(kernel, x, out=out, **fields)
        return out

    def _note(self, kernel: str, x: Matrix, **fields: Any) -> None:
        for size in (x.width, fields.get("span", 0)):
            if size % LANES:
                raise ModelError(
                    f"The cpu back end needs hidden, intermediate and head sizes that are multiples of {LANES}, "
                    f"and this model has one of {size}. Use the strategy 'torch-cpu fp32'."
                )
        named = {"kernel": _NUMBERS[kernel], "split": KERNELS[kernel].split, "repeat": 1}
        self._notes.append({**named, "x": x, "width": x.width, "picked": x.picked, **fields})
        if KERNELS[kernel].writes_cache:
            self.caching_ops = len(self._notes)
