"""What each version is for. Only a loaded model says so, and that is kept for when it is not loaded."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from roundhouse.core.engine import INNER_TASKS
from roundhouse.core.errors import StorageError
from roundhouse.pool.names.name import Name
from roundhouse.pool.replicas.deployment import Deployment
from roundhouse.store.instance import Instance, Version

_UNKNOWN = dict.fromkeys(["tasks", "abilities", "input"])


class Traits:
    def __init__(self, instance: Instance, deployments: Mapping[str, Deployment], names: Mapping[str, Name]) -> None:
        self._instance, self._deployments, self._names = instance, deployments, names
        self._stored = instance.read_traits()  # by the id of the version's base

    def of(self, version: Version | None) -> Mapping[str, Any]:
        """Its `tasks`, its `abilities` and the schema of its `input`. All are None until it is first loaded."""
        if not version:
            return _UNKNOWN
        deployment = self._deployments.get(base := version.spec.base.version)
        if not (info := deployment.info if deployment else None):
            return self._stored.get(base, _UNKNOWN)
        tasks = [task for task in info.tasks if task not in INNER_TASKS]
        return {"tasks": tasks, "abilities": list(info.abilities), "input": info.details.get("input")}

    async def flush(self) -> None:
        """What cannot be written now is written the next time."""
        kept = (version for name in self._names.values() if name.record for version in name.record.kept)
        known = {each.spec.base.version: traits for each in kept if (traits := self.of(each)) is not _UNKNOWN}
        if known != self._stored:
            with suppress(StorageError):
                await self._instance.database.write(self._instance.write_traits, known)
                self._stored = known
