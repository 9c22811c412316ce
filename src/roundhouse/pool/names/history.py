"""A name's record after a swap, a rollback or a prune. Only a limit or a prune ever makes it forget a version."""

import time
from collections.abc import Sequence
from dataclasses import replace

from roundhouse.core import limits
from roundhouse.core.spec import ModelSpec
from roundhouse.pool.names.changes import Change
from roundhouse.pool.settings import Settings
from roundhouse.store.instance import Entry, NameRecord, Version


def with_version(record: NameRecord | None, version: Version, split: float | None) -> NameRecord:
    """Once `version` serves. It takes the place of one that was only on trial."""
    record = record or NameRecord((), {})
    settled = record.versions if record.split is None else record.versions[:-1]
    if settled and settled[-1].spec == version.spec:
        return _with_versions(record, settled, None)
    return _with_versions(record, (*settled, version), split if settled else None)


def on_trial(record: NameRecord | None, version: Version, change: Change) -> NameRecord:
    """With the split or the shadow that the change asks for."""
    record = with_version(record, version, 0 if change.shadow else None if change.split == 1 else change.split)
    shadow = (1 if change.split is None else change.split) if change.shadow else None
    return record if record.split is None else replace(record, shadow=shadow, auto=change.auto)


def entry_for(old: NameRecord | None, new: NameRecord | None, key: str | None, reason: str) -> Entry | None:
    """If who answers has changed."""
    if not new or (
        old and (old.split, [each.spec for each in old.serving]) == (new.split, [each.spec for each in new.serving])
    ):
        return None
    version = new.versions[-1]
    return Entry(int(time.time()), version.spec.version, new.split, version.source, version.adapter, key, reason)


def rolled_back(record: NameRecord, target: Version) -> NameRecord:
    """The settings that are part of a version go back with it."""
    spec, last = target.spec, record.versions[-1].spec
    changes: dict[str, object] = {"kv_cache": spec.kv_cache, "labels": spec.labels, "gpus": spec.gpus}
    if spec.strategy != last.strategy:
        changes["strategy"] = spec.strategy
    record = replace(record, settings=Settings(**record.settings).changed(changes).stored)
    places = [index for index, each in enumerate(record.versions) if each.spec == spec]
    return (
        _with_versions(record, record.versions[: places[-1] + 1], None)
        if places
        else with_version(record, target, None)
    )


def with_chosen_strategy(record: NameRecord, spec: ModelSpec, strategy: str) -> NameRecord:
    """For a version that names none, unless it has one recorded."""
    versions = (
        replace(each, chosen_strategy=strategy) if each.spec == spec and not each.chosen_strategy else each
        for each in record.versions
    )
    return replace(record, versions=tuple(versions))


def trimmed(record: NameRecord, keep: int) -> NameRecord:
    return replace(
        record, versions=record.versions[-len(record.serving) - keep :], undone=record.undone[-keep:] if keep else ()
    )


def _with_versions(record: NameRecord, versions: Sequence[Version], split: float | None) -> NameRecord:
    """Those that are not among them any more are undone."""
    staying = {each.spec.version for each in versions}
    leaving = (*record.undone, *reversed(record.versions))
    undone = {each.spec.version: each for each in leaving if each.spec.version not in staying}
    return replace(
        record,
        versions=tuple(versions[-limits.HISTORY - 1 :]),
        undone=tuple(undone.values())[-limits.HISTORY :],
        split=split,
        shadow=None,
        auto=False,
    )
