"""Brings names to what the config file declares, or only says how they differ from that."""

import asyncio
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from roundhouse.core.errors import fit_to_show
from roundhouse.pool.names.changes import Change
from roundhouse.pool.names.name import Name, settings_of
from roundhouse.pool.pool import Pool
from roundhouse.pool.settings import Settings
from roundhouse.store import garbage
from roundhouse.store.files.holds import Hold
from roundhouse.store.instance import NameRecord
from roundhouse.store.resolving import sources

Keys = dict[str, Any]


async def apply(pool: Pool, changes: Mapping[str, Change], *, dry_run: bool) -> list[dict[str, Any]]:
    """For each name: its `changes`, with each key's value before and after; or its `error`."""

    async def apply_one(model: str, change: Change) -> dict[str, Any]:
        name = pool.names.get(model) or Name(model, None, 0)
        before = _keys(name.record)
        try:
            if not dry_run:
                await pool.change(model, change)
            after = await _foreseen(pool, name, change) if dry_run else _keys(pool.names[model].record)
        except Exception as error:
            return {"name": model, "changes": {}, "error": fit_to_show(error).message}
        keys = (key for key in before | after if before.get(key) != after.get(key))
        return {"name": model, "changes": {key: [before.get(key), after.get(key)] for key in keys}, "error": None}

    enforced = {model: replace(each, enforced=True, reason="apply") for model, each in changes.items()}
    return await asyncio.gather(*map(apply_one, enforced, enforced.values()))


async def _foreseen(pool: Pool, name: Name, change: Change) -> Keys:
    """Nothing is downloaded for it, so the version of another source stays unknown."""
    if (before := _keys(name.record)).get("source") is None or not _is_stored(name, change):
        settings = _of_settings(name.settings.changed(change.settings))
        named = {"source": change.source, "adapter": change.adapter, "command": change.command, "version": None}
        return before | settings | {f"options.{key}": each for key, each in (change.options or {}).items()} | named
    try:
        with Hold(pool.instance.database) as hold:
            return _keys(await pool.declared_record(hold, name, change))
    finally:  # the files of a folder that was edited
        await asyncio.to_thread(garbage.discard, hold.database, hold.digests)


def _is_stored(name: Name, change: Change) -> bool:
    """Whether one of its versions came from the same places, and no option names a further download."""
    named = ((change.options or {}).get(key) for key in sources.FILE_OPTIONS)
    declared = (name.record.declared if name.record else None) or {}
    known = {declared.get("draft"), *map(str, declared.get("model", {}).values())}
    if any(each and sources.is_hub_id(each) and each not in known for each in named):
        return False
    kept = [(each.source, each.adapter) for each in name.record.kept] if name.record else []
    return (change.source, change.adapter) in kept or {change.source, change.adapter} <= {*known, None}


def _keys(record: NameRecord | None) -> Keys:
    keys = _of_settings(settings_of(record))
    if record:
        version = record.serving[0]
        keys |= {f"options.{key}": value for key, value in (version.spec.options or {}).items()}
        keys |= {"source": version.source, "adapter": version.adapter, "command": version.spec.command}
        keys |= {"version": version.spec.version, "split": record.split}
    return keys


def _of_settings(settings: Settings) -> Keys:
    keys = {key: value for key, value in asdict(settings).items() if key != "sampling"}
    return keys | {f"sampling.{key}": value for key, value in settings.sampling.items()}
