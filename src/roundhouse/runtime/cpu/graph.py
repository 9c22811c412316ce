"""Records an architecture's operations once, so that a step costs one native call instead of one for each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import ModelError
from roundhouse.runtime.batch import BLOCK_SIZE
from roundhouse.runtime.cpu import structs
from roundhouse.runtime.ops import Attention, Function, Recurrence
from roundhouse.runtime.rope import Rope
from roundhouse.weights import formats
from roundhouse.weights.formats import COLUMNS, INT4_GROUP, INT4_GROUP_WORDS, INT8_GROUP, LANES
from roundhouse.weights.memory_map import address, reserve, round_up
from roundhouse.weights.packed_file import PackedWeights
from roundhouse.weights.parameters import LayerNorm, Linear, Norm, Vector

assert BLOCK_SIZE == LANES, "the attention kernel holds a block's tokens in one vector"


@dataclass(frozen=True)
class Matrix:
    """Some columns of a buffer that has no memory yet."""

    buffer: int
    width: int
    picked: bool
    offset: int = 0


class Graph:
    """`Ops` that only takes notes. After `finish`, `ops` is what the kernels replay."""

    def __init__(
        self,
        weights: PackedWeights,
        rows: int,
        blocks: int,
        kv_dtype: np.dtype[Any],
        states: Mapping[str, NDArray[np.float32]] | None = None,
    ) -> None:
        """`states` are views with a row for each slot."""
        self._states, self._fixed = states or {}, dict[int, int]()
        self._weights, self._rows, self._blocks, self._kv_dtype = weights, rows, blocks, kv_dtype
        self._notes: list[dict[str, Any]] = []
        self._strides: list[int] = []
        self._inputs: list[Matrix] = []
        self._memory: dict[int, NDArray[np.float32]] = {}
        self._caches: dict[int, list[NDArray[Any]]] = {}
        self.adaptable: list[Linear] = []  # in the order of an adapter's table
        self.angles: dict[Rope, Matrix] = {}
        self.ops = np.zeros(0, structs.OP)

    def input(self, width: int) -> Matrix:
        """A matrix that Python fills before each step."""
        self._inputs.append(self._new(width, picked=False))
        return self._inputs[-1]

    def norm(self, x: Matrix, norm: Norm) -> Matrix:
        return self._map(structs.NORM, x, span=norm.size, weight=self._weights.address(norm), scalar=norm.epsilon)

    def layer_norm(self, x: Matrix, norm: LayerNorm, plus: Matrix | None = None) -> Matrix:
        fields = {"weight": self._weights.address(norm), "scalar": norm.epsilon}
        return self._map(structs.LAYER_NORM, x, y=plus or 0, **fields)

    def gelu(self, x: Matrix) -> Matrix:
        return self._map(structs.GELU, x)

    def linear(self, x: Matrix, linear: Linear) -> Sequence[Matrix]:
        storage, columns = self._weights.storage(linear), round_up(linear.outputs, COLUMNS)
        operand = x
        if storage in (formats.INT8, formats.INT4):
            words = LANES + round_up(x.width, INT8_GROUP) // 2
            if storage == formats.INT4:
                words = round_up(x.width, INT4_GROUP) // INT4_GROUP * INT4_GROUP_WORDS
            operand = replace(self._new(words, x.picked), width=x.width)
            self._note(structs.QUANTIZE, x, out=operand, storage=storage)
        out = self._new(columns, x.picked)
        weight, bias = self._weights.address(linear), self._weights.bias(linear)
        self._note(structs.LINEAR, operand, out=out, span=columns, storage=storage, weight=weight, bias=bias)
        if not (x.picked or linear.exact):
            self._note(
                structs.LORA, x, out=out, part=sum(len(each.parts) for each in self.adaptable), parts=len(linear.parts)
            )
            self.adaptable.append(linear)
        return self.split(out, [outputs for _, outputs in linear.parts])

    def split(self, x: Matrix, widths: Sequence[int]) -> Sequence[Matrix]:
        starts = accumulate(widths, initial=x.offset)
        return [replace(x, width=width, offset=start) for width, start in zip(widths, starts, strict=False)]

    def add(self, x: Matrix, y: Matrix) -> Matrix:
        return self._map(structs.ADD, x, y=y)

    def swiglu(self, gate: Matrix, up: Matrix) -> Matrix:
        return self._map(structs.SWIGLU, gate, y=up)

    def geglu(self, gate: Matrix, up: Matrix) -> Matrix:
        return self._map(structs.GEGLU, gate, y=up)

    def rope(self, x: Matrix, rope: Rope) -> Matrix:
        if rope not in self.angles:
            self.angles[rope] = self.input(rope.width)
        return self._map(structs.ROPE, x, y=self.angles[rope], span=rope.head_dim, part=rope.width)

    def attend(self, query: Matrix, key: Matrix, value: Matrix, attention: Attention) -> Matrix:
        head_stride = self._blocks * BLOCK_SIZE * attention.head_dim
        if attention.layer not in self._caches:
            self._caches[attention.layer] = [
                reserve(attention.num_kv_heads * head_stride, self._kv_dtype) for _ in range(2)
            ]
        keys, values = self._caches[attention.layer]
        cache = {
            "keys": address(keys),
            "values": address(values),
            "storage": formats.FLOAT32 if self._kv_dtype == np.float32 else formats.FLOAT16,
            "head_stride": head_stride,
            "num_kv_heads": attention.num_kv_heads,
            "span": attention.head_dim,
        }
        self._note(structs.STORE, key, y=value, **cache)
        return self._map(structs.ATTEND, query, window=attention.window or 2**30, scalar=attention.scale, **cache)

    def constant(self, vector: Vector) -> Matrix:
        """A buffer that is the packed weights themselves, with no step from row to row."""
        self._strides.append(0)
        self._fixed[len(self._strides) - 1] = self._weights.address(vector)
        return Matrix(len(self._strides) - 1, vector.size, False)

    def apply(self, x: Matrix, function: Function) -> Matrix:
        return self._map(structs.APPLY, x, part=get_args(Function).index(function))

    def multiply(self, x: Matrix, y: Matrix) -> Matrix:
        return self._map(structs.BLEND, x, y=y)

    def mix(self, x: Matrix, y: Matrix, amount: Matrix) -> Matrix:
        return self._map(structs.BLEND, x, y=y, z=amount)

    def shift(self, x: Matrix, name: str) -> Matrix:
        return self._map(structs.SHIFT, x, **self._state(name))

    def recur(self, recurrence: Recurrence, *inputs: Matrix) -> Matrix:
        fields = {"part": recurrence.version, "span": recurrence.head_dim, **self._state(recurrence.name)}
        others = dict(zip("yzwa", inputs[1:], strict=False))
        return self._map(
            structs.RECUR, inputs[0], weight=self._weights.address(recurrence.settings), **fields, **others
        )

    def _state(self, name: str) -> dict[str, int]:
        part = self._states[name]
        return {"keys": address(part), "head_stride": part.strides[0] // 4}

    def pick(self, x: Matrix) -> Matrix:
        return self._map(structs.PICK, replace(x, picked=True))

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
            both = first["kind"] in structs.ROW_BY_ROW and op["kind"] in structs.ROW_BY_ROW
            first = first if both and op["picked"] == first["picked"] else op
            first["chain"] += 1

    def view(self, matrix: Matrix) -> NDArray[np.float32]:
        return self._memory[matrix.buffer].reshape(self._rows, -1)[:, matrix.offset : matrix.offset + matrix.width]

    def _new(self, width: int, picked: bool) -> Matrix:
        # An odd number of cache lines, so that a tile's rows do not compete for one set of the cache.
        self._strides.append((round_up(width, LANES) // LANES | 1) * LANES)
        return Matrix(len(self._strides) - 1, width, picked)

    def _map(self, kind: int, x: Matrix, **fields: Any) -> Matrix:
        out = self._new(x.width, x.picked)
        self._note(kind, x, out=out, **fields)
        return out

    def _note(self, kind: int, x: Matrix, **fields: Any) -> None:
        for size in (x.width, fields.get("span", 0)):
            if size % LANES:
                raise ModelError(
                    f"The cpu back end needs hidden, intermediate and head sizes that are multiples of {LANES}, "
                    f"and this model has one of {size}. Use the strategy 'torch-cpu fp32'."
                )
        self._notes.append({"kind": kind, "x": x, "width": x.width, "picked": x.picked, **fields})
