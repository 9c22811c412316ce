"""Graphs of ops. A pipeline's file imports from here; `docs/pipelines.md` is the manual."""

from roundhouse.core.callers import current_request
from roundhouse.pipeline.context import call, cancelled, stream
from roundhouse.pipeline.graph import Pipeline
from roundhouse.pipeline.ops import ModelOp, Op, ReadOp, op

__all__ = ["ModelOp", "Op", "Pipeline", "ReadOp", "call", "cancelled", "current_request", "op", "stream"]
