"""How long a step of so many rows takes on this machine, learnt from the steps that run anyway."""

import math

_BEND = 3  # how sharply the one limit gives way to the other
_FEW = 8  # rows
_FORGETTING = 0.999  # of a correction, at each step


class CostModel:
    """A step waits for the weights to be read, or for each row's arithmetic, whichever takes longer.

    A few rows can cost more than that says, such as when each reads other experts. So they have corrections too.
    """

    def __init__(self) -> None:
        self._reading, self._row, self._steps = 4e-6, 1e-6, 0  # what has never run looks worth a try
        self._faded, self._corrections = 1.0, [1.0] * _FEW

    def seconds(self, rows: int) -> float:
        return self._faded * self._correction(rows) * self._smooth(rows)

    def _correction(self, rows: int) -> float:
        return max(self._corrections[:rows], default=1) if rows <= _FEW else 1

    def _smooth(self, rows: int) -> float:
        return math.pow(self._reading**_BEND + (rows * self._row) ** _BEND, 1 / _BEND)

    def fade(self) -> None:
        """So that what once was too slow is tried again in time."""
        self._faded = max(0.25, self._faded * 0.999)

    def observe(self, rows: int, seconds: float) -> None:
        """Each of the two is corrected by its share in this step. One stalled step moves them only a little."""
        self._faded = 1.0
        expected, self._steps = self.seconds(rows), self._steps + 1
        error, share = max(seconds, 1e-7) / expected, (rows * self._row / self._smooth(rows)) ** _BEND
        if self._steps == 1:
            self._reading, self._row = self._reading * error, self._row * error
            return
        error = min(max(error, 0.25), 2) ** max(0.1, 3 / (self._steps + 1))
        self._reading, self._row = self._reading * error ** (1 - share), self._row * error**share
        self._corrections = [each**_FORGETTING for each in self._corrections]
        if 1 < rows <= _FEW:
            self._corrections[rows - 1] = self._correction(rows) * error
