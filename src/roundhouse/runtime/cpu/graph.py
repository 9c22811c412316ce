"""A list of kernels to run, and the buffers between them, so that a step costs one native call."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundhouse.runtime.cpu import structs
from roundhouse.runtime.cpu.kernel_table import KERNELS, ROWS
from roundhouse.weights.memory_map import address, reserve, round_up
from roundhouse.weights.quantize import LANES


@dataclass(frozen=True)
class Matrix:
    """Some columns of a buffer that has no memory yet."""

    buffer: int
    width: int
    picked: bool
    top_k: int = 0  # if it has a row for each of a token's chosen experts; those rows are sorted by expert
    offset: int = 0


class Graph:
    """After `finish`, `ops` is what the kernels run."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._notes: list[dict[str, Any]] = []
        self._shapes: list[tuple[int, int]] = []  # each buffer's stride, and its rows for each token
        self._inputs: list[Matrix] = []
        self._fixed: dict[int, int] = {}  # the addresses of buffers that are weights
        self._memory: dict[int, NDArray[np.float32]] = {}
        self.caching_ops = 0  # through the last that writes a cache
        self.cuts: list[int] = []
        self.scratch = 0  # the most words that a task needs for itself
        self.ops = np.zeros(0, structs.OP)

    def __len__(self) -> int:
        return len(self._notes)

    @property
    def kernels(self) -> set[str]:
        return {note["kernel"] for note in self._notes if "cut" not in note}

    def need_scratch(self, words: int) -> None:
        self.scratch = max(self.scratch, words)

    def new(self, width: int, picked: bool, top_k: int, rows_per_token: int = 1) -> Matrix:
        # An odd number of cache lines, so that a tile's rows do not compete for one set of the cache.
        self._shapes.append(((round_up(width, LANES) // LANES | 1) * LANES, top_k or rows_per_token))
        return Matrix(len(self._shapes) - 1, width, picked, top_k)

    def interleaved(self, like: Matrix, words: int) -> Matrix:
        """Its rows are not each in one piece. Chained ops could not share its memory with a matrix whose rows are."""
        self._shapes.append((words | 1, like.top_k or 1))  # no other stride is odd
        return replace(like, buffer=len(self._shapes) - 1, offset=0)

    def input(self, width: int) -> Matrix:
        """A matrix that Python fills before each step."""
        self._inputs.append(self.new(width, False, 0))
        return self._inputs[-1]

    def fixed(self, where: int, width: int) -> Matrix:
        """A buffer that is the packed weights themselves, with no step from row to row."""
        self._shapes.append((0, 0))
        self._fixed[len(self._shapes) - 1] = where
        return Matrix(len(self._shapes) - 1, width, False)

    def add(self, kernel: str, x: Matrix, **fields: Any) -> None:
        named = {"kernel": kernel, "split": KERNELS[kernel].split, "repeat": 1}
        self._notes.append({**named, "x": x, "width": x.width, "picked": x.picked, "top_k": x.top_k, **fields})
        if KERNELS[kernel].writes_cache:
            self.caching_ops = len(self._notes)

    def cut(self) -> None:
        """A run may begin with the next op, which `cuts` then has the number of."""
        self._notes.append({"cut": True})

    def prune(self, *results: Matrix) -> None:
        """Drop the ops whose `out` nothing reads."""
        needed, kept = {each.buffer for each in results}, []
        for note in reversed(self._notes):
            if "out" not in note or note["out"].buffer in needed:
                needed.update(each.buffer for each in note.values() if isinstance(each, Matrix))
                kept.append(note)
        self._notes = kept[::-1]

    @property
    def size(self) -> int:
        """Once finished: the bytes of its buffers, when a step has the most rows."""
        return sum({id(each): each.nbytes for each in self._memory.values()}.values())

    def finish(self, addresses: Mapping[str, int], *results: Matrix) -> None:
        """Give each buffer memory, reusing that of buffers whose last reader has run, so that it stays in cache."""
        places = [index for index, note in enumerate(self._notes) if "cut" in note]
        self.cuts = [place - earlier for earlier, place in enumerate(places)]
        self._notes = [note for note in self._notes if "cut" not in note]
        for note in self._notes:
            note["kernel"] = addresses[note["kernel"]]
            note |= {
                name: self._fixed[each.buffer]
                for name, each in note.items()
                if isinstance(each, Matrix) and each.buffer in self._fixed
            }
        operands = [[value for value in note.values() if isinstance(value, Matrix)] for note in self._notes]
        last_use = {matrix.buffer: index for index, matrices in enumerate(operands) for matrix in matrices}
        spare: defaultdict[tuple[int, int], list[NDArray[np.float32]]] = defaultdict(list)

        def allocate(buffer: int) -> None:
            if buffer not in self._memory:
                shape = self._shapes[buffer]
                size = self._rows * shape[0] * shape[1]
                self._memory[buffer] = spare[shape].pop() if spare[shape] else reserve(size, np.float32)

        for matrix in (*self._inputs, *results):
            allocate(matrix.buffer)
            last_use[matrix.buffer] = len(self._notes)
        self.ops = np.zeros(len(self._notes), structs.OP)
        for index, (op, note) in enumerate(zip(self.ops, self._notes, strict=True)):
            for name, value in note.items():
                if isinstance(value, Matrix):
                    allocate(value.buffer)
                    op[name] = address(self._memory[value.buffer]) + 4 * value.offset
                    op[f"{name}_stride"] = self._shapes[value.buffer][0]
                else:
                    op[name] = value
            for buffer in {matrix.buffer for matrix in operands[index] if last_use[matrix.buffer] == index}:
                spare[self._shapes[buffer]].append(self._memory[buffer])
        self._chain()

    def _chain(self) -> None:
        """Neighbouring ops that keep to their row need no barrier between them, and find that row in the cache."""
        first = self.ops[0]
        for index, op in enumerate(self.ops):
            both = first["split"] == ROWS and op["split"] == ROWS and index not in self.cuts
            first = first if both and all(op[name] == first[name] for name in ("picked", "top_k")) else op
            first["chain"] += 1

    def view(self, matrix: Matrix) -> NDArray[np.float32]:
        return self._memory[matrix.buffer].reshape(self._rows, -1)[:, matrix.offset : matrix.offset + matrix.width]
