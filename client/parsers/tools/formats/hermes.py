"""Hermes, Qwen2.5, Qwen3 and Granite 4: <tool_call>{"name": "f", "arguments": {…}}</tool_call>."""

from ..call_format import SAMPLE_NAME
from ..object_format import ObjectFormat

HERMES = ObjectFormat(
    name="hermes",
    written_as=rf'<tool_call>\s*\[?\s*\{{[^<]*"name":\s*"{SAMPLE_NAME}"',
    asked_as=r"<tool_call>\s*\[?\s*\{",
    begin="<tool_call>\n",
    between="}\n</tool_call>\n<tool_call>\n",
    end="}\n</tool_call>",
    openers=("<tool_call>",),
    closers=("</tool_call>",),
    tokens=("<tool_call>", "</tool_call>"),
)
