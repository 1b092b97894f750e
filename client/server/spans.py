"""Describes a call as a span, with the attributes that vLLM gives its `llm_request`."""

import time
from collections.abc import Mapping

from engine_wire.faults.incidents import IncidentSummary

from ..span_exporter.messages import Attributes, Span, SpanEvent
from ..telemetry.calls import CallStats
from .access_log import ending_of
from .messages import Exchange

_Optional = Mapping[str, str | int | float | None]


def span_of(exchange: Exchange, call: CallStats, model_name: str) -> Span:
    head, ending = exchange.head, ending_of(exchange, call)
    error = (exchange.error or ending) if ending in ("error", "lost") else None
    attributes = {
        "gen_ai.request.id": head.id,
        "gen_ai.latency.e2e": exchange.ended_at - head.arrived_at,
        "http.request.method": head.method,
        "http.route": head.route,
        "http.response.status_code": exchange.status,
        "error.type": error,
        "lockstep.ended": ending,
        "lockstep.incident.id": exchange.incident,
        **(_generation(exchange, call, model_name) if call.requests else {}),
    }
    to_unix = time.time() - time.monotonic()
    start, end = head.arrived_at + to_unix, exchange.ended_at + to_unix
    events = [_event(incident, start) for incident in call.incidents]
    return Span(head.trace_context, start, end, _known(attributes), events, error)


def _generation(exchange: Exchange, call: CallStats, model_name: str) -> _Optional:
    first, began_at, first_token_at = call.requests[0], call.began_at, call.first_token_at
    params, ended_at = first.params, max(each.ended_at or exchange.ended_at for each in call.requests)
    return {
        "gen_ai.response.model": params.adapter or model_name,
        "gen_ai.request.max_tokens": params.max_tokens,
        "gen_ai.request.temperature": 1.0 if params.temperature is None else params.temperature,
        "gen_ai.request.top_p": 1.0 if params.top_p is None else params.top_p,
        "gen_ai.request.n": params.n,
        "gen_ai.usage.prompt_tokens": call.num_prompt_tokens,
        "gen_ai.usage.completion_tokens": call.num_generated_tokens,
        "gen_ai.latency.time_in_queue": _between(first.arrived_at, began_at),
        "gen_ai.latency.time_to_first_token": _between(exchange.head.arrived_at, first_token_at),
        "gen_ai.latency.time_in_model_prefill": _between(began_at, first_token_at),
        "gen_ai.latency.time_in_model_decode": _between(first_token_at, ended_at),
        "gen_ai.latency.time_in_model_inference": _between(began_at, ended_at),
        "lockstep.cached_tokens": call.num_cached_tokens,
        "lockstep.engine_id": first.request_id,
    }


def _event(incident: IncidentSummary, start: float) -> SpanEvent:
    """The summary is left out, since it may quote an exception or name somebody else's request."""
    attributes = {
        "lockstep.incident.id": incident.id,
        "lockstep.incident.kind": incident.kind,
        "lockstep.incident.recovered_after_s": incident.recovered_after_s,
    }
    return SpanEvent("incident", max(incident.created, start), _known(attributes))


def _between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else max(end - start, 0.0)


def _known(attributes: _Optional) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
