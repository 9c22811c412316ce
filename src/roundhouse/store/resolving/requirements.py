"""What a module or a pipeline depends on, resolved to exact versions."""

import hashlib
import re
import sys
import sysconfig
import tempfile
from collections.abc import Collection, Iterable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from roundhouse.core import limits
from roundhouse.core.engine import Report
from roundhouse.core.environments import uv
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Progress
from roundhouse.core.formats.text import read_text
from roundhouse.core.system.files import replacing
from roundhouse.store.home import Home
from roundhouse.store.resolving.model_files import all_files

FILE = "requirements.txt"

_INLINE = re.compile(rb"(?m)^# /// script\r?\n(?:#(?: .*|\r)?\n)+?# ///\r?$")  # PEP 723
_INCLUDED = re.compile(r"(?m)^\s*(?:-[rc]\s*|--(?:requirement|constraint)[ =]+)(\S+)")
_INDEXES = re.compile(r"(?m)^\s*-[if]|index-url|find-links|tool\.uv\.index")
# Code is run by this very server, which also answers to Paddle's names, whatever a package index has by any of them.
_OURS = ("roundhouse", "roundhouse-server", "paddlehub", "paddle-serving-server", "paddle-serving-server-gpu")
_OLD_PYTHON = sys.version_info < (3, 13)
_NUMPY = "numpy<2" if _OLD_PYTHON else "numpy<2.3"  # which still has `fromstring`, as Paddle's examples need
_PADDLE = "paddlepaddle>=2.6.2,<3" if _OLD_PYTHON else "paddlepaddle"  # version 3 has dropped the ops with a lod
_IMPLIED = {  # by a module that Paddle's users import without ever listing it
    "paddle_serving_app": ("paddle-serving-app", "opencv-python-headless"),
    "cv2": ("opencv-python-headless",),
    "paddle": (_PADDLE, "setuptools"),
}
_UNPINNED = "opencv-python; python_version < '0'\nsentencepiece\n"  # paddle-serving-app's pins are for Python 3.9


def locked(home: Home, script: Path, report: Report, *, refresh: bool = False) -> Path | None:
    """A file with the resolved list, if there are any packages. It stays the same until what is asked changes."""
    with script.open("rb") as file:
        inline = _INLINE.search(code := file.read(limits.CONFIG_BYTES).removeprefix(b"\xef\xbb\xbf"))
    beside = script.absolute().with_name(FILE)
    source = script.absolute() if inline else beside if beside.is_file() else None
    asked = inline[0].decode(errors="replace") if inline else _with_included(source) if source else ""
    implied = _implied(script, code, asked) if re.search(rb"(?m)^\s*(from|import) paddle(hub|_serving)", code) else []
    return _locked(home, source, asked, implied, report, refresh)


def for_paddle_model(home: Home, files: Collection[str], report: Report, refresh: bool) -> Path | None:
    """The server's own Paddle, if it has one. Otherwise one that reads this format."""
    is_new = any(name.endswith(".json") for name in files)
    wanted = ["paddlepaddle>=3", "setuptools"] if is_new else [*_IMPLIED["paddle"], _NUMPY]
    return None if find_spec("paddle") else _locked(home, None, "", wanted, report, refresh)


def _implied(script: Path, code: bytes, asked: str) -> list[str]:
    for name in all_files(script.parent) if script.name == "module.py" else ():
        code += b"\n" + (script.parent / name).read_bytes() if name.endswith(".py") else b""
    lines = re.findall(rb"(?m)^\s*(?:from +(\w+)|import +([\w., ]+))", code)
    imported = {name.decode() for line in lines for name in re.findall(rb"(?<![\w.])\w+", b" ".join(line))}
    wanted = [each for name in _IMPLIED if name in imported and not find_spec(name) for each in _IMPLIED[name]]
    wanted += [_NUMPY] * bool(wanted or b".fromstring(" in code)
    listed = asked.lower().replace("_", "-")
    if "paddle-serving-app" not in listed + "".join(wanted):
        listed = listed.replace("opencv", "opencv-python-headless")  # any build of it will do
    return [each for each in dict.fromkeys(wanted) if re.split("[<>]", each)[0] not in listed]


def _locked(home: Home, source: Path | None, asked: str, more: list[str], report: Report, refresh: bool) -> Path | None:
    if not (source or more):
        return None
    key = repr((asked, more, source and str(source.parent), sys.implementation.cache_tag, sysconfig.get_platform()))
    lock = home.cache / "requirements" / f"{hashlib.sha256(key.encode()).hexdigest()}.txt"
    if refresh or not lock.exists():
        text = _resolved(source, asked, more, report)
        with replacing(lock) as file:
            file.write(text.encode())
    return lock if lock.stat().st_size else None


def _with_included(path: Path) -> str:
    paths, texts = [path.resolve()], []
    for each in paths:  # which grows
        texts.append(read_text(each))
        named = ((each.parent / name).resolve() for name in _INCLUDED.findall(texts[-1]))
        paths += [other for other in dict.fromkeys(named) if other.is_file() and other not in paths]
    return "\n".join(texts)


def _resolved(given: Path | None, asked: str, more: list[str], report: Report) -> str:
    """Indexes are written down only if the list names some: the machine's own may have a password in their address."""
    with tempfile.TemporaryDirectory() as scratch:

        def written(name: str, lines: Iterable[str]) -> str:
            Path(scratch, name).write_text("".join(f"{line}\n" for line in lines))
            return f"{scratch}/{name}"

        # uv prefers the versions that its output has already. So what is left open stays as the server has it.
        output = Path(written("resolved.txt", (f"{name}=={version}" for name, version in _own_versions().items())))
        source = given or Path(written(FILE, ()))
        arguments = ["compile", source.name, *([written("implied.txt", more)] if more else ()), "-o", str(output)]
        arguments += ["--excludes", written("ours.txt", _OURS), "--no-header", "--no-annotate"]
        arguments += ["--cache-dir", f"{scratch}/cache"]
        arguments += ["--emit-index-url", "--emit-find-links"] * bool(_INDEXES.search(asked))
        if re.search("(?i)paddle.serving.app", asked + "".join(more)):
            arguments += ["--overrides", written("unpinned.txt", [_UNPINNED])]
        uv(arguments, source.parent, lambda _: report(Progress("Resolving its packages", 0, 0)), "resolved")
        lines = [line for line in output.read_text("utf-8").splitlines() if line.strip() and line[0] != "#"]
    lines = ["--no-index"] * bool(re.search(r"(?m)^\s*--no-index", asked)) + lines  # which uv does not write down
    for line in lines:
        path = line.rpartition(" @ ")[2].removeprefix("file://").partition(" ;")[0]
        if line.startswith("-e ") or (source.parent / path).is_dir():
            raise ModelError(
                f"{source.name} asks for {line!r:.200}, a folder, which can change unseen. Name a wheel that is built "
                "from it, or put its code beside the script."
            )
    return "".join(f"{line}\n" for line in lines) if any(line[0] != "-" for line in lines) else ""


def _own_versions() -> dict[str, str]:
    from packaging.version import VERSION_PATTERN

    valid = re.compile(VERSION_PATTERN, re.VERBOSE | re.IGNORECASE)
    found = ((each["Name"], each["Version"]) for each in (one.metadata for one in metadata.distributions()))
    return {name: version for name, version in found if name and valid.fullmatch(version or "")}
