"""DeepSeek V3, R1 and V3.1: in a section, each call's name and JSON between tokens. V3 and R1 fence the JSON."""

from dataclasses import replace

from ..call_format import NAME, SAMPLE_NAME, CallFormat

_SECTION, _END_SECTION = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _SEPARATOR, _END_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"

DEEPSEEK_V31 = CallFormat(
    name="deepseek_v31",
    written_as=f"{_CALL}{SAMPLE_NAME}{_SEPARATOR}",
    begin=_SECTION + _CALL,
    head=NAME + _SEPARATOR,
    between=_END_CALL + _CALL,
    end=_END_CALL + _END_SECTION,
    openers=(_SECTION, _CALL),
    closers=(_END_CALL, _END_SECTION),
    tokens=(_SECTION, _CALL, _SEPARATOR, _END_CALL, _END_SECTION),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseek_v3",
    written_as=f"{_CALL}function{_SEPARATOR}{SAMPLE_NAME}",
    head=f"function{_SEPARATOR}{NAME}\n```json\n",
    between=f"\n```{_END_CALL}\n{_CALL}",
    end=f"\n```{_END_CALL}{_END_SECTION}",
    closers=(f"```{_END_CALL}", f"```\n{_END_CALL}", _END_CALL, _END_SECTION),
)
