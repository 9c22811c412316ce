"""Paddle Serving's pipelines, from version 0.7 on, as a layer over `roundhouse.pipeline`. Times are in milliseconds."""

from roundhouse.core.system.extras import require

for _module in ("grpc", "google.protobuf"):
    require(_module, "paddle", "A Paddle Serving pipeline")

from roundhouse.compat.paddle.channel import ChannelData, ChannelDataErrcode, ChannelDataType, ProductErrCode  # noqa: E402
from roundhouse.compat.paddle.client import PipelineClient  # noqa: E402
from roundhouse.compat.paddle.ops import Op, RequestOp, ResponseOp  # noqa: E402
from roundhouse.compat.paddle.server import PipelineServer, WebService  # noqa: E402
from roundhouse.compat.paddle.wire import pipeline_service_pb2  # noqa: E402

__all__ = [
    "ChannelData",
    "ChannelDataErrcode",
    "ChannelDataType",
    "Op",
    "PipelineClient",
    "PipelineServer",
    "ProductErrCode",
    "RequestOp",
    "ResponseOp",
    "WebService",
    "pipeline_service_pb2",
]
