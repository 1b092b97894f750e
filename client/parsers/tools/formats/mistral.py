"""Mistral: [TOOL_CALLS][{"name": "f", "arguments": {…}}], or in newer models [TOOL_CALLS]f[ARGS]{…}."""

from dataclasses import replace

from ..call_format import NAME, NAME_CHARACTERS, SAMPLE_NAME, CallFormat
from ..object_format import ObjectFormat
from ..output import Output
from ..scanner import Reading, Scanner


class _Mistral(ObjectFormat):
    """Reads both forms."""

    def read(self, scanner: Scanner, output: Output) -> Reading[bool]:
        is_json = (yield from scanner.peek()) in ("[", "{")
        return (yield from (ObjectFormat if is_json else CallFormat).read(self, scanner, output))

    def read_head(self, scanner: Scanner) -> Reading[str]:
        name = yield from scanner.take_all(NAME_CHARACTERS)
        if (yield from scanner.accept("[CALL_ID]")):  # a model's own ids may repeat, so they are not used
            yield from scanner.take_all(NAME_CHARACTERS)
        return name if (yield from scanner.accept("[ARGS]")) else ""


MISTRAL = _Mistral(
    name="mistral",
    written_as=r"\[TOOL_CALLS\]\s+\[",
    begin="[TOOL_CALLS] [",
    between="}, ",
    end="}]",
    openers=("[TOOL_CALLS]",),
    tokens=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
MISTRAL_NEMO = replace(MISTRAL, name="mistral_nemo", written_as=r"\[TOOL_CALLS\]\[", begin="[TOOL_CALLS][")
MISTRAL_BARE = replace(
    MISTRAL,
    name="mistral_bare",
    written_as=rf"\[TOOL_CALLS\]\s*{SAMPLE_NAME}",
    begin="[TOOL_CALLS]",
    head=f"{NAME}[ARGS]",
    space="",
    between="[TOOL_CALLS]",
    end="",
)
