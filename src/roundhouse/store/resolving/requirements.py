"""What a module or a pipeline depends on, resolved to exact versions."""

import hashlib
import re
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from roundhouse.core import limits
from roundhouse.core.engine import Report
from roundhouse.core.environments import uv
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Progress
from roundhouse.core.formats.text import read_text
from roundhouse.core.system.files import replacing
from roundhouse.store.home import Home

FILE = "requirements.txt"

_INLINE = re.compile(rb"(?m)^# /// script\r?\n(?:#(?: .*|\r)?\n)+?# ///\r?$")  # PEP 723
_INCLUDED = re.compile(r"(?m)^\s*(?:-[rc]\s*|--(?:requirement|constraint)[ =]+)(\S+)")
_INDEXES = re.compile(r"(?m)^\s*-[if]|index-url|find-links|tool\.uv\.index")
_OURS = "roundhouse\nroundhouse-server\n"  # code is run by this very server, whatever a package index has by that name


def locked(home: Home, script: Path, report: Report, *, refresh: bool = False) -> Path | None:
    """A file with the resolved list, if there are any packages. It stays the same until what is asked changes."""
    with script.open("rb") as file:
        inline = _INLINE.search(file.read(limits.CONFIG_BYTES).removeprefix(b"\xef\xbb\xbf"))
    if not (inline or script.with_name(FILE).is_file()):
        return None
    source = script.absolute() if inline else script.absolute().with_name(FILE)
    asked = inline[0].decode(errors="replace") if inline else _with_included(source)
    key = repr((asked, str(source.parent), sys.implementation.cache_tag, sysconfig.get_platform()))
    lock = home.cache / "requirements" / f"{hashlib.sha256(key.encode()).hexdigest()}.txt"
    if refresh or not lock.exists():
        text = _resolved(source, report, asked)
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


def _resolved(source: Path, report: Report, asked: str) -> str:
    """Indexes are written down only if the list names some: the machine's own may have a password in their address."""
    with tempfile.TemporaryDirectory() as scratch:
        ours, output = Path(scratch, "ours.txt"), Path(scratch, "resolved.txt")
        ours.write_text(_OURS)
        # uv prefers the versions that its output has already. So what is left open stays as the server has it.
        output.write_text("".join(f"{name}=={version}\n" for name, version in _own_versions().items()))
        arguments = ["compile", source.name, "--output-file", str(output), "--excludes", str(ours), "--no-header"]
        arguments += ["--no-annotate", "--cache-dir", f"{scratch}/cache"]
        arguments += ["--emit-index-url", "--emit-find-links"] * bool(_INDEXES.search(asked))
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
