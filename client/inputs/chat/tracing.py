"""Finding what a chat template drops: each piece of a conversation gets a tag, which the prompt must then hold."""

import re
import secrets
from typing import Any

from engine_wire.errors import InvalidRequestError

from ...parsers.tools.prompting import Message, function_of, with_fields
from .messages import TemplateInput

_PREFIX = f"{secrets.randbits(64):020}"  # digits pass through every filter unchanged
_TAG = re.compile(_PREFIX + r"(\d{6})")


class Trace:
    """`tagged` is a copy of the conversation. Its tags come last in each text, so stripping a thought spares them."""

    def __init__(self, given: TemplateInput, *, call_text_is_thought: bool = False) -> None:
        """With `call_text_is_thought`, the text that comes with a call may go once the assistant has answered."""
        self._pieces: list[tuple[str, str]] = []  # by tag: the request's field, and the piece's name in an error
        self._tagged_ids: dict[str, str] = {}
        answers = (
            n for n, each in enumerate(given.messages) if each["role"] == "assistant" and "tool_calls" not in each
        )
        self._thoughts_end = max(answers, default=0) if call_text_is_thought else 0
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
            if index < self._thoughts_end:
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
        """A template may skip a document's title or id, but not its text, which is taken to be its longest value."""
        texts = {key: value for key, value in document.items() if isinstance(value, str)}
        key = "text" if "text" in texts else max(texts, key=lambda each: len(texts[each]), default="text")
        return document | {key: texts.get(key, "") + self._tag("documents", f"documents[{index}]")}


def without_tags(text: str) -> str:
    return _TAG.sub("", text)
