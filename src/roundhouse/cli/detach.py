"""Starts a server in the background, and stays until it is ready or has failed."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from typing import Any

from roundhouse.cli.client import Client
from roundhouse.cli.config import Config
from roundhouse.cli.display import Bars
from roundhouse.cli.server.process import bind, url_of
from roundhouse.core.errors import RoundhouseError, Unavailable
from roundhouse.store import daemon
from roundhouse.store.database import Database
from roundhouse.store.home import Home


def detach(config: Config, names: Collection[str], command: list[str], environment: dict[str, str]) -> None:
    home = Home.find()
    with bind(config, Database(home)) as bound:
        port = bound.getsockname()[1]
    command.insert(command.index("serve") + 1, f"--detached-on={port}")
    patient_until = time.monotonic() + 3
    alone: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":
        alone = {"creationflags": subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP}
    with tempfile.TemporaryFile() as output, Bars() as bars:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **alone
        )
        while (failures := _poll(home, port, names, bars, is_slow=time.monotonic() > patient_until)) is None:
            if process.poll() is not None:
                output.seek(0)
                cause = output.read().decode(errors="replace").strip().removeprefix("Error: ")
                raise RoundhouseError(cause or f"The server ended with status {process.returncode}.")
            time.sleep(0.05)
    server = daemon.find(home, port)
    if failures:
        try:
            process.wait(1)  # it ends by itself if it has nothing to serve
        except subprocess.TimeoutExpired:
            failures.append(f"The server is running; 'roundhouse stop --port {port}' ends it.")
        raise RoundhouseError(os.linesep.join(failures))
    if server and not config.instance and server.instance != "default":
        print(f"Another server holds the instance 'default', so this one takes '{server.instance}'.")
    print(f"Serving on {url_of(config, port)}. Stop it with 'roundhouse stop --port {port}'.")


def _poll(home: Home, port: int, names: Collection[str], bars: Bars, *, is_slow: bool) -> list[str] | None:
    """None while it is starting; then what failed."""
    try:
        server = daemon.find(home, port)
        models = Client(server).call("GET", "/admin/models")["models"] if server else None
    except Unavailable:
        models = None
    if models is None:
        return None
    awaited = [model for model in models if model["name"] in names or model["settings"]["pinned"]]
    for model in awaited:
        if progress := model["progress"] or (
            is_slow and model["changing"] and {"task": "Loading", "done": 0, "total": 0}
        ):
            bars.update(f"{model['name']}: {progress['task']}", progress["done"], progress["total"])
    if any(model["changing"] for model in awaited):
        return None
    return [f"{model['name']}: {model['error']}" for model in awaited if model["error"]]
