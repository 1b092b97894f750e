"""Llama 3: {"name": "f", "parameters": {…}}, at the start of the reply."""

from ..call_format import NAME, SAMPLE_NAME
from ..object_format import ObjectFormat

LLAMA3 = ObjectFormat(
    name="llama3_json",
    written_as=rf'\{{"name":\s*"{SAMPLE_NAME}",\s*"parameters"',
    begin="",
    head=f'{{"name": "{NAME}", "parameters":',
    between="}; ",
    end="}",
    openers=("<|python_tag|>",),
    tokens=("<|python_tag|>",),
    needs_marker=False,
)
