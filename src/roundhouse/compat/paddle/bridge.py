"""One of Paddle's ops as an op of the runtime: its settings, its model, and its hooks' tuples."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from roundhouse import pipeline
from roundhouse.compat.paddle.batches import concatenated, sliced
from roundhouse.compat.paddle.brpc import Brpc
from roundhouse.compat.paddle.ops import Op
from roundhouse.core.errors import InvalidRequest, OpFailed
from roundhouse.core.formats.paddle import CLIENT_CONFIG, SERVER_CONFIG, Signature, files_of_model
from roundhouse.core.formats.text import read_text
from roundhouse.pipeline.loading import stored
from roundhouse.pipeline.ops import Item
from roundhouse.pipeline.remote.client import Remote

_JUMPED = "@jumped"  # marks a result that is for an op's `jump_to_ops`, and not for the ops after it
_FULL_BATCH_SECONDS = 1.0  # Paddle would wait for ever


class Bridge(pipeline.Op):
    times_all = retries_errors = False
    unit = 0.001  # of a timeout, in seconds

    def __init__(
        self, theirs: Op, inputs: Sequence[pipeline.Op], own: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> None:
        """`own` are the op's settings in the config, and `settings` all of it."""
        own, dag = {**own, **{key: value for key, value in theirs.given.items() if value is not None}}, settings["dag"]
        local, endpoints = own["local_service_conf"], own["server_endpoints"] or []
        client = own["client_type"] or (dag["client_type"] if endpoints else local["client_type"])
        is_usual = client is None and self.unit < 1  # the first interface's scripts ask by gRPC
        speaks_brpc = (client == "brpc" or is_usual) and any("://" not in str(each) for each in endpoints)
        self._signature = _signature(theirs.name, own["client_config"]) if speaks_brpc else None
        fetch_list = own["fetch_list"] or local["fetch_list"] or []
        if self._signature:
            known = [each.alias for each in self._signature.fetches]
            for name in set(fetch_list := fetch_list or known) - set(known):
                raise InvalidRequest(f"fetch_list has {name!r}, but client_config has {', '.join(known):.300}.")
        self._aliases = _aliases(local["model_config"]) if local["model_config"] and not endpoints else None
        unit = 1.0 if theirs.hooks_version < (0, 4) else self.unit
        self.theirs, self._model = (
            theirs,
            _model(local["model_config"]) if local["model_config"] and not endpoints else {},
        )
        copies, wait = settings["worker_num"] if settings["build_dag_each_worker"] else 1, own["auto_batching_timeout"]
        super().__init__(
            *inputs,
            name=theirs.name,
            concurrency=own["concurrency"] * copies,
            worker="thread" if dag["is_thread_op"] else "process",
            batch_size=own["batch_size"],
            batch_wait=min(60, wait / 1000) if wait > 0 else _FULL_BATCH_SECONDS,
            timeout=max(0.001, own["timeout"] * unit) if own["timeout"] > 0 else None,
            retry=own["retry"],
            queue_size=dag["channel_size"] or 256,
            server_endpoints=endpoints,
            fetch_list=fetch_list,
        )
        theirs.concurrency, theirs._fetch_names = self.concurrency, self.fetch_list
        theirs.client = self if endpoints or self._model else None

    @property
    def models(self) -> Mapping[str, str | None]:
        return self._model

    @cached_property
    def remote(self) -> Any:
        connect = partial(Brpc, self._signature) if self._signature else None
        return Remote(self.server_endpoints, self.fetch_list, self.timeout, self.api_key, connect)

    def allow_jumps(self) -> None:
        self.when = lambda *inputs: bool(self._inputs(inputs))

    def init_op(self) -> None:
        self.theirs.concurrency_idx = int(os.environ["ROUNDHOUSE_OP_WORKER"]) if self.worker == "process" else None
        self.theirs.init_op()

    def predict(
        self, feed: Any = None, fetch: Sequence[str] | None = None, batch: bool = False, log_id: int = 0, **_: Any
    ) -> Any:
        """Their `client.predict`. Without `batch`, the arrays are one sample."""
        fetch = [fetch] if isinstance(fetch, str) else fetch
        if not isinstance(feed, Mapping):
            feed = concatenated(feed)
        if not batch:
            feed = {
                key: each[None]
                if isinstance(each, np.ndarray) and ".lod" not in key and f"{key}.lod" not in feed
                else each
                for key, each in feed.items()
            }
        if self.server_endpoints:
            return {key: _as_array(each) for key, each in self.remote.predict(feed, fetch, log_id).items()}
        answer = pipeline.call(next(iter(self._model)), feed)
        outputs = [name for name in answer if not name.endswith(".lod")]
        keys = {name: name if name in answer else (self._aliases or {}).get(name, name) for name in fetch or outputs}
        if self._aliases is not None and not answer.keys() & keys.values():  # Paddle then goes by their order
            keys = dict(zip(keys, outputs, strict=False))
        for name in (name for name, key in keys.items() if key not in answer):
            raise OpFailed.of(
                "", "model_error", f"fetch_list has {name!r}, but the model gives {', '.join(outputs):.300}."
            )
        return {
            name + end: answer[key + end] for name, key in keys.items() for end in ("", ".lod") if key + end in answer
        }

    def begin(self, item: Item) -> Any:
        if self.theirs.hooks_version < (0, 4):
            return self.theirs.preprocess(self._inputs(item.inputs)), not self.theirs.client
        result = self.theirs.preprocess(self._inputs(item.inputs), item.number, item.label)
        feed, skip, code, message = _unpacked(result, "preprocess", "feed, skip_process, errcode, errmsg")
        raise_product_error(code, message)
        return feed, skip or not self.theirs.client

    def work(self, items: Sequence[Item], data: list[Any]) -> Any:
        results = [feed for feed, _ in data]
        if self.theirs.hooks_version < (0, 4):  # which has no batches
            results = [feed if skip else self.theirs.process(feed) for feed, skip in data]
            return results if self.batch_size > 1 else results[0]
        batched = [index for index, (feed, skip) in enumerate(data) if not skip and not isinstance(feed, list)]
        for index, (feed, skip) in enumerate(data):
            if not skip and isinstance(feed, list):
                results[index] = [self._process([each], items[index].label) for each in feed]
        if feeds := [results[index] for index in batched]:
            for index, result in zip(
                batched, sliced(self._process(feeds, items[batched[0]].label), feeds), strict=True
            ):
                results[index] = result
        return results if self.batch_size > 1 else results[0]

    def end(self, item: Item, result: Any) -> Any:
        version, inputs = self.theirs.hooks_version, self._inputs(item.inputs)
        if version < (0, 4):
            return self.theirs.postprocess(inputs, result)
        ids = (item.label,) if version < (0, 7) else (item.number, item.label)
        result = self.theirs.postprocess(inputs, result, *ids)
        values, code, message = _unpacked(result, "postprocess", "dict, errcode, errmsg")
        raise_product_error(code, message)
        if self.theirs.get_jump_to_ops() and isinstance(values, dict) and self.theirs.check_jumping(values):
            return {**values, _JUMPED: True}
        return values

    def _process(self, feeds: list[Any], log_id: int) -> Any:
        result = self.theirs.process(feeds, log_id)
        result = (result, 0, "") if isinstance(result, dict) else result
        answer, code, message = _unpacked(result, "process", "dict, error_code, error_info")
        if code := code.value if isinstance(code, Enum) else code:
            raise OpFailed.of("", "op_error", str(message), int(code))
        if not isinstance(answer, dict):
            raise OpFailed.of("", "remote_error", f"process gave {type(answer).__name__}, not a dict.")
        return answer

    def _inputs(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """By the name of the op that gave each. One that jumped here is the only input."""
        usual, jumped = {}, {}
        for op, values in zip(self.inputs, inputs, strict=True):
            if values is None:
                continue
            if _JUMPED not in values:
                if not isinstance(op, Bridge) or op.theirs in self.theirs.get_input_ops():
                    usual[op.name] = values
            elif isinstance(op, Bridge) and self.theirs in op.theirs.get_jump_to_ops():
                jumped[op.name] = {key: each for key, each in values.items() if key != _JUMPED}
        return jumped or usual


def _unpacked(result: Any, hook: str, shape: str) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != len(shape.split(",")):
        raise TypeError(f"{hook} must return ({shape}).")
    return result


def raise_product_error(code: Any, message: object) -> None:
    if code is not None:
        raise OpFailed.of("", "product_error", str(message), int(code.value if isinstance(code, Enum) else code))


def _as_array(value: Any) -> Any:
    try:
        return array if isinstance(value, list) and (array := np.asarray(value)).dtype.kind in "biuf" else value
    except ValueError:
        return value


def _signature(op: str, config: object) -> Signature:
    if not config:
        raise InvalidRequest(
            f"The op {op!r} asks by brpc, which needs a client_config; or set its client_type to grpc."
        )
    path = stored(str(config))
    return Signature.read(read_text(path / CLIENT_CONFIG if path.is_dir() else path), str(config))


def _aliases(config: object) -> dict[str, str] | None:
    """Of a Paddle model's outputs, by their names in its graph. None for any other model."""
    if not ((path := stored(str(config))).is_dir() and SERVER_CONFIG in files_of_model(os.listdir(path))):
        return None
    return {each.name: each.alias for each in Signature.read(read_text(path / SERVER_CONFIG), str(config)).fetches}


def _model(config: object) -> dict[str, str | None]:
    """A model on disk is named after its content, so that new files are a new model."""
    source = path = stored(str(config))
    if not path.exists() and path.suffix != ".onnx":
        return {str(config): None}
    if not (files := [path / name for name in (files_of_model(os.listdir(path)) if path.is_dir() else ())]):
        if len(files := sorted(path.glob("*.onnx")) if path.is_dir() else [path]) != 1 or files[0].suffix != ".onnx":
            raise InvalidRequest(
                f"model_config {config} must be the folder of a Paddle inference model, an ONNX file, a folder with "
                "one, or a served model's name."
            )
        source = files[0]
    digest = hashlib.sha256()
    for each in filter(Path.is_file, files):
        with each.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return {
        f"{re.sub('[^A-Za-z0-9_]', '_', path.absolute().stem):.100}:{digest.hexdigest():.12}": str(source.absolute())
    }
