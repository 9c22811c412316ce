"""The commands that manage models. All but `ps`, `load` and `unload` also work while no server runs."""

import json
import os
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from roundhouse.cli.app import Adapter, Auto, Expect, Json, Name, Port, Shadow, Source, Strategy, app, call
from roundhouse.cli.display import print_table
from roundhouse.core.formats.sizes import show_size
from roundhouse.core.system.logs import printable

Share = Annotated[float | None, typer.Option(help="Send the new version only this share of the requests, such as 0.1.")]
_TEXTS = ("system", "template", "license", "stop")


def report(model: dict[str, Any], as_json: bool) -> None:
    split = (trial := model["split"]) and f", with {_share(trial)} of its requests going to {trial['version']}"
    print(
        json.dumps(model)
        if as_json
        else printable(f"{model['name']} is version {model['version']}, from {_origin(model)}{split or ''}.")
    )


def _share(trial: dict[str, Any]) -> str:
    return f"{trial['weight']:.0%}" if trial["shadow"] is None else f"copies of {trial['shadow']:.0%}"


def _origin(version: dict[str, Any]) -> str:
    return " + ".join(filter(None, (version["source"], version["adapter"])))


def _put(port: int | None, name: str, source: str, adapter: str | None, **more: Any) -> Any:
    from roundhouse.store.resolving.sources import anchored

    body = {"source": anchored(source), "adapter": adapter and anchored(adapter), **more}
    return call(port, "PUT", f"/admin/models/{name}", {key: value for key, value in body.items() if value is not None})


@app.command()
def pull(
    source: Source,
    name: Annotated[str | None, typer.Option(help="What to call it.  [default: its id or folder's name]")] = None,
    strategy: Strategy = None,
    expect: Expect = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Download a model or its latest revision, prepare it for this machine, and give it a name."""
    from roundhouse.store.resolving.model_files import USUAL_TAG
    from roundhouse.store.resolving.sources import default_name

    model = _put(port, name or default_name(source), source, None, strategy=strategy, refresh=True, expect=expect)
    if not as_json and f":{USUAL_TAG}" in model["source"] and ":" not in source:
        print(printable(f"{source} has only GGUF files. With no tag after a colon, {USUAL_TAG} is taken."))
    report(model, as_json)


@app.command()
def swap(
    name: Name,
    source: Source,
    adapter: Adapter = None,
    strategy: Strategy = None,
    split: Share = None,
    shadow: Shadow = None,
    auto: Auto = None,
    engine: Annotated[str | None, typer.Option(help="Instead of the one that its files call for.")] = None,
    option: Annotated[list[str] | None, typer.Option("--option", "-o", help="KEY=VALUE, for the engine.")] = None,
    expect: Expect = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Point a name, new or in use, at a model. No request fails meanwhile."""
    from roundhouse.cli.config import read_pairs
    from roundhouse.store.resolving.sources import anchored_options

    options = {key: value for key, value in read_pairs(option).items() if value is not None} if option else None
    options = options and anchored_options(options)
    trial = {"split": split, "shadow": shadow, "auto": auto, "expect": expect}
    report(_put(port, name, source, adapter, strategy=strategy, engine=engine, options=options, **trial), as_json)


@app.command()
def rollback(
    name: Name,
    to: Annotated[str | None, typer.Option(metavar="VERSION", help="Any earlier or undone version.")] = None,
    expect: Expect = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Go back to a name's previous version. The one that is undone is kept."""
    model = call(port, "POST", "/admin/rollback", {"name": name, "to": to, "expect": expect})
    report(model, as_json)
    if model["undone"] and not (as_json or to):
        print(f"'roundhouse rollback {name} --to {model['undone'][0]['version']}' undoes this.")


@app.command()
def history(name: Name, port: Port = None, as_json: Json = False) -> None:
    """List a name's versions, the latest first: when, by which key, and why."""
    answer, rows = call(port, "GET", f"/admin/history/{name}"), []
    if as_json:
        print(json.dumps(answer))
        return
    serving = set(answer["serving"])
    for each in answer["history"]:
        state = "serving" if each["version"] in serving else "kept" if each["kept"] else "gone"
        serving.discard(each["version"])
        why = (each["reason"] or "-") + ("" if each["split"] is None else f", on trial with {each['split']:.0%}")
        rows.append(
            [f"{datetime.fromtimestamp(each['time']):%F %T}", each["version"], state, each["key"], why, _origin(each)]
        )
    print_table(["WHEN", "VERSION", "STATE", "KEY", "WHY", "SOURCE"], rows)


@app.command("set")
def configure(
    name: Name,
    settings: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="An empty value restores the default.")],
    split: Share = None,
    expect: Expect = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Change a name's settings: system='Be brief.', temperature=0.7, context=8192, pinned=true, ..."""
    from roundhouse.cli.config import read_pairs
    from roundhouse.core.checks import check_keys
    from roundhouse.core.formats.text import read_text
    from roundhouse.pool.settings import SAMPLING_KEYS, SETTING_KEYS

    body: dict[str, Any] = {}
    for key, value in read_pairs(settings, _TEXTS).items():
        check_keys("", {key: value}, [*(each for each in SETTING_KEYS if each != "sampling"), *SAMPLING_KEYS])
        (body.setdefault("sampling", {}) if key in SAMPLING_KEYS else body)[key] = value
    if isinstance(template := body.get("template"), str) and os.path.isfile(template):
        body["template"] = read_text(Path(template))
    model = call(port, "PATCH", f"/admin/models/{name}", body | {"split": split, "expect": expect})
    if as_json or model["split"]:
        report(model, as_json)
    else:
        now = model["settings"] | dict.fromkeys(SAMPLING_KEYS) | model["settings"]["sampling"]
        for key in (each for each in (*body, *body.get("sampling", ())) if each != "sampling"):
            print(f"{key} = {json.dumps(now[key]):.200}")
        print(f"{model['name']} is version {model['version']}.")


@app.command()
def show(name: Name, port: Port = None, as_json: Json = False) -> None:
    """Show where a name's version came from, and the settings that it was given."""
    from dataclasses import asdict

    from roundhouse.pool.settings import Settings

    report(model := call(port, "GET", f"/admin/models/{name}"), as_json)
    usual, settings = asdict(Settings()), model["settings"]
    given = {key: value for key, value in settings.items() if value != usual[key] and key != "sampling"}
    facts = {key: model[key] for key in ("state", "engine", "strategy", "reason", "context", "error") if model[key]}
    rows = (facts | settings["sampling"] | given).items()
    for key, value in () if as_json else rows:
        text = value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        print(printable(f"  {key:<20}{text}".replace("\n", "\n" + " " * 22)))


@app.command()
def cp(
    name: Name,
    new: Annotated[str, typer.Argument(help="Its other name.")],
    expect: Expect = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Give a name's version and settings to another name. No file is copied."""
    from roundhouse.cli.client import connect

    with connect(port) as client:
        known = client.call("GET", f"/admin/models/{name}")["name"]
        report(client.call("POST", "/admin/create", {"name": new, "from": known, "expect": expect}), as_json)


@app.command()
def load(name: Name, expect: Expect = None, port: Port = None, as_json: Json = False) -> None:
    """Load a model now, rather than at its next request."""
    report(call(port, "POST", "/admin/load", {"name": name, "expect": expect}, live=True), as_json)


@app.command()
def unload(name: Name, expect: Expect = None, port: Port = None, as_json: Json = False) -> None:
    """Free a model's memory once its requests have ended. Its next request loads it again."""
    model = call(port, "POST", "/admin/unload", {"name": name, "expect": expect}, live=True)
    print(json.dumps(model) if as_json else f"Unloaded {name}.")


@app.command()
def rm(name: Name, expect: Expect = None, port: Port = None, as_json: Json = False) -> None:
    """Remove a name, and the stored files that only it used. Your own folders are never touched."""
    answer = call(port, "DELETE", f"/admin/models/{name}", {"expect": expect})
    print(json.dumps(answer) if as_json else f"Removed {name}, which freed {show_size(answer['freed'])}.")


@app.command()
def prune(
    keep: Annotated[
        int | None, typer.Option(help="First forget all but this many of each name's earlier and undone versions.")
    ] = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Remove the stored files that no name uses."""
    answer = call(port, "POST", "/admin/prune", {"keep": keep})
    print(json.dumps(answer) if as_json else f"Freed {show_size(answer['freed'])}.")


@app.command("list")
@app.command("ls", hidden=True)
def list_names(port: Port = None, as_json: Json = False) -> None:
    """List every name."""
    answer = call(port, "GET", "/admin/models")
    if as_json:
        print(json.dumps(answer))
        return
    rows = []
    for model in answer["models"]:
        rows.append([model["name"], model["version"], model["state"], _packed_size(model["spec"]), _origin(model)])
        if trial := model["split"]:
            rows.append([model["name"], trial["version"], f"{_share(trial)} split", "", _origin(trial)])
    print_table(["NAME", "VERSION", "STATE", "PACKED", "SOURCE"], rows)


def _packed_size(spec: dict[str, Any] | None) -> str:
    """Of the copies of its weights in the cache."""
    from roundhouse.store.home import Home

    folders = (Home.find().cache / "derived" / digest for digest in set(spec["files"].values() if spec else ()))
    size = sum(each.stat().st_size for folder in folders for each in folder.glob("*packed-*.bin"))
    return show_size(size) if size else ""


@app.command()
def ps(port: Port = None, as_json: Json = False) -> None:
    """Show what is in memory, and how it runs."""
    answer = call(port, "GET", "/admin/models", live=True)
    if as_json:
        print(json.dumps(answer))
        return
    rows = [
        [
            *(model["name"], model["version"], model["state"] + (", pinned" if model["settings"]["pinned"] else "")),
            model["backend"] and f"{model['engine']} on {model['backend']}",
            model["reason"] and f"{model['strategy']} ({model['reason']})",
            ", ".join(f"{show_size(size)} {resource}" for resource, size in model["memory"].items()),
            *(model["requests"], _workers(model, answer["cluster"])),
        ]
        for model in answer["models"]
        if model["state"] != "unloaded"
    ]
    for old in answer["draining"]:
        rows.append(
            [old["name"], old["version"], "draining", "", "", "", old["requests"], _workers(old, answer["cluster"])]
        )
    print_table(["NAME", "VERSION", "STATE", "ENGINE", "STRATEGY", "MEMORY", "REQUESTS", "PIDS"], rows)
    print()
    if answer["cluster"]:
        print_table(["NODE", "STATE", "CORES", "GPUS", "RESERVED", "LABELS"], list(map(_node_row, answer["nodes"])))
        print()
    for node in answer["nodes"]:
        if node["problem"]:
            print(printable(f"{node['name']}: {node['problem']}"))
    for resource, memory in answer["memory"].items():
        print(f"{resource}: {show_size(memory['used'])} of {show_size(memory['budget'])} reserved")
    for model in answer["models"]:
        if model["error"]:
            print(printable(f"{model['name']}: {model['error']}"))
        for failure in model["failures"][:1]:
            print(
                printable(f"{model['name']}: its last request to fail, {failure['request_id']}: {failure['message']}")
            )


def _workers(model: dict[str, Any], cluster: bool) -> str:
    started = [each for each in model["replicas"] if each["pid"]]
    return ",".join(f"{each['pid']}@{each['node']}" if cluster else str(each["pid"]) for each in started)


def _node_row(node: dict[str, Any]) -> list[Any]:
    ram, gpus = node["memory"]["ram"], node["gpus"]
    return [
        *(node["name"], "ready" if node["alive"] else "down" if node["problem"] else "joining", node["cores"]),
        f"{gpus['used']:g} of {gpus['total']:g}" if gpus else "",
        f"{show_size(ram['used'])} of {show_size(ram['budget'])}",
        ",".join(f"{key}={value}" for key, value in node["labels"].items()),
    ]
