"""The paths in a config that may have been written on another system."""

import os
import re
from pathlib import Path

from roundhouse.core.errors import InvalidRequest

_DRIVE = re.compile(r"([A-Za-z]):/(.*)", re.DOTALL)


def local_path(key: str, text: str, root: Path) -> Path:
    """Off Windows, a backslash separates folders too, and a drive is where WSL mounts it."""
    if re.search(r"[\x00-\x1f]", text):
        raise InvalidRequest(f"{key} is {text!r:.300}. Put a Windows path in single quotes.", key)
    path = root / os.path.expanduser(text)
    if os.name == "nt" or os.path.exists(path):
        return path
    text = text.replace("\\", "/")
    if not (drive := _DRIVE.fullmatch(text)):
        return root / os.path.expanduser(text)
    if not (mount := Path("/mnt", drive[1].lower())).is_dir():
        raise InvalidRequest(
            f"{key} is {text:.300}, on a Windows drive that this machine does not have. Give it a path here.", key
        )
    return mount / drive[2]


def existing_path(key: str, text: str, root: Path, *, folder: bool) -> Path:
    path = local_path(key, text, root)
    if not (os.path.isdir if folder else os.path.isfile)(path):
        raise InvalidRequest(f"{key}: there is no {'folder' if folder else 'file'} {path!s:.300}.", key)
    if not os.access(path, os.R_OK):
        raise InvalidRequest(f"{key}: the server may not read {path!s:.300}.", key)
    return path


def model_source(key: str, text: str, root: Path) -> str:
    """A path if there is one, or if it can be nothing else; otherwise a hub id or a served name."""
    path = local_path(key, text, root)
    if os.path.exists(path):
        return os.path.abspath(path)
    if text.startswith((".", "/", "~")) or "\\" in text or _DRIVE.match(text):
        raise InvalidRequest(f"{key}: there is no file or folder {path!s:.300}.", key)
    return text
