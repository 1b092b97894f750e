"""Detects what a chat template drops: each piece of a conversation gets a tag, which must appear in the prompt."""

import re
import secrets
from typing import Any

from engine_wire.errors import InvalidRequestError

from ...parsers.tools.prompting import Message, function_of, with_fields
from .messages import TemplateInput

_PREFIX = f"{secrets.randbits(64):020}"  # digits pass through every filter unchanged
_TAG = re.compile(_PREFIX + r"(\d{6})")


class Trace:
    """A tagged copy of a conversation. Tags come last in each text, so they survive if reasoning is stripped."""

    def __init__(self, given: TemplateInput, *, call_text_is_reasoning: bool = False) -> None:
        """With `call_text_is_reasoning`, the text beside a tool call may be dropped once the assistant has replied."""
        self._pieces: list[tuple[str, str]] = []  # by tag: the request's field, and the piece's name in an error
        self._tagged_ids: dict[str, str] = {}
        numbered = enumerate(given.messages)
        replies = (n for n, each in numbered if each["role"] == "assistant" and "tool_calls" not in each)
        self._reasoning_end = max(replies, default=0) if call_text_is_reasoning else 0
        self.tagged = TemplateInput(
            [self._message(*each) for each in enumerate(given.messages)],
            given.tools and [self._named(tool, "tools", f"tools[{n}]") for n, tool in enumerate(given.tools)],
            [self._document(*each) for each in enumerate(given.documents)],
        )

    def check(self, prompt: str) -> None:
        """Raise an error that names the first piece that the prompt lacks."""
        shown = set(map(int, _TAG.findall(prompt)))
        for number, (field, name) in enumerate(self._pieces):
            if number not in shown:
                raise InvalidRequestError(f"The chat template would leave {name} out of the prompt.", field)

    def _tag(self, field: str, name: str) -> str:
        self._pieces.append((field, name))
        return f"{_PREFIX}{len(self._pieces) - 1:06}"

    def _message(self, index: int, message: Message) -> Message:
        tagged, role, where = dict(message), message["role"], f"messages[{index}]"
        if isinstance(call_id := message.get("tool_call_id"), str):
            tagged["tool_call_id"] = self._tagged_ids.get(call_id, call_id)
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            tagged["tool_calls"] = [self._call(call, f"{where}.tool_calls[{n}]") for n, call in calls]
            if index < self._reasoning_end:
                return tagged
        if message["content"].strip() or role == "tool":  # an empty result still says that the call has ended
            tagged["content"] += self._tag("messages", f"{where}, which has the role {role[:40]!r},")
        return tagged

    def _call(self, call: Message, where: str) -> Message:
        arguments: Any = call["function"]["arguments"]
        if arguments and isinstance(arguments, dict | str):
            tag = self._tag("messages", f"the arguments of {where}")
            arguments = arguments + tag if isinstance(arguments, str) else arguments | {"tag": tag}
        tagged = with_fields(self._named(call, "messages", where), arguments=arguments)
        # Kimi's templates show the name only as part of the id.
        if isinstance(call_id := call.get("id"), str) and (name := f".{call['function']['name']}:") in call_id:
            tagged["id"] = self._tagged_ids[call_id] = call_id.replace(name, f".{tagged['function']['name']}:", 1)
        return tagged

    def _named(self, tool: Message, field: str, where: str) -> Message:
        return with_fields(tool, name=f"{function_of(tool).get('name')}{self._tag(field, where)}")

    def _document(self, index: int, document: Message) -> Message:
        """Tag a document's text, or else its longest value. A template may skip its title or id."""
        texts = {key: value for key, value in document.items() if isinstance(value, str)}
        key = "text" if "text" in texts else max(texts, key=lambda each: len(texts[each]), default="text")
        return document | {key: texts.get(key, "") + self._tag("documents", f"documents[{index}]")}


def without_tags(text: str) -> str:
    return _TAG.sub("", text)
