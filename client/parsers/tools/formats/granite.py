"""Granite 3: <|tool_call|>[{"name": "f", "arguments": {…}}]. Its templates ask for calls, and cannot write them."""

from ..call_format import SAMPLE_NAME
from ..object_format import ObjectFormat

GRANITE = ObjectFormat(
    name="granite",
    written_as=rf'<\|tool_call\|>\s*\[\s*\{{[^<]*"name":\s*"{SAMPLE_NAME}"',
    asked_as=r"<\|tool_call\|>",
    begin="<|tool_call|>[",
    between="}, ",
    end="}]",
    openers=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 writes the second
    tokens=("<|tool_call|>",),
    needs_marker=False,
    has_tool_role=True,
)
