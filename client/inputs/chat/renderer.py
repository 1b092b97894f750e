"""Renders a chat template, and finds the rewrites with which it drops nothing from a conversation."""

import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

from engine_wire.errors import InvalidRequestError

from ...parsers.tools.call_format import CallFormat
from ...parsers.tools.prompting import Message
from .contents import parts_of
from .control_tokens import unmarked
from .messages import REASONING_KEYS, TemplateInput
from .rewrites import Rewrite, rewritten
from .tracing import Trace, without_tags

Options = Mapping[str, Any]  # keywords of apply_chat_template

_SAMPLE = "sample words"
_DUMP = re.compile(r"""['"]type['"]""")


class Renderer:
    def __init__(self, wrapper: Any, placeholder: str) -> None:
        self._wrapper = wrapper
        self._placeholder = placeholder
        parts = [{"type": "text", "text": _SAMPLE}]
        self._needs_parts = not self._shows(_SAMPLE, _SAMPLE) and self._shows(_SAMPLE, parts)
        self._takes_images = bool(placeholder) and self._shows(placeholder, [{"type": "image"}])
        # Magistral's template reads a thought only from a part. One that prints any list shows the part's type too.
        keys, parts = dict.fromkeys(REASONING_KEYS, _SAMPLE), [_thought_part(_SAMPLE), {"type": "text", "text": "a"}]
        with_keys, with_parts = self._reply_with(content="a", **keys), self._reply_with(content=parts)
        self._needs_thought_part = _SAMPLE not in with_keys and _SAMPLE in with_parts and not _DUMP.search(with_parts)

    def render(self, given: TemplateInput, options: Options) -> str:
        messages = list(map(self._in_parts, given.messages))
        try:
            text: str = self._wrapper.apply_chat_template(
                messages, tools=given.tools, documents=given.documents or None, tokenize=False, **options
            )
        except Exception as error:
            raise _rejection(error) from None
        return text

    def find_rewrites(
        self, trace: Trace, options: Options, form: CallFormat, always: Set[Rewrite], allowed: Iterable[Rewrite]
    ) -> Set[Rewrite]:
        """Return the rewrites that the traced conversation needs, or raise the error that none of them fixes.

        Rewrites are added until the prompt is complete. Then the unnecessary ones are removed, the last first.
        """
        tried: list[tuple[TemplateInput, InvalidRequestError | None]] = []

        def error_with(rewrites: Set[Rewrite]) -> InvalidRequestError | None:
            try:
                candidate = rewritten(trace.tagged, rewrites, form)
            except (TypeError, ValueError, RecursionError) as error:  # a value that JSON cannot hold
                return _rejection(error)
            for earlier, outcome in tried:  # most rewrites leave most conversations as they are
                if earlier == candidate:
                    return outcome
            tried.append((candidate, self._error_in(candidate, trace, options)))
            return tried[-1][1]

        added: list[Rewrite] = []
        untried = (each for each in allowed if each not in always)
        while error := error_with({*always, *added}):
            if (rewrite := next(untried, None)) is None:
                raise error
            added.append(rewrite)
        needed = {*always, *added}
        for rewrite in reversed(added[:-1]):
            if error_with(needed - {rewrite}) is None:
                needed.remove(rewrite)
        return needed

    def _error_in(self, candidate: TemplateInput, trace: Trace, options: Options) -> InvalidRequestError | None:
        try:
            trace.check(self.render(candidate, options))
        except InvalidRequestError as error:
            return InvalidRequestError(str(error), error.param)  # without the traceback, which holds the prompt
        return None

    def _in_parts(self, message: Message) -> Message:
        """Convert content to parts only where needed, since a template may accept parts only in some roles."""
        placeholder = self._placeholder if self._takes_images else ""
        if self._needs_thought_part and message["role"] == "assistant" and message.get("thinking"):
            parts = parts_of(message["content"], placeholder)
            return message | {"content": [_thought_part(message["thinking"]), *parts]}
        if self._needs_parts or (placeholder and placeholder in message["content"]):
            return message | {"content": parts_of(message["content"], placeholder)}
        return message

    def _shows(self, text: str, content: object) -> bool:
        return text in self._sample({"role": "user", "content": content})

    def _reply_with(self, **fields: object) -> str:
        return self._sample({"role": "user", "content": "a"}, {"role": "assistant", **fields})

    def _sample(self, *messages: Message) -> str:
        try:
            return str(self._wrapper.apply_chat_template(list(messages), tokenize=False))
        except Exception:
            return ""


def _thought_part(thought: str) -> dict[str, str]:
    return {"type": "thinking", "thinking": thought}


def _rejection(error: Exception) -> InvalidRequestError:
    reason = without_tags(unmarked(str(error)[:1000]))[:200]
    return InvalidRequestError(f"The chat template refused the messages: {reason}", "messages")
