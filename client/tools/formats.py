"""How each family of models writes its calls."""

import json
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class CallFormat:
    """Calls are `begin`, then for each its `head`, a space if any, its arguments and `tail`, and then `end`."""

    marker: str  # it announces calls
    begin: str
    between: str
    end: str
    head: str = '{"name": "%s", "arguments":'
    space: str = " "
    tail: str = "}"
    closer: str | None = None
    after_name: tuple[str, ...] = ()  # what may follow a bare name: last the marker of its arguments, else of an id

    @property
    def needs_marker(self) -> bool:
        """Otherwise an answer that starts like a call is one."""
        return self.marker in self.begin

    @property
    def markers(self) -> list[str]:
        """A tokenizer may have a token for each."""
        return [each for each in (self.marker, self.closer, *self.after_name) if each]

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        """From names and arguments."""
        texts = (
            f"{self.head % name}{self.space}{json.dumps(each, ensure_ascii=False)}{self.tail}" for name, each in calls
        )
        return self.begin + self.between.join(texts) + self.end


HERMES = CallFormat(
    "<tool_call>", "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", closer="</tool_call>"
)
LLAMA3 = CallFormat("<|python_tag|>", "", "; ", "", head='{"name": "%s", "parameters":')
MISTRAL = CallFormat("[TOOL_CALLS]", "[TOOL_CALLS] [", ", ", "]", after_name=("[CALL_ID]", "[ARGS]"))
MISTRAL_BARE = CallFormat(
    "[TOOL_CALLS]", "[TOOL_CALLS]", "[TOOL_CALLS]", "", "%s[ARGS]", "", "", after_name=("[CALL_ID]", "[ARGS]")
)


def choose_format(parser: str, template: str) -> CallFormat | None:
    """By the option --tool-call-parser, or by what the template writes. None if that is some other format."""
    mistral = MISTRAL_BARE if "[ARGS]" in template else MISTRAL
    if parser != "auto":
        return {"hermes": HERMES, "llama3_json": LLAMA3, "mistral": mistral}[parser]
    if MISTRAL.marker in template:
        return mistral
    if "ipython" in template or LLAMA3.marker in template:
        return LLAMA3
    has_xml_arguments = "<parameter=" in template or "<arg_key>" in template
    return HERMES if (HERMES.marker in template and not has_xml_arguments) or "tools" not in template else None
