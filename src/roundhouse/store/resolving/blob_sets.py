"""A model or an adapter from files that are stored already, as after an upload."""

import re
from collections.abc import Mapping

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.gguf_header import is_gguf, read_gguf
from roundhouse.store.files import blobs
from roundhouse.store.home import Home
from roundhouse.store.resolving.model_files import GGUF_NAME, PROJECTOR_NAME, model_files, standalone

_PATH = re.compile(r"(\w[\w.+ -]*/){0,8}\w[\w.+ -]*")


def read_blob_set(home: Home, field: str, given: Mapping[str, str]) -> dict[str, str]:
    """From digests by the names that a client has for its files."""
    if len(given) > limits.FOLDER_FILES:
        raise InvalidRequest(f"{field} may have {limits.FOLDER_FILES} files.", field)
    files, ggufs, projector = {}, {}, {}
    for name, text in given.items():
        if not (path := blobs.path_of(home, sha256 := blobs.read_digest(field, text))).exists():
            raise InvalidRequest(f"The file {name!r:.200} has not been uploaded to /api/blobs.", field)
        if not is_gguf(path):
            files[name] = sha256
        elif read_gguf(path, name[:200]).is_projector:
            projector[PROJECTOR_NAME] = sha256
        else:
            ggufs[name] = sha256
    if len(ggufs) == 1:
        return {GGUF_NAME: ggufs.popitem()[1]} | projector
    if ggufs and not standalone(ggufs):
        raise InvalidRequest(f"{field} has {len(ggufs)} GGUF files that are not parts of one.", field)
    files = ggufs or files
    names = model_files(field, files, lambda name: blobs.path_of(home, files[name]))
    for name in (name for name in names if len(name) > 255 or not _PATH.fullmatch(name)):
        raise InvalidRequest(f"{name!r:.200} cannot be the name of a model's file.", field)
    return {name: files[name] for name in names} | (projector if ggufs else {})
