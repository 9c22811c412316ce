"""`serve`, `stop` and `logs`."""

import json
import os
import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roundhouse.cli.app import Json, Port, Strategy, app
from roundhouse.core.errors import InvalidRequest, RoundhouseError, Unavailable

if TYPE_CHECKING:
    from roundhouse.store.daemon import Daemon


@app.command()
def serve(
    context: typer.Context,
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=]SOURCE...", help="Hugging Face ids, folders, files, modules or URLs."),
    ] = None,
    pipeline: Annotated[list[str] | None, typer.Option(metavar="FILE.py", help="Serve its pipelines too.")] = None,
    port: Port = None,
    rwkv_port: Annotated[int | None, typer.Option(help="Also serve RWKV-Runner's API, on this port.")] = None,
    host: Annotated[str | None, typer.Option(help="Beyond loopback, it needs a key.  [default: 127.0.0.1]")] = None,
    strategy: Strategy = None,
    config: Annotated[Path | None, typer.Option(help="A settings file.  [default: ./roundhouse.toml]")] = None,
    memory: Annotated[str | None, typer.Option(help="The budget for all models: 8GiB, or 8GiB,cuda:0=20GiB.")] = None,
    threads: Annotated[int | None, typer.Option(help="The cores that models share.")] = None,
    idle_timeout: Annotated[float | None, typer.Option(help="Unload a model after this many idle seconds.")] = None,
    hang_timeout: Annotated[float | None, typer.Option(help="Restart a worker that is stuck for this long.")] = None,
    drain_timeout: Annotated[float | None, typer.Option(help="How long open requests may delay a stop.")] = None,
    max_queue: Annotated[int | None, typer.Option(help="The most open requests for one model.")] = None,
    api_key: Annotated[str | None, typer.Option(help="A key for inference. Also: ROUNDHOUSE_API_KEY.")] = None,
    admin_key: Annotated[str | None, typer.Option(help="A key for everything. Also: ROUNDHOUSE_ADMIN_KEY.")] = None,
    rate_limit: Annotated[int | None, typer.Option(help="Requests a minute for each inference key.")] = None,
    allowed_hosts: Annotated[str | None, typer.Option(help="Host names that a keyless server answers to.")] = None,
    allowed_origins: Annotated[str | None, typer.Option(help="Sites whose pages may call this server.")] = None,
    tls_cert: Annotated[str | None, typer.Option(help="A PEM certificate chain, to serve HTTPS.")] = None,
    tls_key: Annotated[str | None, typer.Option(help="Its private key, unless that is in the same file.")] = None,
    instance: Annotated[str | None, typer.Option(help="Which set of names to serve.  [default: default]")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run models and jobs on this Ray cluster.")] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Swap a module or pipeline when its files are saved.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Go to the background once ready.")] = False,
    detached_on: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run the server."""
    from roundhouse.cli.commands.pipelines import declared
    from roundhouse.cli.config import read_config
    from roundhouse.cli.server.arguments import hide_keys, without_keys

    flags = hide_keys(context.params)
    settings = read_config(flags | {"port": detached_on or port}, config)
    scripts = [each for each in sources or [] if each.endswith(".py") and "=" not in each]
    named = name_sources([each for each in sources or [] if each not in scripts])
    for name, each in declared([*scripts, *(pipeline or [])]).items():
        if name in named:
            raise InvalidRequest(f"A model and a pipeline are both named {name}.")
        earlier = settings.models.get(name)
        each = (
            replace(each, settings=earlier.settings, options={**earlier.options, **each.options}) if earlier else each
        )
        settings = replace(settings, models={**settings.models, name: each})
    if detach and not detached_on:
        from roundhouse.cli.detach import detach as start

        start(settings, {*named, *settings.models}, *without_keys(flags))
    else:
        from roundhouse.cli.server.process import run

        run(settings, named, quiet=bool(detached_on), reload=reload)


def name_sources(arguments: list[str]) -> dict[str, str]:
    """Several versions of one module are named `module:version`."""
    from roundhouse.pool.settings import is_name
    from roundhouse.store.resolving.sources import anchored, default_name, is_url

    named, modules = {}, [each.partition("==")[0] for each in arguments if re.fullmatch("[^=]+==[^=]+", each)]
    for argument in arguments:
        name, _, source = argument.partition("=")
        if source.startswith("=") and modules.count(name) > 1:
            name, source = f"{name}:{source[1:]}", argument
        elif not source or source.startswith("=") or os.path.exists(argument) or is_url(argument):
            name, source = default_name(argument), argument
        if not is_name(name):
            raise InvalidRequest(f"{name!r} cannot be a model's name, which is [org/]name[:tag]. Write NAME=SOURCE.")
        if name in named:
            raise InvalidRequest(f"Two models would be named {name}. Write NAME=SOURCE for one of them.")
        named[name] = anchored(source)
    return named


@app.command()
def stop(
    port: Port = None,
    force: Annotated[bool, typer.Option("--force", help="Kill it at once.")] = False,
    as_json: Json = False,
) -> None:
    """Stop the server, once its open requests have ended."""
    import psutil

    from roundhouse.cli.client import Client, running
    from roundhouse.cli.display import Bars
    from roundhouse.store import daemon
    from roundhouse.store.home import Home

    server = running(port)
    if force:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(server.pid)
            if abs(process.create_time() - server.started) > 2:  # its own number, seen from another container
                raise RoundhouseError(f"The server on port {server.port} is not a process that this command can see.")
            process.kill()
    else:
        try:
            Client(server, timeout=10).call("POST", "/admin/stop")
        except Unavailable as error:
            raise Unavailable(f"{error} It may be stopping already; --force kills it.") from None
    began = time.monotonic()
    with Bars() as bars:
        while daemon.is_running(Home.find(), server.port):
            time.sleep(0.05)
            if time.monotonic() - began > 2:
                bars.update("Waiting for its open requests to end", 0, 0)
    deadline = time.monotonic() + 5  # a program that ran the server itself may go on
    while _is_exiting(server) and time.monotonic() < deadline:
        time.sleep(0.02)
    print(
        json.dumps({"port": server.port, "status": "stopped"})
        if as_json
        else f"Stopped the server on port {server.port}."
    )


def _is_exiting(server: "Daemon") -> bool:
    """Its threads' connections to the database last as long as its process."""
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(server.pid)
        return abs(process.create_time() - server.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    return False


@app.command()
def logs(
    port: Port = None,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="How many of the latest entries.")] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new entries.")] = False,
    as_json: Json = False,
) -> None:
    """Show the log of the server on a port, running or not."""
    from roundhouse.cli.config import read_config
    from roundhouse.core.system.logs import for_people
    from roundhouse.store.home import Home

    port = read_config({"port": port}).port
    path, position, keep = Home.find().log(port), 0, lines
    if not path.exists():
        raise RoundhouseError(f"No server has logged anything for port {port}.")
    while True:
        with suppress(FileNotFoundError), path.open("rb") as file:  # opened anew, so that it can be rotated
            file.seek(position if position <= os.fstat(file.fileno()).st_size else 0)
            start, text = file.tell(), file.read().rpartition(b"\n")
            position = start + len(text[0] + text[1])
            for line in deque(text[0].splitlines(), keep):
                with suppress(ValueError):  # half a line, from a server that was killed
                    entry = json.loads(line)
                    print(json.dumps(entry) if as_json else for_people(entry), flush=True)
        if not follow:
            return
        keep = 2**31 - 1
        time.sleep(0.2)
