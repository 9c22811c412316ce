"""Keeps keys out of the server's arguments, which every local user can read."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

_FLAGS = {"--api-key": "api_key", "--admin-key": "admin_key"}
_VARIABLE = "_ROUNDHOUSE_KEYS"


def without_keys(flags: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment of this command, with its keys moved from the one to the other."""
    command, words = [sys.executable, "-P", "-m", "roundhouse"], iter(sys.argv[1:])
    for word in words:
        if word in _FLAGS:
            next(words, None)
        elif word.partition("=")[0] not in _FLAGS:
            command.append(word)
    return command, {**os.environ, _VARIABLE: json.dumps(_keys(flags))}


def hide_keys(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags with their keys. If those are in the arguments, the process first starts again without them."""
    if _keys(flags) and os.name != "nt":  # which cannot, and shows a process's arguments only to its owner
        command, environment = without_keys(flags)
        os.execve(command[0], command, environment)
    return {**flags, **json.loads(os.environ.pop(_VARIABLE, "{}"))}


def _keys(flags: Mapping[str, Any]) -> dict[str, str]:
    return {name: flags[name] for name in _FLAGS.values() if flags[name] is not None}
