"""How long a step of so many rows takes on this machine, learnt from the steps that run anyway."""

import math

_BEND = 3  # how sharply the one limit gives way to the other


class CostModel:
    """A step waits for the weights to be read, or for each row's arithmetic, whichever takes longer."""

    def __init__(self) -> None:
        self._reading, self._row, self._steps = 4e-6, 1e-6, 0  # what has never run looks worth a try
        self._faded = 1.0

    def seconds(self, rows: int) -> float:
        return self._faded * math.pow(self._reading**_BEND + (rows * self._row) ** _BEND, 1 / _BEND)

    def fade(self) -> None:
        """So that what once was too slow is tried again in time."""
        self._faded = max(0.25, self._faded * 0.999)

    def observe(self, rows: int, seconds: float) -> None:
        """Each of the two is corrected by its share in this step. One stalled step moves them only a little."""
        self._faded = 1.0
        expected, self._steps = self.seconds(rows), self._steps + 1
        error, share = max(seconds, 1e-7) / expected, (rows * self._row / expected) ** _BEND
        if self._steps == 1:
            self._reading, self._row = self._reading * error, self._row * error
            return
        error = min(max(error, 0.25), 2) ** max(0.1, 3 / (self._steps + 1))
        self._reading, self._row = self._reading * error ** (1 - share), self._row * error**share
