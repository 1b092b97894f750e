"""Accounts for each HTTP request that has ended: in the metrics, with one line in the log, and with a span."""

import json
import logging
import re
from collections.abc import Callable

from ..telemetry.calls import CallStats
from ..telemetry.instruments import Instruments
from ..telemetry.log import access_log, log, origin
from .messages import Exchange

MAX_LINES_PER_S = 1000  # about requests that did not reach the engine, which cost their sender next to nothing
_PROBES = frozenset(["/health", "/live", "/metrics"])
_POLLED = _PROBES | {"/", "/status", "/history", "/incidents", "/incidents/{id}"}
_PLAIN_WORD = re.compile(r"[\w.,:/@+-]+", re.ASCII)


def quoted(value: object) -> str:
    """Return a value as one word of a log line, so that a caller's id cannot pose as other fields."""
    text = ",".join(value) if isinstance(value, list) else str(value)
    return text if _PLAIN_WORD.fullmatch(text) else json.dumps(text)


class AccessLog:
    def __init__(self, instruments: Instruments, export: Callable[[Exchange, CallStats], None] | None = None) -> None:
        self._instruments = instruments
        self._export = export
        self._num_lines = 0  # in this second

    def add(self, exchange: Exchange, call: CallStats | None, pid: int) -> None:
        """Account for a request of the HTTP process `pid`, with its call if it made one."""
        head = exchange.head
        if head.route not in _PROBES and exchange.status:
            self._instruments.count_http(head.route, head.method, exchange.status, exchange.ended_at - head.arrived_at)
        if call and self._export:
            self._export(exchange, call)
        level = logging.DEBUG if head.route in _POLLED else logging.INFO
        if not access_log.isEnabledFor(level):
            return
        was_admitted = bool(call and call.requests)
        self._num_lines += not was_admitted
        if was_admitted or self._num_lines <= MAX_LINES_PER_S:
            details = _details(exchange, call)
            words = " ".join(f"{name}={quoted(value)}" for name, value in details.items())
            fields = {"method": head.method, "route": head.route, "status": exchange.status} | details
            extra = origin(process="http", pid=pid) | {"fields": fields, "is_routine": True}
            access_log.log(level, "%s %s %s %s", head.method, head.route, exchange.status or "-", words, extra=extra)

    def end_second(self) -> None:
        if (num_dropped := self._num_lines - MAX_LINES_PER_S) > 0:
            text = "%d more requests in this second, none of which reached the engine, are only counted in /metrics"
            log.warning(text, num_dropped, extra={"is_routine": True})
        self._num_lines = 0


def ending_of(exchange: Exchange, call: CallStats | None) -> str:
    if exchange.status is None:
        return "lost"
    if exchange.has_left:
        return "disconnected"
    if exchange.error or exchange.status >= 400:
        return "error"
    return (call and call.finish_reason) or "ok"


def _details(exchange: Exchange, call: CallStats | None) -> dict[str, object]:
    head = exchange.head
    details: dict[str, object] = {"request_id": head.id, "ended": ending_of(exchange, call), "error": exchange.error}
    if call and call.requests:
        details |= {
            "prompt_tokens": call.num_prompt_tokens,
            "cached_tokens": call.num_cached_tokens,
            "generated_tokens": call.num_generated_tokens,
            "first_token_s": call.first_token_at and round(call.first_token_at - head.arrived_at, 3),
        }
    incident_ids = [*(each.id for each in (call.incidents if call else ())), exchange.incident]
    details |= {
        "total_s": round(exchange.ended_at - head.arrived_at, 3),
        "incidents": list(dict.fromkeys(filter(None, incident_ids))) or None,
        "engine_id": call.requests[0].request_id if call and call.requests else None,
        "address": head.address,
    }
    return {name: value for name, value in details.items() if value is not None}
