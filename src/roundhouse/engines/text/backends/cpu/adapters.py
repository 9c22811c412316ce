"""An adapter's matrices as panels, with the table through which the kernels find them."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from roundhouse.engines.text.backends.cpu import records
from roundhouse.engines.text.backends.cpu.memory import address, reserve, round_up
from roundhouse.engines.text.backends.cpu.records import LANES
from roundhouse.engines.text.lora import Lora
from roundhouse.engines.text.ops import Linear


class PackedAdapter:
    """Beside int8 weights it is `narrow`, in bfloat16: finer than the base, and half as much to read at each step."""

    def __init__(self, lora: Lora, linears: Sequence[Linear], *, narrow: bool) -> None:
        dtype, storage = (ml_dtypes.bfloat16, records.BFLOAT16) if narrow else (np.float32, records.FLOAT32)
        used = [lora[name] for linear in linears for name, _ in linear.parts if name in lora]
        matrices = [matrix for factors in used for matrix in (factors.down, factors.up)]
        self._values = reserve(sum(round_up(len(each), LANES) * each.shape[1] for each in matrices), dtype)
        self.size, self._filled = self._values.nbytes, 0
        entries = []
        for linear in linears:
            column = 0
            for name, outputs in linear.parts:
                if name in lora:
                    down, up = lora[name].down, lora[name].up
                    entries.append((len(down), self._pack(down), self._pack(up), column, outputs, storage))
                else:
                    entries.append((0, 0, 0, 0, 0, 0))
                column += outputs
        self.table = np.array(entries, records.FACTORS)

    def _pack(self, matrix: NDArray[np.float32]) -> int:
        if padding := -len(matrix) % LANES:
            matrix = np.vstack([matrix, np.zeros((padding, matrix.shape[1]), np.float32)])
        target = self._values[self._filled : self._filled + matrix.size]
        self._filled += matrix.size
        panels = matrix.astype(target.dtype, copy=False).reshape(-1, LANES, matrix.shape[1]).transpose(0, 2, 1)
        bits = f"u{target.itemsize}"  # NumPy moves its own types several times faster
        target.view(bits).reshape(panels.shape)[:] = panels.view(bits)
        return address(target)
