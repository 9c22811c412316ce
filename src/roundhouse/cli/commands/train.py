"""`train`, `jobs` and `export`."""

import json
import os
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from roundhouse.cli.app import Auto, Expect, Json, Name, Port, Shadow, app, call, home_database
from roundhouse.cli.commands.data import (
    AnswerColumn,
    Encoding,
    IgnoreColumns,
    PromptColumn,
    Sheet,
    SkipInvalid,
    SystemColumn,
    TextColumn,
)
from roundhouse.cli.commands.traffic import Metadata, MinScore, Since, Until, read_metadata
from roundhouse.cli.display import print_table
from roundhouse.core.errors import InvalidRequest

jobs = typer.Typer(help="List and manage training jobs.", rich_markup_mode=None)
app.add_typer(jobs, name="jobs")

JobId = Annotated[str, typer.Argument(metavar="ID")]
Split = Annotated[float | None, typer.Option(help="Promote it to only this share of the requests.")]
_PLACES = ("base", "data", "validation", "keep", "name", "from")


@app.command()
def train(
    context: typer.Context,
    base: Annotated[str, typer.Argument(help="A Hugging Face id, a folder or a served name; or a job's TOML file.")],
    data: Annotated[
        list[str] | None, typer.Argument(help="Tables, JSON, text, or datasets' ids; or a folder of pictures.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The name that the result competes for.")] = None,
    source: Annotated[
        str | None, typer.Option("--from", help="Learn this name's corrected and approved answers.")
    ] = None,
    since: Since = None,
    until: Until = None,
    min_score: MinScore = None,
    metadata: Metadata = None,
    teacher: Annotated[
        str | None, typer.Option(help="A name or a URL, whose answers to the prompts are learned.")
    ] = None,
    method: Annotated[str | None, typer.Option(help="dpo learns from pairs of answers.  [default: sft]")] = None,
    validation: Annotated[str | None, typer.Option(help="Judge by this file instead of a held-out part.")] = None,
    keep: Annotated[
        str | None, typer.Option(help="Examples on which the name must never get worse; 'none' forgets them.")
    ] = None,
    mix: Annotated[
        float | None, typer.Option(help="The base's own general answers for each example, such as 0.25.")
    ] = None,
    prompt_column: PromptColumn = None,
    answer_column: AnswerColumn = None,
    system_column: SystemColumn = None,
    text_column: TextColumn = None,
    ignore_columns: IgnoreColumns = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    skip_invalid: SkipInvalid = None,
    epochs: Annotated[int | None, typer.Option(help="[default: enough for 200 steps, at most 10]")] = None,
    batch_size: Annotated[int | None, typer.Option(help="[default: 8]")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="[default: by the base's size]")] = None,
    rank: Annotated[int | None, typer.Option(help="[default: 16]")] = None,
    seed: int | None = None,
    gpu_ids: Annotated[str | None, typer.Option(help="Such as 0,1; or 'cpu'.")] = None,
    force: Annotated[bool | None, typer.Option("--force", help="Promote it whatever the gate finds.")] = None,
    split: Split = None,
    shadow: Shadow = None,
    auto: Auto = None,
    more: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any other option.")] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Leave it to the running server.")] = False,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Fine-tune a LoRA adapter and serve it under a name; a text model's only if it proves better."""
    from roundhouse.cli import kohya
    from roundhouse.cli.client import connect, running
    from roundhouse.cli.config import read_pairs
    from roundhouse.cli.follow import follow
    from roundhouse.training.options import OPTION_KEYS

    flags = {
        key: value
        for key, value in context.params.items()
        if key in (*_PLACES, *OPTION_KEYS) and value not in (None, (), [])
    }
    file = Path(flags.pop("base")) if base.lower().endswith((".toml", ".json")) else None
    values = _read_job(file) if file else {}
    if gpu_ids is not None:
        flags["gpu_ids"] = (
            [] if gpu_ids == "cpu" else [int(each) if each.isdecimal() else each for each in gpu_ids.split(",")]
        )
    flags |= {"from": source} if source else {}
    flags |= {"metadata": read_metadata(metadata)} if metadata else {}
    if data and len(data) == 1:
        flags["data"] = data[0]
    if kohya.is_kohya(values) or (not file and data and os.path.isdir(data[0])):
        body = kohya.submission(
            values or None, file.absolute().parent if file else Path.cwd(), flags, read_pairs(more or [])
        )
    else:
        body = _text_submission(values | flags | read_pairs(more or []))
    if detach:
        running(port)
    with connect(port, training=True) as client:
        job = client.call("POST", "/admin/jobs", body)
        if detach:
            print(json.dumps(job) if as_json else job["id"])
        else:
            follow(client, job["id"], as_json)


def _text_submission(values: dict[str, Any]) -> dict[str, Any]:
    from roundhouse.training.options import Options

    body = {key: values.pop(key) for key in _PLACES if key in values}
    Options.read(values)
    if missing := [key for key in ("base", "from" if "from" in body else "data", "name") if key not in body]:
        raise InvalidRequest(f"The job has no {missing[0]}. Write: roundhouse train BASE DATA --name NAME")
    return body | _anchored(body, None) | {"options": values}


def _anchored(values: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    from roundhouse.store.resolving import sources as models
    from roundhouse.training.data.sources import anchored

    found: dict[str, Any] = {"base": models.anchored(values["base"], folder)} if "base" in values else {}
    for key in ("data", "validation", "keep"):
        if (given := values.get(key, "none")) != "none":
            found[key] = (
                anchored(given, folder) if isinstance(given, str) else [anchored(each, folder) for each in given]
            )
    return found


def _read_job(path: Path) -> dict[str, Any]:
    from roundhouse.cli.config import read_pairs
    from roundhouse.cli.kohya import is_kohya
    from roundhouse.core.checks import check_keys, check_text
    from roundhouse.core.formats.text import read_text
    from roundhouse.core.formats.tomlfile import reading
    from roundhouse.training.options import NUMERIC, OPTION_KEYS, Options

    if path.suffix.lower() == ".json":
        try:
            saved = json.loads(read_text(path))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InvalidRequest(f"{path} is not valid JSON: {error}.") from None
        if not (isinstance(saved, dict) and is_kohya(saved)):
            raise InvalidRequest(
                f"{path} is not a job that kohya_ss saved. For data, write: roundhouse train BASE DATA"
            )
        return saved
    with reading(path, pasted_paths=True) as (values, where):
        for key in (key for key in values if not _is_plain(values[key])):
            where[:] = [key]
            raise InvalidRequest(f"{key} holds a date or a time. Put it in quotes.")
        if is_kohya(values):
            return values
        for key, value in values.items():
            where[:] = [key]
            check_keys("", {key: value}, [*_PLACES, *OPTION_KEYS])
            if key in _PLACES:
                for each in value if key == "data" and isinstance(value, list) else [value]:
                    check_text(key, each)
            else:
                values[key] = (
                    read_pairs([f"{key}={value}"])[key] if isinstance(value, str) and key in NUMERIC else value
                )
                Options.read({key: values[key]})
    return values | _anchored(values, path.absolute().parent)


def _is_plain(value: object) -> bool:
    """TOML has dates, and JSON has none."""
    try:
        return bool(json.dumps(value))
    except TypeError:
        return False


@jobs.callback(invoke_without_command=True)
def list_jobs(context: typer.Context, port: Port = None, as_json: Json = False) -> None:
    if context.invoked_subcommand:
        return
    answer = call(port, "GET", "/admin/jobs")
    rows = []
    for job in answer["jobs"]:
        step = job["progress"] and "{step}/{total_steps}".format(**job["progress"])
        outcome = job["phase"] or (job["error"] or "")[:60] or (job["served_as"] and f"served as {job['served_as']}")
        rows.append(
            [job["id"], job["name"], f"{datetime.fromtimestamp(job['created']):%F %R}", job["status"], step, outcome]
        )
    if as_json:
        print(json.dumps(answer))
    else:
        print_table(["ID", "NAME", "CREATED", "STATUS", "STEP", "DETAIL"], rows)


@jobs.command()
def show(job: JobId, port: Port = None, as_json: Json = False) -> None:
    """Follow a job to its end, and show its result. With no server running, this resumes the open jobs."""
    from roundhouse.cli.client import connect
    from roundhouse.cli.follow import follow

    with connect(port, training=True) as client:
        follow(client, job, as_json)


def _act(port: int | None, method: str, path: str, as_json: bool, done: str, body: object = None) -> None:
    answer = call(port, method, f"/admin/jobs/{path}", body)
    print(json.dumps(answer) if as_json else done.format(**answer))


@jobs.command()
def cancel(job: JobId, port: Port = None, as_json: Json = False) -> None:
    """End a job and all its processes."""
    _act(port, "POST", f"{job}/cancel", as_json, "Cancelled {id}.")


@jobs.command()
def promote(job: JobId, split: Split = None, expect: Expect = None, port: Port = None, as_json: Json = False) -> None:
    """Give a job's result its name, whatever the gate found."""
    _act(port, "POST", f"{job}/promote", as_json, "Promoted it to {name}.", {"split": split, "expect": expect})


@jobs.command()
def rm(job: JobId, port: Port = None, as_json: Json = False) -> None:
    """Remove a finished job's record and folder. What it serves stays."""
    _act(port, "DELETE", job, as_json, "Removed {id}.")


@app.command()
def export(
    name: Name,
    target: Annotated[Path, typer.Argument(help="A new or empty folder, or a new .gguf file.")],
    merged: Annotated[bool, typer.Option("--merged", help="Merge the adapter into its base.")] = False,
    dtype: Annotated[
        str, typer.Option(help="Of merged weights in a folder: float32, float16 or bfloat16.")
    ] = "float32",
    port: Port = None,
) -> None:
    """Write a name's adapter or merged weights: for PEFT and transformers, or for llama.cpp and Ollama."""
    from roundhouse.cli.display import Bars
    from roundhouse.core.spec import ModelSpec
    from roundhouse.store.files.holds import Hold
    from roundhouse.training.text.export import export as write
    from roundhouse.training.text.export_gguf import export_gguf

    if dtype not in ("float32", "float16", "bfloat16"):
        raise InvalidRequest("--dtype must be float32, float16 or bfloat16.")
    if not (spec := call(port, "GET", f"/admin/models/{name}")["spec"]):
        raise InvalidRequest(f"{name} has no version.")
    with Hold(home_database()) as hold, Bars() as bars:
        hold.keep((version := ModelSpec(**spec)).digests)
        if target.suffix.lower() == ".gguf":
            export_gguf(hold.home, version, target.absolute(), bars.report, merged=merged)
        else:
            write(hold.home, version, target.absolute(), dtype if merged else None)
    print(f"Wrote {target}.")
    if left := [key for key, value in version.behaviour.items() if value is not None and key != "template"]:
        print(f"It does not hold the name's {', '.join(left)}.")
