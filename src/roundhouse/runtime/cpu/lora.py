"""An adapter's matrices as panels, with the table through which the kernels find them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from roundhouse.runtime.cpu import structs
from roundhouse.weights import bfloat16
from roundhouse.weights.lora import Lora
from roundhouse.weights.memory_map import address, reserve, round_up
from roundhouse.weights.parameters import Linear
from roundhouse.weights.quantize import LANES


class PackedAdapter:
    """Beside integer weights it is `narrow`, in bfloat16: finer than the base, and half as much to read."""

    def __init__(self, lora: Lora, linears: Sequence[Linear], *, narrow: bool) -> None:
        dtype = bfloat16.BFLOAT16 if narrow else np.dtype(np.float32)
        self._values = reserve(
            sum(
                round_up(lora[name].rank, LANES) * linear.inputs + round_up(outputs, LANES) * lora[name].rank
                for linear in linears
                for name, outputs in linear.all_parts()
                if name in lora
            ),
            dtype,
        )
        self.size, self._filled = self._values.nbytes, 0
        entries = []
        for linear in linears:
            column = 0
            for name, outputs in linear.all_parts():
                if name in lora:
                    down, up = lora[name].down(), lora[name].up()
                    entries.append((len(down), self._pack(down), self._pack(up), column, outputs, narrow))
                else:
                    entries.append((0, 0, 0, 0, 0, False))
                column = (column + outputs) % linear.outputs
        self.table = np.array(entries, structs.FACTORS)

    def _pack(self, matrix: NDArray[np.float32]) -> int:
        if padding := -len(matrix) % LANES:
            matrix = np.vstack([matrix, np.zeros((padding, matrix.shape[1]), np.float32)])
        target = self._values[self._filled : self._filled + matrix.size]
        self._filled += matrix.size
        panels = bfloat16.narrow(matrix, target.dtype).reshape(-1, LANES, matrix.shape[1]).transpose(0, 2, 1)
        target.reshape(panels.shape)[:] = panels
        return address(target)
