"""Imports a module's folder, and finds its class and its serving method by the marks that decorators leave."""

import ast
import importlib
import importlib.util
import inspect
import secrets
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from roundhouse.core.errors import ModelError
from roundhouse.engines import user_imports
from roundhouse.engines.user_code import loading

INFO, SERVING, RUNNABLE = "__roundhouse_module__", "__roundhouse_serving__", "__roundhouse_runnable__"


@dataclass(frozen=True)
class Serving:
    """With `batch`, that argument's lists are joined across requests whose other arguments are equal."""

    batch: str | None = None
    batch_size: int = 32
    batch_wait: float = 0.0


def find_class(folder: Path) -> Any:
    if not (folder / "module.py").is_file():
        raise ModelError(f"{folder} is not a folder with a module.py.")
    user_imports.provide()
    with loading("module.py", folder):
        code = _import(folder)
    found: list[Any] = [each for each in vars(code).values() if inspect.isclass(each) and INFO in vars(each)]
    found = [each for each in dict.fromkeys(found) if each.__module__ == code.__name__] or found
    if len(found) != 1:
        raise ModelError(f"module.py must have one class with @moduleinfo, but has {len(found)}.")
    found[0].directory = str(folder)
    return found[0]


def marked_method(kind: type, mark: str) -> tuple[str, Any]:
    """The nearest class that marks one decides, so a subclass may override the method without marking it again."""
    decorator = f"@{mark.strip('_').removeprefix('roundhouse_')}"
    for each in kind.__mro__:
        members = {name: getattr(member, "__func__", member) for name, member in vars(each).items()}
        marked = [
            (name, vars(member)[mark])
            for name, member in members.items()
            if inspect.isfunction(member) and mark in vars(member)
        ]
        if len(marked) > 1:
            raise ModelError(f"{each.__name__} has {len(marked)} methods with {decorator}; it can have one.")
        if marked:
            return marked[0]
    raise ModelError(f"{kind.__name__} has no method with {decorator}.")


def make(kind: Any, arguments: Mapping[str, Any]) -> Any:
    """PaddleHub's first modules take their arguments in `_initialize`."""
    instance = object.__new__(kind)
    legacy: Callable[..., None] | None = getattr(instance, "_initialize", None)
    if legacy and not _has_own_init(kind):
        legacy(**arguments)
    else:
        instance.__init__(**arguments)
    return instance


def _has_own_init(kind: type) -> bool:
    return any(
        "__init__" in vars(each) for each in kind.__mro__ if not each.__module__.startswith(("roundhouse.", "builtins"))
    )


def _import(folder: Path) -> ModuleType:
    """Its code may import its other files relatively, by their bare names, or under its folder's or its own name."""
    name = f"roundhouse_module_{secrets.token_hex(4)}"
    start = folder / "__init__.py"
    if start.is_file():
        spec = importlib.util.spec_from_file_location(name, start, submodule_search_locations=[str(folder)])
    else:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
    assert spec
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    for alias in {each.replace("-", "_") for each in (folder.name, *_declared_names(folder / "module.py"))}:
        if getattr(sys.modules.get(alias), "__name__", "").startswith("roundhouse_module_"):  # another version
            for earlier in [each for each in sys.modules if each.partition(".")[0] == alias]:
                del sys.modules[earlier]
        if alias.isidentifier() and alias not in sys.modules and not _is_installed(alias, folder):
            sys.modules[alias] = package
    sys.path.append(str(folder))
    if start.is_file() and spec.loader:
        spec.loader.exec_module(package)
    return importlib.import_module(f"{name}.module")


def _is_installed(name: str, folder: Path) -> bool:
    spec = importlib.util.find_spec(name)
    return bool(spec and spec.origin and not Path(spec.origin).is_relative_to(folder))


def _declared_names(path: Path) -> list[str]:
    calls = (node for node in ast.walk(ast.parse(path.read_bytes(), str(path))) if isinstance(node, ast.Call))
    given = [
        node
        for call in calls
        if ast.unparse(call.func).endswith("moduleinfo")
        for node in (*call.args[:1], *(each.value for each in call.keywords if each.arg == "name"))
    ]
    return [str(node.value) for node in given if isinstance(node, ast.Constant)]
