"""Pipelines' traces as OpenTelemetry spans. The SDK reads its own `OTEL_*` variables, and sends from a thread."""

import os

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from roundhouse.core.events import STAGES
from roundhouse.core.system import logs
from roundhouse.pool.telemetry.runs import Run


class Spans:
    def __init__(self) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "roundhouse")})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("roundhouse")

    def export(self, model: str, run: Run) -> None:
        def at(seconds: float) -> int:
            return round(1e9 * (run.began + seconds))

        caller = TraceContextTextMapPropagator().extract({"traceparent": logs.trace_parent.get()})
        facts = {"roundhouse.request_id": run.id}
        whole, end = self._tracer.start_span(model, caller, SpanKind.SERVER, facts, start_time=at(0)), 0.0
        for op, start, *seconds, code in run.spans:
            stages = {f"roundhouse.{stage}_seconds": each for stage, each in zip(STAGES, seconds, strict=True)}
            span = self._tracer.start_span(op, set_span_in_context(whole), attributes=stages, start_time=at(start))
            if code:
                span.set_status(StatusCode.ERROR, code)
            span.end(at(start + sum(seconds)))
            end = max(end, start + sum(seconds))
        if run.failure:
            whole.set_status(StatusCode.ERROR, run.failure["code"])
        whole.end(at(max(end, run.seconds)))

    def close(self) -> None:
        self._provider.shutdown()
