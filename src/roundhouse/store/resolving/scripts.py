"""What makes up a version of a pipeline: its file, the code beside it that it imports, and the files that they name.

The code is only parsed here. The rest of its folder, which may be anyone's whole home, is left where it is.
"""

import ast
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import yaml

from roundhouse.core import limits
from roundhouse.core.errors import ModelError
from roundhouse.core.formats.paddle import CLIENT_CONFIG, files_of_model
from roundhouse.core.system.files import walk

_CONFIGS = (".yml", ".yaml", ".prototxt")


def files_of(script: Path) -> list[str]:
    """In a process of its own: in Python 3.11, `ast.parse` can break a parse in another thread, and in every
    version code that is nested deeply enough can crash it."""
    command = [sys.executable, "-P", "-m", __name__, str(script)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    if result.returncode:
        raise ModelError(f"{script} cannot be parsed: that ended with status {result.returncode}.")
    if isinstance(answer := json.loads(result.stdout), str):
        raise ModelError(answer)
    return list(answer)


def _find_files(script: Path) -> list[str]:
    folder, found, known = script.parent, [script], {script}
    for path in found:  # which grows
        for each in _named_by(path, folder) if path.suffix == ".py" else _models_of(path, folder):
            if each not in known and _is_file(each):
                found.append(each)
                known.add(each)
            if len(found) > limits.FOLDER_FILES:
                raise ModelError(f"{script} imports and names more than {limits.FOLDER_FILES} files.")
    return [path.relative_to(folder).as_posix() for path in found]


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a text that only looked like a file's name
        return False


def _inside(folder: Path, name: str) -> Path | None:
    path = folder / name
    return path if path.is_relative_to(folder) and ".." not in path.relative_to(folder).parts else None


def _named_by(path: Path, folder: Path) -> Iterator[Path]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return  # loading it says where
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each for alias in node.names for each in _modules(folder, alias.name))
        elif isinstance(node, ast.ImportFrom) and node.level <= len(path.relative_to(folder).parts):
            base = path.parents[node.level - 1] if node.level else folder
            yield from (each for alias in node.names for each in _modules(base, f"{node.module or ''}.{alias.name}"))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.endswith(_CONFIGS):
            if named := _inside(folder, node.value):
                yield named
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "Pipeline":
            yield from (each for word in node.keywords if word.arg == "files" for each in _listed(word.value, folder))


def _listed(node: ast.expr, folder: Path) -> Iterator[Path]:
    """What `Pipeline(files=[...])` names, without hidden files."""
    items = node.elts if isinstance(node, ast.List | ast.Tuple) else [None]
    for item in items:
        if not (isinstance(item, ast.Constant) and isinstance(item.value, str)):
            raise ModelError(f'Line {node.lineno}: write a pipeline\'s files as plain strings, as in files=["notes"].')
        named = _inside(folder, item.value)
        if not (named and os.path.exists(named)):
            raise ModelError(
                f"The pipeline's files name {item.value!r:.200}, which is not in the folder of its script."
            )
        yield named
        yield from walk(named, (".", "__pycache__")) if os.path.isdir(named) else ()


def _models_of(path: Path, folder: Path) -> Iterator[Path]:
    """The models that a config of Paddle Serving's names, so that a new one makes a new version."""
    if path.suffix not in (".yml", ".yaml"):
        return
    for client in filter(None, (_inside(folder, name) for name in _values_of("client_config", path))):
        yield from (client, client / CLIENT_CONFIG)
    for name in _values_of("model_config", path):
        if named := _inside(folder, name):
            yield from map(named.joinpath, files_of_model(os.listdir(named)) if os.path.isdir(named) else ())
            yield from (
                (each for pattern in ("*.onnx", "*.onnx?data") for each in named.glob(pattern))
                if os.path.isdir(named)
                else ()
            )
            yield from (Path(f"{named}{end}") for end in ("", "_data", ".data") if named.suffix == ".onnx")


def _values_of(key: str, path: Path) -> Iterator[str]:
    """At any depth. Each node is visited once, however many aliases it has."""
    try:
        with path.open("rb") as file:
            nodes = [yaml.compose(file.read(limits.CONFIG_BYTES), yaml.SafeLoader)]
    except (yaml.YAMLError, RecursionError):
        return  # loading it says where
    seen = set(nodes)
    for node in nodes:  # which grows
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [value for _, value in node.value]
            yield from (value.value for name, value in node.value if name.value == key and isinstance(value.value, str))
        nodes += [child for child in dict.fromkeys(children) if child not in seen]
        seen.update(children)


def _modules(base: Path, dotted: str) -> Iterator[Path]:
    for part in filter(None, dotted.split(".")):
        yield from (base / f"{part}.py", base / part / "__init__.py")
        base /= part


if __name__ == "__main__":
    try:
        print(json.dumps(_find_files(Path(sys.argv[1]))))
    except (ModelError, OSError) as error:
        print(json.dumps(str(error)))
