"""DeepSeek V3.2 and V4: a block of invoke tags, with a parameter tag for each argument. Every tag has a DSML token."""

from ..arguments.tagged import Tagged
from ..call_format import NAME, SAMPLE_NAME, CallFormat

_DSML = "｜DSML｜"


def _format(name: str, block: str, prefix: str = _DSML) -> CallFormat:
    section, end_section = f"<{prefix}{block}>", f"</{prefix}{block}>"
    call, end_call = f'<{prefix}invoke name="', f"</{prefix}invoke>"
    return CallFormat(
        name=name,
        written_as=rf'{section}\s*{call}{SAMPLE_NAME}"',
        before="\n\n",
        begin=f"{section}\n{call}",
        head=f'{NAME}">\n',
        arguments=Tagged(
            first=f'<{prefix}parameter name="',
            after_key='" string="true">',
            after_json_key='" string="false">',
            closer=f"</{prefix}parameter>",
            gap="\n",
        ),
        between=f"{end_call}\n{call}",
        end=f"{end_call}\n{end_section}",
        openers=(section, call),
        closers=(end_call, end_section),
        tokens=(_DSML,),
    )


DEEPSEEK_V32 = _format("deepseek_v32", "function_calls")
DEEPSEEK_V4 = _format("deepseek_v4", "tool_calls")
DEEPSEEK_V41 = _format("deepseek_v41", "calls", f"{_DSML} ")
