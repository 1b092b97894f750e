"""Hands the supervisor's spans to OpenTelemetry's SDK, which samples, batches and sends them."""

import contextlib
import logging
import math
import socket
import time
import urllib.parse

import msgspec
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .messages import MAX_PACKET_BYTES, ExporterLaunch, OtlpProtocol, Span, collector_url
from .redaction import redacted

_WARNING_PAUSE_S = 60.0
_MAX_WARNING_CHARS = 1000


class _Warnings(logging.Handler):
    """Sends the SDK's complaints to the log, one a minute, since a dead collector causes no end of them."""

    def __init__(self, link: socket.socket, url: urllib.parse.SplitResult) -> None:
        super().__init__()
        self._link = link
        self._url = url
        self._sent_at = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() - self._sent_at >= _WARNING_PAUSE_S:
            self._sent_at = time.monotonic()
            text = redacted(record.getMessage(), self._url)[:_MAX_WARNING_CHARS]
            with contextlib.suppress(OSError):
                self._link.send(text.encode(errors="replace"), socket.MSG_DONTWAIT)


def export_spans(launch: ExporterLaunch) -> None:
    """Run until the supervisor closes its end, and then send what is left."""
    link = socket.socket(fileno=launch.socket_fd)
    url = collector_url(launch.endpoint)
    logging.basicConfig(handlers=[_Warnings(link, url)])
    logging.getLogger("opentelemetry.trace.span").disabled = True  # it quotes a caller's malformed tracestate
    resource = Resource.create({SERVICE_NAME: "lockstep"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(url, launch.protocol)))
    tracer = provider.get_tracer("lockstep")
    while packet := link.recv(MAX_PACKET_BYTES):
        _record(tracer, msgspec.msgpack.decode(packet, type=Span))
    provider.shutdown()


def _exporter(url: urllib.parse.SplitResult, protocol: OtlpProtocol) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        return GrpcExporter(url.geturl(), insecure=url.scheme != "https")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter

    return HttpExporter(url._replace(path=url.path if url.path.strip("/") else "/v1/traces").geturl())


def _record(tracer: Tracer, ended: Span) -> None:
    parent = TraceContextTextMapPropagator().extract(ended.trace_context)
    span = tracer.start_span("llm_request", parent, SpanKind.SERVER, ended.attributes, start_time=_ns(ended.start))
    for event in ended.events:
        span.add_event(event.name, event.attributes, _ns(event.time))
    if ended.error:
        span.set_status(StatusCode.ERROR, ended.error)
    span.end(_ns(ended.end))


def _ns(seconds: float) -> int:
    return round(seconds * 1e9)
