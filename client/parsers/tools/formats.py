"""The tool call formats of each model family, for --tool-call-parser."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class CallFormat:
    """A tool call syntax: `begin`, then each call's `head`, `space`, arguments and `tail`, then `end`."""

    marker: str  # starts the tool calls
    begin: str
    between: str
    end: str
    head: str = '{"name": "%s", "arguments":'
    space: str = " "
    tail: str = "}"
    closer: str | None = None
    after_name: tuple[str, ...] = ()  # the markers that may follow a bare name: of an id, and of the arguments

    @property
    def needs_marker(self) -> bool:
        """Whether calls must follow the marker. Otherwise a response that starts like a call is one."""
        return self.marker in self.begin

    @property
    def markers(self) -> list[str]:
        """A tokenizer may have a token for each."""
        return [each for each in (self.marker, self.closer, *self.after_name) if each]

    def unfinished_call(self, text: str) -> str:
        """Return the end of the text from its last marker on, unless that call is closed."""
        _, marker, rest = text.rpartition(self.marker)
        return marker + rest if marker and not (self.closer and self.closer in rest) else ""

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        """Format (name, arguments) pairs as tool calls."""
        texts = (
            f"{self.head % name}{self.space}{json.dumps(each, ensure_ascii=False)}{self.tail}" for name, each in calls
        )
        return self.begin + self.between.join(texts) + self.end


HERMES = CallFormat(
    "<tool_call>", "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", closer="</tool_call>"
)
LLAMA3 = CallFormat("<|python_tag|>", "", "; ", "", head='{"name": "%s", "parameters":')
MISTRAL = CallFormat("[TOOL_CALLS]", "[TOOL_CALLS] [", ", ", "]", after_name=("[CALL_ID]", "[ARGS]"))
MISTRAL_NEMO = replace(MISTRAL, begin="[TOOL_CALLS][")
MISTRAL_BARE = CallFormat(
    "[TOOL_CALLS]", "[TOOL_CALLS]", "[TOOL_CALLS]", "", "%s[ARGS]", "", "", after_name=("[CALL_ID]", "[ARGS]")
)


SAMPLE_NAME = "sample_tool"  # the function that is called in the sample of a template's output

_CALL_PATTERNS = {
    MISTRAL_BARE: rf"\[TOOL_CALLS\]\s*{SAMPLE_NAME}",
    MISTRAL_NEMO: r"\[TOOL_CALLS\]\[",
    MISTRAL: r"\[TOOL_CALLS\]\s+\[",
    HERMES: rf'<tool_call>\s*\[?\s*\{{[^<]*"name":\s*"{SAMPLE_NAME}"',
    LLAMA3: rf'\{{"name":\s*"{SAMPLE_NAME}",\s*"parameters"',
}


def choose_format(parser: str, call: str | None, instructions: str | None) -> CallFormat | None:
    """Return the format named by --tool-call-parser, or else the chat template's, or None if that is unknown.

    `call` is a prompt in which the template wrote a call of SAMPLE_NAME, and `instructions` one in which it listed
    tools. Each is None if the template cannot do that.
    """
    written = next((form for form, pattern in _CALL_PATTERNS.items() if re.search(pattern, call or "")), None)
    if parser == "mistral" and written and written.marker == MISTRAL.marker:
        return written
    if parser != "auto":
        return {"hermes": HERMES, "llama3_json": LLAMA3, "mistral": MISTRAL}[parser]
    if written or instructions is None:
        return written or HERMES  # in which tools are then described to the model
    asks_for_hermes = re.search(r"<tool_call>\s*\[?\s*\{", instructions)
    return HERMES if call is None and asks_for_hermes else None
