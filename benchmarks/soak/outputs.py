"""Reduces a response of any API to what a fault must not change: no ids, no times and no chunking."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

Json = dict[str, Any]
Output = dict[Any, Any]  # lists by choice and field; or else an error

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "message_stop", "error")


def is_last(event: Json) -> bool:
    """Whether this event ends a stream of Responses or Messages. The other streams end with [DONE]."""
    return event.get("type") in _LAST_EVENTS


def joined(events: Sequence[Json]) -> Output:
    """Merge the events of a stream, or a whole response."""
    whole: Output = defaultdict(list)
    for event in events:
        if error := event.get("response", event).get("error"):
            return {"error": error}
        for index, fields in _choices_of(event):
            for name, value in ({"finish_reason": None} | fields).items():
                whole[index, name] += value or []
    return dict(whole)


def is_start_of(output: Output, expected: Output) -> bool:
    """Check a cut response. A choice that has a finish reason looks complete, and so it must be."""
    return "error" not in output and all(
        values == expected.get((index, name), [])[: None if output[index, "finish_reason"] else len(values)]
        for (index, name), values in output.items()
    )


def _choices_of(event: Json) -> Iterator[tuple[int, Json]]:
    match event:
        case {"choices": choices}:
            for choice in choices:
                message = choice.get("delta") or choice.get("message") or {}
                fields = {name: choice.get(name) for name in ("text", "finish_reason", "prompt_logprobs")}
                said = {"said": message.get("content"), "thought": message.get("reasoning")}
                yield choice["index"], fields | (choice.get("logprobs") or {}) | said
        case {"type": "content_block_delta", "delta": delta}:
            yield 0, delta | {"type": None}
        case {"type": "message_delta", "delta": delta}:
            yield 0, {"finish_reason": delta["stop_reason"]}
        case {"type": "message", "content": blocks}:
            yield 0, {"blocks": blocks, "finish_reason": event["stop_reason"]}
        case {"type": kind, "delta": text}:
            yield 0, {kind: text}
        case {"type": "response.completed" | "response.incomplete" as kind}:
            yield 0, {"finish_reason": kind}
        case {"object": "response", "output": items}:
            yield 0, {"items": [item["content"] for item in items], "finish_reason": event["status"]}
