"""GLM: <tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>. GLM-4.5 puts line breaks between."""

from ..arguments.tagged import Tagged
from ..call_format import NAME, SAMPLE_NAME, CallFormat


def _format(name: str, gap: str) -> CallFormat:
    return CallFormat(
        name=name,
        written_as=f"<tool_call>{SAMPLE_NAME}{gap}<arg_key>",
        before=gap,
        begin="<tool_call>",
        head=NAME + gap,
        arguments=Tagged(first="<arg_key>", after_key=f"</arg_key>{gap}<arg_value>", closer="</arg_value>", gap=gap),
        between=f"</tool_call>{gap}<tool_call>",
        end="</tool_call>",
        openers=("<tool_call>",),
        closers=("</tool_call>",),
        tokens=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    )


GLM45 = _format("glm45", "\n")
GLM47 = _format("glm47", "")
