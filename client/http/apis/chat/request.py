"""Parses a chat completion request. The neutral request has its names and shapes, so only aliases change."""

from typing import Any

from ..aliases import Fields
from ..chat_request import ChatRequest


def parse_chat(body: dict[str, Any]) -> ChatRequest:
    return ChatRequest(Fields(body))
