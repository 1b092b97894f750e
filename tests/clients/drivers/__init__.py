"""A driver for each client, on its defaults. It finds the server and the key in its usual environment variables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import pydantic

MODEL = "scripted"
INSTRUCTIONS = "Be brief."
MAX_TURNS = 3
THINKING = {"type": "enabled", "budget_tokens": 1024}


@dataclass
class Reply:
    """The last turn of a run, as the client reports it."""

    text: str
    thought: str
    output_tokens: int | None
    deltas: list[str] = field(default_factory=list)  # the text of all turns, as it was streamed


class Driver(Protocol):
    def ask(self, question: str, tools: Sequence[Callable] = (), stream: bool = False, think: bool = False) -> Reply:
        """Run until the model calls no more tools. `think` turns on the client's own setting for reasoning."""

    def extract(self, question: str, schema: type[pydantic.BaseModel]) -> pydantic.BaseModel:
        """Ask for structured output, in the client's default way."""

    def is_too_long(self, error: Exception) -> bool:
        """Tell, as a user of the client would, whether the prompt overflowed the context."""


def described(tool):
    """Return a function's name, description and parameters, for the clients that cannot read its signature."""
    parameters = pydantic.TypeAdapter(tool).json_schema()
    return {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters}


def tool_messages(tools, message):
    """Run the calls of a chat message."""
    return [
        {"role": "tool", "tool_call_id": call.id, "content": _run(tools, call.function.name, call.function.arguments)}
        for call in message.tool_calls or []
    ]


def results_of_calls(tools, items):
    """Run the calls among the items of a response."""
    return [
        {"type": "function_call_output", "call_id": item.call_id, "output": _run(tools, item.name, item.arguments)}
        for item in items
        if item.type == "function_call"
    ]


def thought_in(items):
    return "".join(part.text for item in items if item.type == "reasoning" for part in item.content)


def _run(tools, name, arguments):
    [tool] = (each for each in tools if each.__name__ == name)
    return pydantic.TypeAdapter(tool).validate_json(arguments)
