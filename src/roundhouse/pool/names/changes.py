"""What a name is asked to become, and the version that this makes."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from roundhouse.core.behaviour import Behaviour
from roundhouse.core.calls.progress import reporting
from roundhouse.core.checks import check_text
from roundhouse.core.engine import Report
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.events import Progress
from roundhouse.core.spec import CODE_ENGINES, ModelSpec
from roundhouse.store.files.holds import Hold
from roundhouse.store.instance import Version
from roundhouse.store.resolving import sources

Expected = str | list[str] | None
"""A version that the name serves, on either side of a split; or all that it serves, the one on trial last."""

_TAKEN_BY = {"template": ("text", "transformers", "gguf"), "context": ("text", "transformers", "gguf", "encoder")}


@dataclass(frozen=True)
class Change:
    """Without a source, the name keeps its weights."""

    source: str | None = None
    adapter: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    split: float | None = None
    shadow: bool = False  # the new version gets only copies, of the `split`'s share or else of all
    auto: bool = False  # the split ends by itself
    refresh: bool = False  # ask the hub for newer files
    load: bool = True  # otherwise a name that is not loaded is only recorded
    base: ModelSpec | None = None  # the source's files, if they are known: a source may have changed since
    declared: bool = False  # it comes from the command line or the config file, so only what was edited there applies
    engine: str | None = None  # instead of the one that the source's files call for
    options: Mapping[str, Any] | None = None  # None keeps the last version's, if that is of the same model
    command: Sequence[str] | None = None  # starts a server, for which `source` is only a label
    stored: Mapping[str, sources.Files] = field(default_factory=dict)  # by a source or adapter that is only a label
    expect: Expected = None  # what the name must serve when the change's turn comes
    tasks: Sequence[str] = ()  # of which the new version must do one
    reason: str | None = None  # for the name's history, if it is no plain swap or setting
    made_for: str | None = None  # the pipeline that brings it
    enforced: bool = False  # what is `declared` also undoes what was since changed by hand


async def store_version(hold: Hold, change: Change, show: Callable[[Progress | None], None]) -> Version:
    """Store a change's files. Unless the change has a `base`, the version has no placement yet."""
    if change.command:
        spec = ModelSpec("external", {}, options=change.options or None, command=change.command)
        return Version(spec, change.source or "", None, int(time.time()))
    options, found = dict(change.options or {}), list[sources.Resolved]()
    beside = {name: options.pop(name, None) for name in sources.FILE_OPTIONS}
    for name, source in beside.items():
        check_text(f"options.{name}", "" if source is None else source)

    def work(report: Report) -> None:
        known = {**change.stored, **({change.source or "": dict(change.base.files)} if change.base else {})}
        asked = {"refresh": change.refresh, "known": known, "engine": change.engine, **beside}
        found.append(sources.resolve(hold, change.source or "", change.adapter, report, **asked))

    try:
        async with contextlib.aclosing(reporting(work)) as progress:
            async for each in progress:
                show(each)
    finally:
        show(None)
    [stored] = found
    base = change.base or ModelSpec(
        stored.engine, stored.files, options=options or None, url=stored.url, origin=stored.origin
    )
    return Version(replace(base, adapter=stored.adapter), stored.source, stored.adapter_source, int(time.time()))


def behaving(spec: ModelSpec, wanted: Behaviour) -> ModelSpec:
    for key, engines in _TAKEN_BY.items():
        if getattr(wanted, key) and spec.engine not in engines:
            raise InvalidRequest(f"The {spec.engine} engine takes no {key}. Clear it, with '{key}=' or a null.", key)
    return replace(spec, **wanted.behaviour)


def revised(spec: ModelSpec, last: ModelSpec, is_loaded: Callable[[ModelSpec], bool]) -> ModelSpec:
    """Code may read data that is no part of its version. So a swap to code that is loaded makes a new revision."""
    if spec.engine in CODE_ENGINES:
        spec = last if replace(last, revision=None) == spec else spec
        while is_loaded(spec):
            spec = replace(spec, revision=(spec.revision or 0) + 1)
    return spec


def is_same_model(one: Version, other: Version) -> bool:
    """Whether they differ at most in their revision or adapter, so that the options of one suit the other."""
    files = [sources.without_draft(each.spec.files) for each in (one, other)]
    same_source = sources.model_of(one.source) == sources.model_of(other.source)
    return one.spec.engine == other.spec.engine and (same_source or (bool(files[0]) and files[0] == files[1]))
