"""All that a server does with its traffic."""

from roundhouse.pool.pool import Pool
from roundhouse.traffic.recorder import Recorder
from roundhouse.traffic.shadows import Shadows
from roundhouse.traffic.splits import Splits


class Traffic:
    def __init__(self, pool: Pool) -> None:
        self.recorder = Recorder(pool)
        self.shadows, self.splits = Shadows(pool, self.recorder), Splits(pool, self.recorder)

    async def close(self) -> None:
        self.splits.close()
        await self.shadows.close()
        await self.recorder.close()
