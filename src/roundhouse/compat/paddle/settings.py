"""`config.yml`."""

import os
from collections.abc import Mapping
from typing import Any

import yaml

from roundhouse.core import limits
from roundhouse.core.checks import check_keys, check_number, check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.pipeline.loading import stored

_TOP: dict[str, Any] = {
    "rpc_port": None,
    "http_port": None,
    "worker_num": 1,
    "build_dag_each_worker": False,
    "dag": {},
    "op": {},
}
_DAG: dict[str, Any] = {
    "is_thread_op": True,
    "retry": 1,
    "client_type": None,
    "use_profile": False,
    "channel_size": 0,
    "tracer": {},
    "channel_recv_frist_arrive": False,
    "enable_prometheus": False,
    "prometheus_port": 19393,
}
_OP: dict[str, Any] = {
    "concurrency": 1,
    "timeout": -1,
    "retry": 1,
    "batch_size": 1,
    "auto_batching_timeout": -1,
    "server_endpoints": None,
    "client_type": None,
    "client_config": None,
    "fetch_list": None,
    "local_service_conf": {},
}
# All but the first three tune Paddle's own predictor. A served model has a strategy instead.
_LOCAL = dict.fromkeys(
    [
        *("model_config", "client_type", "fetch_list", "devices", "device_type", "thread_num", "workdir", "mem_optim"),
        *("ir_optim", "precision", "use_mkldnn", "mkldnn_cache_capacity", "mkldnn_op_list", "mkldnn_bf16_op_list"),
        *("use_calib", "min_subgraph_size", "use_profile"),
    ]
)
_EARLY = {
    "port": "rpc_port",
    "use_multithread": "is_thread_op",
    "profile": "use_profile",
    "retry": "retry",
    "client_type": "client_type",
}


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key.value, str) and key.value != "<<"]
        for key in {key for key in keys if keys.count(key) > 1}:
            raise yaml.YAMLError(f"the key {key!r:.80} is given twice, from line {node.start_mark.line + 1} on")
        return super().construct_mapping(node, deep)


def read_settings(path: str | os.PathLike[str] | None, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """With every key present."""
    if (path is None) == (given is None):
        raise InvalidRequest("Give either yml_file or yml_dict.")
    try:
        if path is not None:
            if stored(path).stat().st_size > limits.CONFIG_BYTES:
                raise InvalidRequest(f"It is over {limits.CONFIG_BYTES} bytes.")
            given = yaml.load(stored(path).read_bytes(), _Loader)
        return _checked(given)
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path or 'yml_dict'}: {' '.join(str(error).split()):.400}") from None


def op_settings(name: str, given: Any) -> dict[str, Any]:
    settings = _filled(f"op.{name}", given, _OP)
    settings["local_service_conf"] = _filled(f"op.{name}.local_service_conf", settings["local_service_conf"], _LOCAL)
    for key in ("timeout", "auto_batching_timeout"):
        check_number(f"op.{name}.{key}", settings[key], -1, 1000 * limits.SECONDS)
    return settings


def _checked(given: Any) -> dict[str, Any]:
    check_keys("the config", given, [*_TOP, *_EARLY])
    early = {_EARLY[key]: value for key, value in given.items() if key in _EARLY}
    top = {"rpc_port": early.pop("rpc_port", None)} | {key: value for key, value in given.items() if key in _TOP}
    settings = _filled("the config", top, _TOP)
    settings["dag"] = dag = _filled("dag", settings["dag"], _DAG | early)
    dag["tracer"] = _filled("dag.tracer", dag["tracer"], {"interval_s": -1})
    check_keys("op", settings["op"], settings["op"] if isinstance(settings["op"], dict) else ())
    settings["op"] = {str(name): op_settings(name, each) for name, each in settings["op"].items()}
    ports = {"rpc_port": settings["rpc_port"], "http_port": settings["http_port"]}
    ports = {key: port for key, port in ports.items() if port not in (None, -1, 0)}
    if not ports:
        raise InvalidRequest("Give rpc_port, http_port or both.")
    ports |= {"dag.prometheus_port": dag["prometheus_port"]} if dag["enable_prometheus"] else {}
    for key, port in ports.items():
        check_whole(key, port, 1024, 65535)
    if len(set(ports.values())) < len(ports):
        raise InvalidRequest(f"{' and '.join(ports)} must differ.")
    protocols = {"rpc_port": "grpc", "http_port": "paddle", "dag.prometheus_port": "metrics"}
    settings["ports"] = {protocols[key]: port for key, port in ports.items()}
    check_whole("worker_num", settings["worker_num"], 1, limits.OPEN_ITEMS)
    check_whole("dag.retry", dag["retry"], 1, 100)
    check_whole("dag.channel_size", dag["channel_size"], 0, limits.OPEN_ITEMS)
    check_number("dag.tracer.interval_s", dag["tracer"]["interval_s"], -1, limits.SECONDS)
    return settings


def _filled(where: str, given: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    check_keys(where, given := {} if given is None else given, defaults)
    for key, value in given.items():
        if isinstance(defaults[key], bool) and value is not None and not isinstance(value, bool):
            raise InvalidRequest(f"{key} must be True or False, not {value!r:.80}.")
    return {**defaults, **{key: value for key, value in given.items() if value is not None}}
