"""`roundhouse serving start|stop`, with the flags and the JSON config of `hub serving`."""

import argparse
import contextlib
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from roundhouse.cli.app import app
from roundhouse.core import limits
from roundhouse.core.checks import check_keys, check_text, check_whole
from roundhouse.core.errors import InvalidRequest

_KEYS = ("modules_info", "port", "use_gpu", "gpu", "use_multiprocess", "workers", "use_singleprocess")
_BERTS = {  # PaddleHub's names for Google's checkpoints
    "bert_uncased_L-12_H-768_A-12": "bert-base-uncased",
    "bert_cased_L-12_H-768_A-12": "bert-base-cased",
    "bert_uncased_L-24_H-1024_A-16": "bert-large-uncased",
    "bert_cased_L-24_H-1024_A-16": "bert-large-cased",
    "bert_multi_cased_L-12_H-768_A-12": "bert-base-multilingual-cased",
    "bert_chinese_L-12_H-768_A-12": "bert-base-chinese",
}


# Click has no option that takes any number of values, as `-m` does.
@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []})
def serving(context: typer.Context) -> None:
    """Start or stop a server with PaddleHub's flags."""
    from roundhouse.cli.commands.serve import stop
    from roundhouse.cli.config import read_config
    from roundhouse.cli.server.process import run

    flags = _parser().parse_intermixed_args(context.args)
    values = read_file(Path(flags.config)) if flags.config else vars(flags)
    config = read_config({"port": values.get("port")})
    if flags.action == "stop":
        try:
            stop(config.port)
        finally:
            _record(config.port).unlink(missing_ok=True)
        return
    modules = values["modules_info"] if flags.config else _listed(flags.modules or [])
    models = declare(modules, values, bert=bool(flags.service))
    config = replace(config, models=models, instance=f"serving-{config.port}")
    run(config, {}, quiet=False, alone=_recorded(config.port, list(modules)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("roundhouse serving", description="Serve modules at POST /predict/NAME.")
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("service", nargs="?", choices=["bert_service"], help="embed with the first of the modules")
    parser.add_argument("-m", "--modules", nargs="+", metavar="NAME[==VERSION]", help="or folders, or Hugging Face ids")
    parser.add_argument("-p", "--port", help="default: 8866")
    parser.add_argument("--use_gpu", action="store_true", help="one worker for each GPU of --gpu")
    parser.add_argument("-i", "--gpu", default="0", help="such as 0,1")
    parser.add_argument("--use_multiprocess", action="store_true", help="several workers for each module")
    parser.add_argument("-w", "--workers", help="how many; default: twice the processors, and one")
    parser.add_argument("-c", "--config", help="a JSON file, in place of the flags above")
    parser.add_argument("--use_singleprocess", action="store_true", help="has no effect")
    parser.add_argument("-mi", "--modules_info", help="has no effect")
    return parser


def read_file(path: Path) -> dict[str, Any]:
    def once_each(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if table.setdefault(key, value) is not value:
                raise InvalidRequest(f"The key {key!r:.80} is given twice.")
        return table

    try:
        with path.open("rb") as file:
            if len(content := file.read(limits.CONFIG_BYTES + 1)) > limits.CONFIG_BYTES:
                raise InvalidRequest(f"It is over {limits.CONFIG_BYTES} bytes.")
        values: dict[str, Any] = json.loads(content, object_pairs_hook=once_each)
        check_keys("the config", values, _KEYS)
        if not isinstance(values.get("modules_info"), dict):
            raise InvalidRequest('modules_info must be {"NAME": {"init_args": {...}, "predict_args": {...}}}.')
        for name, entry in values["modules_info"].items():
            check_keys(f"modules_info.{name}", entry, ["init_args", "predict_args"])
            for key, arguments in entry.items():
                if not isinstance(arguments, dict):
                    raise InvalidRequest(f"modules_info.{name}.{key} must map names to values.")
            if (directory := entry.get("init_args", {}).get("directory")) is not None:
                check_text(f"modules_info.{name}.init_args.directory", directory)
                beside = path.parent / directory  # PaddleHub looks only in the working folder
                entry["init_args"]["directory"] = directory if os.path.exists(directory) else str(beside)
        for key in ("use_gpu", "use_multiprocess"):
            if values.get(key) not in (None, True, False):
                raise InvalidRequest(f"{key} must be true or false.")
        return values
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be read: {error.strerror}.") from None
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path} is not valid JSON in UTF-8: {error}.") from None


def _listed(modules: Sequence[str]) -> dict[str, Any]:
    from roundhouse.cli.commands.serve import name_sources

    return {name: {"source": source} for name, source in name_sources(list(modules)).items()}


def declare(modules: dict[str, Any], values: dict[str, Any], *, bert: bool) -> dict[str, Any]:
    from roundhouse.cli.config import Declared
    from roundhouse.pool.settings import BERT_SERVICE, check_name
    from roundhouse.store.resolving.sources import anchored

    if not modules:
        raise InvalidRequest("Name the modules with -m, or in modules_info of a config given with -c.")
    gpus, workers = _replicas(values)
    models = {}
    for name, entry in list(modules.items())[: 1 if bert else None]:
        check_name(name)
        init_args = dict(entry.get("init_args", {}))
        module, version, directory = (init_args.pop(key, None) for key in ("name", "version", "directory"))
        source = entry.get("source") or (
            anchored(directory) if directory else (module or name) + f"=={version}" * bool(version)
        )
        options = {"init_args": init_args, "predict_args": entry.get("predict_args")}
        settings: dict[str, Any] = {"workers": workers}
        if bert and (known := _BERTS.get(source.partition("==")[0])):
            source, options["pooling"] = f"google-bert/{known}", "pooler"
        if not bert and (directory or not ("/" in source or os.path.exists(source)) or _is_module(source)):
            options["gpus"] = gpus
        elif gpus:
            settings = {"strategy": f"cuda:{gpus[0]} fp16"}
        options = {key: value for key, value in options.items() if value}
        models[BERT_SERVICE if bert else name] = Declared(
            source, None, settings, "module" if directory and not bert else None, options
        )
    return models


def _is_module(source: str) -> bool:
    return os.path.isfile(os.path.join(source, "module.py"))


def _replicas(values: dict[str, Any]) -> tuple[list[int], int]:
    if values.get("use_gpu"):
        listed = values.get("gpu", "0")
        text = ",".join(map(str, listed)) if isinstance(listed, list) else str(listed)
        if not re.fullmatch(r"\s*\d{1,3}(\s*,\s*\d{1,3})*\s*", text):
            raise InvalidRequest(f"gpu must list GPU numbers, such as 0,1, not {text!r:.80}.")
        return (gpus := list(map(int, text.split(",")))), len(gpus)
    if not values.get("use_multiprocess"):
        return [], 1
    workers = values.get("workers")
    workers = min(2 * (os.cpu_count() or 1) + 1, limits.WORKERS) if workers is None else workers
    workers = int(workers) if isinstance(workers, str) and workers.isdecimal() else workers
    check_whole("workers", workers, 1, limits.WORKERS)
    return [], workers


def _record(port: int) -> Path:
    return Path(os.environ.get("HUB_HOME") or Path.home() / ".paddlehub") / "conf" / f"serving_{port}.json"


@contextlib.contextmanager
def _recorded(port: int, modules: list[str]) -> Iterator[None]:
    """For scripts that read PaddleHub's record. Roundhouse never does, since a stale one may name a stranger."""
    path = _record(port)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"pid": os.getpid(), "module": modules, "start_time": time.time()}))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
