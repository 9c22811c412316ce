"""How the two sides of a split are doing, and ending one once that is clear."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from roundhouse.core.errors import InvalidRequest, fit_to_show
from roundhouse.core.examples import written
from roundhouse.evals import intervals
from roundhouse.pool.names.name import Name
from roundhouse.pool.names.trial import Side
from roundhouse.pool.pool import Pool
from roundhouse.store.traffic import Filter, Record
from roundhouse.traffic.recorder import Recorder

log = logging.getLogger(__name__)

_FEWEST = 10  # on each side
_FEEDBACK_ERROR, _ERRORS_ERROR = 0.05, 0.01  # the chance of ever finding a difference where there is none
_SECONDS = 1
_COMPARED = 500  # latest shadows


def decide(ratings: Sequence[Sequence[float]], sides: Sequence[Side]) -> tuple[bool | None, str]:
    """Whether the newer side, which is the second, is better; or None while that is not clear. And why."""
    if sides[1].errors and min(each.requests for each in sides) >= _FEWEST:
        old, new = ([1] * each.errors + [0] * (each.requests - each.errors) for each in sides)
        if intervals.lasting_change(new, old, _ERRORS_ERROR).low > 0:
            return (
                False,
                f"{sum(new) / len(new):.0%} of the new version's requests fail, against {sum(old) / len(old):.0%}",
            )
    if min(map(len, ratings)) < _FEWEST:
        return None, f"each side needs feedback from {_FEWEST} users"
    gain, low, high = (100 * each for each in intervals.lasting_change(ratings[1], ratings[0], _FEEDBACK_ERROR))
    why = f"the new version's feedback differs by {gain:+.0f} points ({low:+.0f} to {high:+.0f})"
    return True if low > 0 else False if high < 0 else None, why


class Splits:
    def __init__(self, pool: Pool, recorder: Recorder) -> None:
        self._pool, self._recorder = pool, recorder
        self._task = asyncio.create_task(self._watch())

    def close(self) -> None:
        self._task.cancel()

    async def report(self, name: Name) -> dict[str, Any]:
        """Feedback is counted from the split's start, and requests from that or from the server's."""
        if not (trial := name.trial) or not (record := name.record):
            raise InvalidRequest(f"{name.name} has no split. A swap with a split starts one.", "name")
        since, counts = name.serving[1].created, [trial.sides[each] for each in trial.versions]
        ratings = [
            await asyncio.to_thread(self._recorder.records.ratings, name.name, each, since) for each in trial.versions
        ]
        better, why = await asyncio.to_thread(decide, ratings, counts)
        found = {
            True: "The new version is clearly better",
            False: "The new version is clearly worse",
            None: "No difference is clear yet",
        }
        report = {"name": name.name, "weight": record.split, "shadow": record.shadow, "auto": record.auto}
        report |= {"better": better, "reason": why, "verdict": f"{found[better]}: {why}."}
        if record.shadow is not None:
            shadowed, _ = await self._recorder.page(Filter(name=name.name, since=since, only_shadowed=True), _COMPARED)
            report["verdict"] = _of_shadows(
                [each for each in shadowed if each.shadow and each.shadow["version"] == trial.versions[1]]
            )
        elif not name.settings.record:
            report["verdict"] = f"{report['verdict']} Feedback needs the setting record."
        return report | {"sides": list(map(_side, trial.versions, counts, ratings))}

    async def _watch(self) -> None:
        looked: dict[str, object] = {}
        while True:
            await asyncio.sleep(_SECONDS)
            for name in [each for each in self._pool.names.values() if each.record and each.record.auto]:
                if (trial := name.trial) and not name.changes:
                    state = trial, self._recorder.ratings[name.name], [each.errors for each in trial.sides.values()]
                    try:
                        if looked.get(name.name) != state:
                            await self._end_if_clear(name, trial.versions[1])
                            looked[name.name] = state
                    except Exception as error:
                        fit_to_show(error)

    async def _end_if_clear(self, name: Name, candidate: str) -> None:
        report = await self.report(name)
        if report["better"] is not None and name.record and name.record.auto:
            reason = f"{'promoted' if report['better'] else 'rolled back'} by itself: {report['reason']}"
            await self._pool.split(name.name, int(report["better"]), candidate, reason=reason)
            log.info("The split was %s", reason, extra={"model": name.name})


def _side(version: str, side: Side, ratings: Sequence[float]) -> dict[str, Any]:
    """Each estimate is a value and its 95% interval."""
    return {
        "version": version,
        "requests": side.requests,
        "errors": side.errors,
        "error_rate": intervals.proportion(side.errors / side.requests, side.requests) if side.requests else None,
        "median_seconds": intervals.median_of(side.seconds) if side.seconds else None,
        "ratings": len(ratings),
        "feedback": intervals.share(ratings) if ratings else None,
    }


def _of_shadows(records: Sequence[Record]) -> str:
    def is_same(record: Record, turn: dict[str, Any]) -> bool:
        plain = {key: value for key, value in turn.items() if key != "reasoning_content"}
        return bool(record.shadow) and written((record.shadow or {})["message"]).strip() == written(plain).strip()

    same = sum(is_same(each, each.body["choices"][0]["message"]) for each in records)
    mended = [is_same(each, each.correction) for each in records if each.correction]
    corrections = f", and to {sum(mended)} of the {len(mended)} corrected ones that of the correction" * bool(mended)
    return f"To {same} of the latest {len(records)} copies the new version gave the same answer{corrections}."
