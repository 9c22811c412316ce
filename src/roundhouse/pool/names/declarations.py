"""What the command line or the config file says about a name.

It is stored with the name, and a start applies only what differs from it. So a restart undoes nothing.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from roundhouse.core.formats.file_names import DRAFT
from roundhouse.core.spec import ModelSpec
from roundhouse.pool.names.changes import Change
from roundhouse.pool.names.name import Name
from roundhouse.pool.settings import Settings
from roundhouse.store.resolving import sources


@dataclass(frozen=True)
class Declaration:
    model: Mapping[str, Any]  # the keys that say which model it is, as they were written
    files: str  # an id of the files that those gave
    draft: str | None
    draft_files: Mapping[str, str]
    options: Mapping[str, Any]
    settings: Mapping[str, Any]
    strategy: str | None  # the server's

    @classmethod
    def of(cls, change: Change, spec: ModelSpec, strategy: str | None) -> "Declaration":
        drafts = {name: digest for name, digest in spec.files.items() if name.startswith(DRAFT)}
        unresolved = cls(_model(change), _files(spec), _draft(change), drafts, {}, {}, None)
        return unresolved.updated(change, strategy)

    def updated(self, change: Change, strategy: str | None) -> "Declaration":
        """With a change's keys that name no files."""
        options = {key: value for key, value in (change.options or {}).items() if key not in sources.FILE_OPTIONS}
        return replace(self, options=options, settings=change.settings, strategy=strategy)

    def has_files_of(self, change: Change) -> bool:
        """Whether that is certain without storing them. A folder that is gone has not changed."""
        named = filter(None, (change.source, change.adapter, *map((change.options or {}).get, sources.FILE_OPTIONS)))
        same = (self.model, self.draft) == (_model(change), _draft(change))
        return same and not any(sources.can_change(str(each)) for each in named)

    def names_model_of(self, other: "Declaration") -> bool:
        return (self.model, self.files) == (other.model, other.files)

    def setting_edits(self, before: "Declaration | None") -> dict[str, Any]:
        """For `Settings.changed`."""
        old = before.settings if before else {}
        sampling = _edits(old.get("sampling", {}), self.settings.get("sampling", {}))
        return _edits(old, self.settings) | {"sampling": sampling}

    def edited(self, before: "Declaration", spec: ModelSpec) -> ModelSpec:
        """The version that serves, with the options that were edited."""
        options = {**(spec.options or {}), **_edits(before.options, self.options)}
        if before.draft_files != self.draft_files:
            spec = replace(spec, files=sources.without_draft(spec.files) | dict(self.draft_files))
        return replace(spec, options={key: value for key, value in options.items() if value is not None} or None)


def enforced(
    now: Declaration, before: Declaration | None, resolved: ModelSpec, name: Name
) -> tuple[Settings, ModelSpec]:
    """What a name has once every key that is declared holds, and every key that no longer is has its default.

    The spec is still to be given the settings.
    """
    edits = now.setting_edits(before)
    sampling = edits["sampling"] | dict(now.settings.get("sampling", {}))
    settings = name.settings.changed(edits | dict(now.settings) | {"sampling": sampling})
    spec = name.serving[0].spec if name.record else None
    if not spec or (_files(spec), spec.url, spec.command, spec.origin) != (
        now.files,
        resolved.url,
        resolved.command,
        resolved.origin,
    ):
        return settings, resolved
    options = {**(spec.options or {}), **dict.fromkeys(before.options if before else ()), **now.options}
    options = {key: value for key, value in options.items() if value is not None}
    return settings, replace(spec, files=resolved.files, options=options or None)


def read(stored: Mapping[str, Any] | None) -> Declaration | None:
    return Declaration(**stored) if stored and "earlier" not in stored else None


def recovered(stored: Mapping[str, Any] | None, now: Declaration, spec: ModelSpec) -> Declaration | None:
    """A migrated name lists the versions that its declaration may have made. If `spec` is one, it was this one."""
    if not stored or "earlier" not in stored:
        return None
    usual, given = asdict(Settings()), asdict(Settings().changed(now.settings))
    settings = {key: value for key, value in stored["settings"].items() if value != usual[key]}
    settings |= {key: value for key, value in now.settings.items() if stored["settings"].get(key) == given[key]}
    return replace(now, settings=settings, files=now.files if spec.version in stored["earlier"] else "")


def after_swap(stored: Mapping[str, Any] | None, change: Change, spec: ModelSpec) -> Mapping[str, Any] | None:
    """A swap to the declared source has taken up its new files, so they are no edit: a rollback from them stands."""
    declaration = read(stored)
    if declaration and declaration.model == _model(change):
        return asdict(replace(declaration, files=_files(spec)))
    return stored


def _model(change: Change) -> dict[str, Any]:
    files = {key: (change.options or {}).get(key) for key in sources.FILE_OPTIONS if key != "draft"}
    keys = {"source": change.source, "adapter": change.adapter, "engine": change.engine, "command": change.command}
    return {key: value for key, value in (keys | files).items() if value is not None}


def _draft(change: Change) -> str | None:
    return (change.options or {}).get("draft")


def _files(spec: ModelSpec) -> str:
    return ModelSpec(spec.engine, sources.without_draft(spec.files), adapter=spec.adapter).version


def _edits(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """A key that is gone is None."""
    return {key: new.get(key) for key in {**old, **new} if old.get(key) != new.get(key)}
