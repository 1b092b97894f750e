"""The supervisor's end of the span exporter. It never waits for that process, and drops spans rather than requests."""

import contextlib
import importlib.util
import os
import socket
import typing
from collections import deque

import msgspec

from engine_wire.errors import StartupError
from engine_wire.system.processes import describe_exit, spawn
from engine_wire.transport.reactor import Reactor

from ..span_exporter.messages import FLUSH_TIMEOUT_S, MAX_PACKET_BYTES, ExporterLaunch, OtlpProtocol, collector_url
from ..telemetry.calls import CallStats
from ..telemetry.log import log, origin
from .messages import Exchange
from .spans import span_of

_MAX_WAITING_SPANS = 2048
_RESTART_PAUSE_S = 10.0
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


def check_tracing(endpoint: str) -> None:
    """Raise StartupError unless spans can be exported. It imports none of the exporter's libraries."""
    is_grpc = _protocol() == "grpc"
    try:
        url = collector_url(endpoint)
        is_valid = url.hostname and url.port != 0 and url.scheme in ("http", "https", "grpc" if is_grpc else "http")
    except ValueError:
        is_valid = False
    if not is_valid:
        example = "grpc://localhost:4317" if is_grpc else "http://localhost:4318/v1/traces"
        raise StartupError(f"Invalid --otlp-traces-endpoint: give a collector's address, such as {example}.")
    with contextlib.suppress(ModuleNotFoundError):
        modules = "opentelemetry.sdk", f"opentelemetry.exporter.otlp.proto.{'grpc' if is_grpc else 'http'}"
        if all(map(importlib.util.find_spec, modules)):
            return
    raise StartupError(
        "--otlp-traces-endpoint needs OpenTelemetry, which is the extra `otel`. In Lockstep's checkout, and with its "
        "environment's pip, run: pip install '.[otel]'"
    )


def _protocol() -> OtlpProtocol:
    for name in _PROTOCOL_VARIABLES:
        if value := os.environ.get(name, "").strip():
            if value not in typing.get_args(OtlpProtocol):
                raise StartupError(f"${name} is {value!r}. It must be grpc or http/protobuf.")
            return typing.cast(OtlpProtocol, value)
    return "grpc"


class _Exporter:
    def __init__(self, endpoint: str) -> None:
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            launch = ExporterLaunch(endpoint, _protocol(), theirs.fileno())
            variables = {"GRPC_VERBOSITY": os.environ.get("GRPC_VERBOSITY", "NONE")}  # it would write to stderr itself
            self.process = spawn("client.span_exporter", launch, fds=[theirs.fileno()], variables=variables)
        self.socket.setblocking(False)


class SpanLink:
    """Only for the main thread, since a child dies with its thread."""

    def __init__(self, reactor: Reactor, endpoint: str, model_name: str) -> None:
        self._reactor = reactor
        self._endpoint = endpoint
        self._model_name = model_name
        self._waiting: deque[bytes] = deque(maxlen=_MAX_WAITING_SPANS)
        self._exporter: _Exporter | None = None
        self._is_closed = False
        self._start()
        reactor.every(1, self._tick)

    def export(self, exchange: Exchange, call: CallStats) -> None:
        self._waiting.append(msgspec.msgpack.encode(span_of(exchange, call, self._model_name)))
        self._send_waiting()

    def close(self) -> None:
        """Give the exporter a moment to send the last spans."""
        self._is_closed = True
        if exporter := self._exporter:

            def has_finished() -> bool:
                self._send_waiting()
                if not self._waiting:
                    with contextlib.suppress(OSError):
                        exporter.socket.shutdown(socket.SHUT_WR)
                return exporter.process.poll() is not None

            self._reactor.poll_until(has_finished, FLUSH_TIMEOUT_S)
            exporter.process.kill()

    def _start(self) -> None:
        self._started_at = self._reactor.ticks
        try:
            self._exporter = _Exporter(self._endpoint)
        except OSError as error:
            log.warning("Cannot start the span exporter: %s", error)

    def _tick(self) -> None:
        if self._is_closed:
            return
        if exporter := self._exporter:
            self._send_waiting()
            with contextlib.suppress(OSError):
                if warning := exporter.socket.recv(MAX_PACKET_BYTES):
                    source = origin(process="spans", pid=exporter.process.pid)
                    log.warning("Exporting spans: %s", warning.decode(), extra=source)
            if (exit_code := exporter.process.poll()) is not None:
                log.warning("The span exporter %s. Another will start.", describe_exit(exit_code))
                exporter.socket.close()
                self._exporter = None
        elif self._reactor.seconds_since(self._started_at) >= _RESTART_PAUSE_S:
            self._start()

    def _send_waiting(self) -> None:
        with contextlib.suppress(OSError):  # it is behind, or has ended
            while self._exporter and self._waiting:
                self._exporter.socket.send(self._waiting[0], socket.MSG_NOSIGNAL)
                self._waiting.popleft()
