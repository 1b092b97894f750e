"""Kimi K2: in a section, <|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{…}<|tool_call_end|>."""

import re

from ..call_format import NAME, NAME_CHARACTERS, NUMBER, SAMPLE_NAME, CallFormat
from ..scanner import Reading, Scanner

_SECTION, _END_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL, _ARGUMENTS, _END_CALL = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_ID = f"functions.{NAME}:{NUMBER}"


class _Kimi(CallFormat):
    def read_head(self, scanner: Scanner) -> Reading[str]:
        """The model's own number is not used, since it may repeat one."""
        call_id = yield from scanner.take_all(NAME_CHARACTERS)
        name = re.sub(r":\d+\Z", "", call_id.removeprefix("functions."))
        return name if (yield from scanner.expect(_ARGUMENTS)) else ""


KIMI_K2 = _Kimi(
    name="kimi_k2",
    written_as=rf"<\|tool_call_begin\|>\s*functions\.{SAMPLE_NAME}:",
    begin=_SECTION + _CALL,
    head=_ID + _ARGUMENTS,
    between=_END_CALL + _CALL,
    end=_END_CALL + _END_SECTION,
    openers=(_SECTION, _CALL),
    closers=(_END_CALL, _END_SECTION),
    tokens=(_SECTION, _CALL, _ARGUMENTS, _END_CALL, _END_SECTION),
    numbered_id=_ID,
)
