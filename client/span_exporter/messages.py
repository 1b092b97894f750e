"""What the supervisor and the span exporter tell each other, one message in each packet of a socket pair."""

import urllib.parse
from typing import Literal

from msgspec import Struct

MAX_PACKET_BYTES = 2**16
FLUSH_TIMEOUT_S = 2.0

Attributes = dict[str, str | int | float]
OtlpProtocol = Literal["grpc", "http/protobuf"]


class ExporterLaunch(Struct, frozen=True):
    endpoint: str
    protocol: OtlpProtocol
    socket_fd: int  # spans come in, and warnings go out as text


def collector_url(endpoint: str) -> urllib.parse.SplitResult:
    return urllib.parse.urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")


class SpanEvent(Struct, frozen=True):
    name: str
    time: float  # Unix, like those of the span
    attributes: Attributes


class Span(Struct, frozen=True):
    """A span that has ended."""

    trace_context: dict[str, str]  # the caller's W3C headers
    start: float
    end: float
    attributes: Attributes
    events: list[SpanEvent]
    error: str | None
