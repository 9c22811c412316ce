"""Runs a pipeline's file.

A version keeps its own copy of the code, but the code finds its data where its author left it. So the stored copies
are what is run, under the originals' paths and in the originals' folder.
"""

import contextlib
import importlib.machinery
import importlib.util
import json
import linecache
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roundhouse.core import environments
from roundhouse.core.errors import ModelError, RoundhouseError
from roundhouse.core.system import lifetime
from roundhouse.engines import user_imports
from roundhouse.engines.user_code import loading
from roundhouse.pipeline import graph
from roundhouse.pipeline.graph import Pipeline


class Served(BaseException):
    """Ends a script at the line at which it would have begun to serve for ever."""


@dataclass(frozen=True)
class Code:
    origin: str  # the file as its author named it
    folder: str  # where it and what it imports are stored
    packages: str | None = None  # the folder of its own dependencies


_current: Code | None = None


def is_loading() -> bool:
    return graph.declared is not None


def stored(path: str | os.PathLike[str]) -> Path:
    """The version's own copy of a file or folder, if it has one."""
    whole = Path(path).absolute()
    if _current and whole.is_relative_to(beside := Path(_current.origin).parent):
        copy = Path(_current.folder, whole.relative_to(beside))
        return copy if copy.exists() and copy != Path(_current.folder) else whole
    return whole


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> Any:
        """Tracebacks must show the lines that run, whatever the original has become. An entry with no time stays."""
        code = compile(source := stored(self.path).read_bytes(), self.path, "exec", dont_inherit=True)
        lines = [f"{line}\n" for line in importlib.util.decode_source(source).split("\n")]
        linecache.cache[self.path] = len(source), None, lines, self.path
        return code


class _Finder:
    def __init__(self, code: Code) -> None:
        self._code = code

    def find_spec(self, name: str, *_: object) -> Any:
        base = Path(*name.split("."))
        for relative in (base / "__init__.py", base.with_name(f"{base.name}.py")):
            if Path(self._code.folder, relative).is_file():
                original = str(Path(self._code.origin).parent / relative)
                return importlib.util.spec_from_file_location(name, original, loader=_Loader(name, original))
        return None


def load(code: Code) -> list[Pipeline]:
    global _current
    _current, origin, sys.dont_write_bytecode = code, Path(code.origin), True
    environments.activate(Path(code.packages) if code.packages else None)
    os.chdir(origin.parent if origin.parent.is_dir() else code.folder)
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _Finder(code))
    sys.path += [str(origin.parent), code.folder]
    user_imports.provide()
    sys.argv = [code.origin]
    # A script of Paddle's may build its graph only when it is the program.
    name = (
        "__main__"
        if re.search(rb"roundhouse\.compat|paddle_serving_server", stored(origin).read_bytes())
        else "roundhouse_pipeline"
    )
    spec = importlib.util.spec_from_file_location(name, origin, loader=(loader := _Loader(name, code.origin)))
    assert spec
    sys.modules[f"{name}.before"], sys.modules[name] = sys.modules["__main__"], importlib.util.module_from_spec(spec)
    graph.declared = found = list[Pipeline]()
    try:
        with loading(origin.name, origin.parent):
            with contextlib.suppress(Served):
                loader.exec_module(sys.modules[name])
            for each in found:
                each.describe()  # the file may have changed them since, and only now are all annotations defined
    finally:
        graph.declared = None
    if not found:
        raise ModelError(f'{origin.name} makes no pipeline. End it with: Pipeline("name", last_op)')
    if len({each.name for each in found}) < len(found):
        raise ModelError(f"{origin.name} makes two pipelines with one name.")
    return found


def choose(found: Sequence[Pipeline], name: object) -> Pipeline:
    matches = [each for each in found if name in (None, each.name)]
    if len(matches) != 1:
        raise ModelError(f"The file makes {', '.join(each.name for each in found)}. Name one with the option pipeline.")
    return matches[0]


def main() -> None:
    """Print what a file makes, or why it cannot, as JSON. So neither the command nor the server runs its code."""
    _, output = lifetime.take_standard_streams()
    try:
        code = Code(sys.argv[1], os.path.dirname(sys.argv[1]), *sys.argv[2:])
        answer: Any = {"pipelines": [each.describe() for each in load(code)]}
    except RoundhouseError as error:
        answer = {"error": error.message}
    with output:
        output.write(json.dumps(answer).encode())
    sys.stdout.flush()
    os._exit(0)  # whatever threads it has started
