"""`roundhouse pipeline check|graph|run|batch|serve`."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from roundhouse.cli.app import Json, Port, app, call, packages_of
from roundhouse.core.errors import InvalidRequest, ModelError, RoundhouseError
from roundhouse.core.system.logs import printable

commands = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Check, draw and run pipelines.")
app.add_typer(commands, name="pipeline")

_SOME_FAILED = 3  # 1 is the failure of the command itself, and 2 a mistake in its use

File = Annotated[str, typer.Argument(metavar="FILE.py")]
Target = Annotated[
    str, typer.Argument(metavar="FILE.py|NAME", help="A pipeline's file, or the name of one that is served.")
]
Which = Annotated[str | None, typer.Option("--name", help="Which pipeline, if the file makes several.")]


def describe(file: str, name: str | None = None) -> list[dict[str, Any]]:
    """The pipelines that a file makes. It runs in a process of its own, and no `init_op` does."""
    from roundhouse.store.resolving.sources import anchored

    if not (file.endswith(".py") and os.path.isfile(path := anchored(file))):
        raise InvalidRequest(f"{file} is not a Python file.")
    command = [sys.executable, "-P", "-c", "from roundhouse.pipeline.loading import main; main()", path]
    command += [str(packages)] if (packages := packages_of(Path(path))) else []
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    answer = json.loads(result.stdout or "{}")
    if "pipelines" not in answer:
        raise ModelError(answer.get("error") or f"{file} ended with status {result.returncode} as it was loaded.")
    if not (found := [each for each in answer["pipelines"] if name in (None, each["name"])]):
        raise InvalidRequest(f"{file} makes {', '.join(each['name'] for each in answer['pipelines'])}, not {name}.")
    return found


def declared(files: list[str]) -> dict[str, Any]:
    """By name."""
    from roundhouse.cli.config import Declared
    from roundhouse.pool.settings import check_name
    from roundhouse.store.resolving.sources import anchored

    models = {}
    for file in files:
        for each in (found := describe(file)):
            check_name(name := each["name"])
            if name in models:
                raise InvalidRequest(f"Two pipelines are named {name}.")
            models[name] = Declared(
                anchored(file), options={"pipeline": name} if len(found) > 1 else {}, on_command_line=True
            )
    return models


@commands.command()
def check(file: File, port: Port = None, as_json: Json = False) -> None:
    """Find cycles, duplicate names, bad settings and unknown models, without serving."""
    from roundhouse.cli.config import read_config
    from roundhouse.pool.settings import check_name

    found = describe(file)
    known = {each["name"] for each in found} | read_config({}).models.keys()
    if any(each["models"] for each in found):
        known |= {
            model["name"]
            for model in call(port, "GET", "/admin/models")["models"]
            if model["version"] or model["changing"]
        }
    problems = []
    for each in found:
        check_name(each["name"])
        for op in each["ops"]:
            unknown = (model for model in op["models"] if model not in known and not each["models"][model])
            problems += [f"The op {op['name']!r} calls the unknown model {model!r}." for model in unknown]
    if problems:
        raise ModelError(
            " ".join([*problems, "Name each with 'roundhouse swap NAME SOURCE', or give its op a source=."])
        )
    summary = (f"{each['name']} is sound, with {len(each['ops']) - 1} ops." for each in found)
    print(json.dumps({"pipelines": found}) if as_json else "\n".join(summary))


@commands.command()
def graph(
    file: File,
    kind: Annotated[str, typer.Option("--format", help="text, mermaid or dot.")] = "text",
    name: Which = None,
    as_json: Json = False,
) -> None:
    """Draw a pipeline."""
    from roundhouse.cli.pipeline_diagram import DRAWINGS

    if kind not in DRAWINGS:
        raise InvalidRequest(f"--format must be one of {', '.join(DRAWINGS)}.")
    found = describe(file, name)
    print(json.dumps({"pipelines": found}) if as_json else printable("\n\n".join(map(DRAWINGS[kind], found))))


@commands.command()
def run(
    target: Target,
    values: Annotated[
        str | None, typer.Argument(metavar="INPUT", help="A JSON object, or a file.  [default: JSON on standard input]")
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Chrome trace here.")] = None,
    name: Which = None,
    port: Port = None,
) -> None:
    """Run one input through a pipeline, and print the result. Needs no running server."""
    from roundhouse.cli.bulk import run_one

    text = sys.stdin.read() if values in (None, "-") else values or ""
    content: Path | bytes = text.encode(errors="surrogateescape")
    if values and os.path.isfile(values):
        content = Path(values).read_bytes() if values.endswith(".json") else Path(values)
    with _served(target, name, port, f"_run-{os.getpid()}") as (client, model):
        try:
            print(json.dumps(run_one(client.server, model, content)))
        finally:
            if trace:
                trace.write_text(json.dumps(client.call("GET", f"/admin/traces/{model}")))


@commands.command()
def batch(
    target: Target,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="JSONL, CSV, xlsx, Parquet, or a folder of files.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="JSONL or a table.  [default: INPUT.results, of its kind]")
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="Of a workbook that has several.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Of a CSV file, if its letters come out wrong.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=512, help="Items under way at once.")] = 32,
    retry_errors: Annotated[bool, typer.Option("--retry-errors", help="Try the items that failed again.")] = False,
    mix_versions: Annotated[
        bool, typer.Option("--mix-versions", help="Go on though the pipeline or a model has changed.")
    ] = False,
    name: Which = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Run many inputs at low priority. Run it again to go on after any interruption. Status 3: some items failed."""
    from roundhouse.bulk import table_output
    from roundhouse.bulk.items import Source
    from roundhouse.bulk.ledger import Ledger
    from roundhouse.cli.bulk import input_schema, run_all, versions_for
    from roundhouse.store.home import Home

    inputs, whole = Source(source, sheet, encoding), source.resolve()
    stem, suffix = (whole.stem, whole.suffix) if inputs.is_table else (whole.name.removesuffix(".jsonl"), ".jsonl")
    output = output or whole.with_name(f"{stem}.results{suffix}")
    if not source.exists() or whole == output.resolve():
        raise InvalidRequest(f"{source} does not exist, or is the output too.")
    state = table_output.ledger_for(output)
    inputs.left_out = {os.path.realpath(each) for each in (output, state)}
    maker = (os.path.basename(target) if target.endswith(".py") else target) + f":{name}" * bool(name)
    mark = f"_batch-{hashlib.sha256(os.fsencode(state.resolve())).hexdigest()[:12]}"
    with Ledger(state, Home.find().path / "run" / f"{mark}.lock", maker, retry_errors=retry_errors) as ledger:
        table_output.check_room(output, total := ledger.count(inputs))
        for note in inputs.notes:
            print(printable(note), file=sys.stderr)
        with _served(target, name, port, mark) as (client, model):
            versions, schema = versions_for(client, model, ledger, mixed=mix_versions), input_schema(client, model)
            items = (item.fitted(schema) for item in inputs if not ledger.has(item))
            run_all(client.server, model, versions, items, ledger, concurrency, total)
        for note in table_output.write(output, inputs, ledger) if output != state else ():
            print(note, file=sys.stderr)
        facts = {"output": str(output), "results": ledger.rows - ledger.errors, "errors": ledger.errors}
    print(json.dumps(facts) if as_json else "{results} results and {errors} errors are in {output}.".format_map(facts))
    if ledger.errors:
        raise typer.Exit(_SOME_FAILED)


@commands.command()
def serve(file: File, port: Port = None) -> None:
    """Serve a file's pipelines: in the server that runs, or else in a new one."""
    from dataclasses import replace

    from roundhouse.cli.config import read_config
    from roundhouse.cli.server import process
    from roundhouse.store import daemon
    from roundhouse.store.home import Home

    config, models = read_config({"port": port}), declared([file])
    if not daemon.is_running(Home.find(), config.port):
        return process.run(replace(config, models={**config.models, **models}), {}, quiet=False)
    for name, each in models.items():
        call(port, "PUT", f"/admin/models/{name}", {"source": each.source, "options": each.options}, live=True)
        print(f"The server on port {config.port} now serves {name}. 'roundhouse rm {name}' ends that.")
    return None


@contextlib.contextmanager
def _served(target: str, which: str | None, port: int | None, name: str) -> Iterator[tuple[Any, str]]:
    """A file is served under a name of its own for the while, so that what answers clients does not change."""
    import psutil

    from roundhouse.cli.client import connect
    from roundhouse.store.resolving.sources import anchored

    with connect(port) as client:
        if not target.endswith(".py"):
            client.call("POST", "/admin/load", {"name": target})
            yield client, target
            return
        for each in client.call("GET", "/admin/models")["models"]:  # those of commands that were killed
            pid = re.fullmatch(r"_run-(\d{1,9})", each["name"])
            if each["name"] == name or (pid and each["engine"] == "pipeline" and not psutil.pid_exists(int(pid[1]))):
                client.call("DELETE", f"/admin/models/{each['name']}")
        options = {"listen": False, **({"pipeline": which} if which else {})}
        try:
            client.call("PUT", f"/admin/models/{name}", {"source": anchored(target), "options": options})
            yield client, name
        finally:
            with contextlib.suppress(RoundhouseError):
                client.call("DELETE", f"/admin/models/{name}")
