"""Optional dependencies, and how to get them."""

import json
from importlib.util import find_spec

from roundhouse.core.errors import ModelError


def require(module: str, extra: str, purpose: str) -> None:
    if not _is_installed(module):
        raise ModelError(f"{purpose} needs {module}, which is not installed. Install it with: {command(extra)}")


def missing(extra: str) -> list[str]:
    """What the extra asks for that is not installed, or is too old."""
    from importlib import metadata

    from packaging.requirements import Requirement

    lacking = []
    for each in map(Requirement, metadata.requires("roundhouse-server") or ()):
        if each.marker and each.marker.evaluate({"extra": extra}) and not each.marker.evaluate({"extra": ""}):
            try:
                if not each.specifier.contains(metadata.version(each.name), prereleases=True):
                    lacking.append(f"{each.name}{each.specifier}")
            except metadata.PackageNotFoundError:
                lacking.append(each.name)
    return lacking


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # a package above it
        return False


def command(extra: str) -> str:
    """Install from where this copy came from: on a package index, the name could belong to anyone."""
    import sys
    from importlib.metadata import distribution
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    origin = json.loads(distribution("roundhouse-server").read_text("direct_url.json") or "{}")
    pip = f"{sys.executable} -m pip install"
    if "url" not in origin:
        return f'{pip} ".[{extra}]" (in a clone of Roundhouse)'
    if origin.get("dir_info", {}).get("editable"):
        return f'{pip} -e "{url2pathname(urlsplit(origin["url"]).path)}[{extra}]"'
    vcs = origin.get("vcs_info")
    url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    return f'{pip} "roundhouse-server[{extra}] @ {url}"'
