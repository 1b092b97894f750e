"""Qwen3-Coder, Qwen3.5 and Nemotron 3: <tool_call><function=f><parameter=k>v</parameter>…, a line each."""

from ..arguments.tagged import Tagged
from ..call_format import NAME, SAMPLE_NAME, CallFormat

QWEN3_CODER = CallFormat(
    name="qwen3_coder",
    written_as=rf"<tool_call>\s*<function={SAMPLE_NAME}>\s*<parameter=",
    asked_as=r"<tool_call>\s*<function=",
    begin="<tool_call>\n<function=",
    head=f"{NAME}>\n",
    arguments=Tagged(
        first="<parameter=", after_key=">", pad="\n", closer="</parameter>", gap="\n", has_python_words=True
    ),
    between="</function>\n</tool_call>\n<tool_call>\n<function=",
    end="</function>\n</tool_call>",
    openers=("<tool_call>", "<function="),
    closers=("</function>", "</tool_call>"),
    tokens=("<tool_call>", "</tool_call>"),
)
