"""`PipelineServer` and `WebService`. Under Roundhouse they declare a pipeline; in a script, they start it."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from roundhouse.compat.paddle.bridge import Bridge
from roundhouse.compat.paddle.ops import Op, RequestOp, ResponseOp
from roundhouse.compat.paddle.service import Service
from roundhouse.compat.paddle.settings import read_settings
from roundhouse.core.errors import InvalidRequest
from roundhouse.pipeline.loading import Served, is_loading


class PipelineServer:
    bridge = Bridge

    def __init__(self, name: str | None = None) -> None:
        self._name, self._response, self._service = name, None, None

    def set_response_op(self, response_op: ResponseOp) -> None:
        self._response = response_op  # type: ignore[assignment]

    def prepare_server(self, yml_file: str | None = None, yml_dict: Mapping[str, Any] | None = None) -> None:
        self._service = Service(self._name, self._response, read_settings(yml_file, yml_dict), self.bridge)  # type: ignore

    def run_server(self) -> None:
        if not self._service:
            raise InvalidRequest("Call prepare_server, or prepare_pipeline_config, first.")
        if is_loading():
            raise Served
        command = [sys.executable, "-P", "-m", "roundhouse", "pipeline", "serve", os.path.abspath(sys.argv[0])]
        sys.stdout.flush()
        if sys.platform != "win32":
            os.execv(command[0], command)
        sys.exit(subprocess.call(command))


class WebService:
    def __init__(self, name: str = "default_service") -> None:
        self.name, self._server = name, PipelineServer(name)

    def get_pipeline_response(self, read_op: RequestOp) -> Op:
        raise NotImplementedError("A WebService must have get_pipeline_response, which returns its last op.")

    def prepare_pipeline_config(self, yml_file: str | None = None, yml_dict: Mapping[str, Any] | None = None) -> None:
        self._server.set_response_op(ResponseOp([self.get_pipeline_response(RequestOp())]))
        self._server.prepare_server(yml_file, yml_dict)

    def run_service(self) -> None:
        self._server.run_server()
