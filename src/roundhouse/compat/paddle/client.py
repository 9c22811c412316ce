"""Paddle's `PipelineClient`."""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np

from roundhouse.compat.paddle.wire import PACKAGE, PROFILE, pipeline_service_pb2, spelled, write_tensor
from roundhouse.core import limits


class PipelineClient:
    def __init__(self, api_key: str | None = None) -> None:
        self._metadata = [("authorization", f"Bearer {api_key}")] if api_key else []
        self._threads = ThreadPoolExecutor(32)

    def connect(self, endpoints: Sequence[str]) -> None:
        self._channels = itertools.cycle([grpc.insecure_channel(each, limits.GRPC_OPTIONS) for each in endpoints])

    def predict(
        self,
        feed_dict: Mapping[str, Any],
        fetch: Sequence[str] | None = None,
        asyn: bool = False,
        pack_tensor_format: bool = False,
        use_tensor_bytes: bool = False,
        profile: bool = False,
        log_id: int = 0,
    ) -> Any:
        """The `Response`, or with `asyn` a future of it. As in Paddle, `fetch` has no effect."""
        feed = dict(feed_dict)
        request = pipeline_service_pb2.Request(logid=int(feed.pop("logid", log_id)), clientip=feed.pop("clientip", ""))
        for key, value in feed.items():
            if not pack_tensor_format:
                request.key.append(key)
                request.value.append(value if isinstance(value, str) else spelled(np.asarray(value)))
            elif not key.endswith(".lod"):
                write_tensor(request.tensors.add(name=key, lod=feed.get(f"{key}.lod", ())), value, use_tensor_bytes)
        if profile:
            request.key.append(PROFILE)
            request.value.append("1")
        method = next(self._channels).unary_unary(
            f"/{PACKAGE}.PipelineService/inference", None, pipeline_service_pb2.Response.FromString
        )
        answer: Future[Any] = self._threads.submit(method, request.SerializeToString(), metadata=self._metadata)
        return answer if asyn else answer.result()
