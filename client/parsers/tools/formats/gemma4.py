"""Gemma 4: <|tool_call>call:f{k:<|"|>v<|"|>}<tool_call|>."""

from ..arguments.quoted import Quoted
from ..call_format import NAME, SAMPLE_NAME, CallFormat

GEMMA4 = CallFormat(
    name="gemma4",
    written_as=rf"<\|tool_call>call:{SAMPLE_NAME}\{{",
    begin="<|tool_call>",
    head=f"call:{NAME}",
    arguments=Quoted('<|"|>'),
    between="<tool_call|><|tool_call>",
    end="<tool_call|>",
    openers=("<|tool_call>",),
    closers=("<|tool_response>", "<tool_call|>"),  # the model ends its turn with the first
    tokens=("<|tool_call>", "<tool_call|>", '<|"|>'),
)
