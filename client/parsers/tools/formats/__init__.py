"""The tool call formats, by vLLM's names for --tool-call-parser, and how a model's is found."""

import re

from engine_wire.errors import StartupError
from engine_wire.options.fields import suggestion

from ..call_format import CallFormat
from .deepseek import DEEPSEEK_V3, DEEPSEEK_V31
from .deepseek_dsml import DEEPSEEK_V4, DEEPSEEK_V32, DEEPSEEK_V41
from .gemma4 import GEMMA4
from .glm import GLM45, GLM47
from .gpt_oss import GPT_OSS
from .granite import GRANITE
from .hermes import HERMES
from .kimi import KIMI_K2
from .llama3 import LLAMA3
from .mistral import MISTRAL, MISTRAL_BARE, MISTRAL_NEMO
from .qwen3_coder import QWEN3_CODER

# Of a name's formats, the template's own is taken, or else the first.
PARSERS: dict[str, tuple[CallFormat, ...]] = {
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "deepseek_v32": (DEEPSEEK_V32,),
    "deepseek_v4": (DEEPSEEK_V4, DEEPSEEK_V41),
    "gemma4": (GEMMA4,),
    "glm45": (GLM45, GLM47),
    "glm47": (GLM47, GLM45),
    "granite": (GRANITE,),
    "granite4": (HERMES,),
    "hermes": (HERMES,),
    "kimi_k2": (KIMI_K2,),
    "mistral": (MISTRAL, MISTRAL_NEMO, MISTRAL_BARE),
    "llama3_json": (LLAMA3,),
    "llama4_json": (LLAMA3,),
    "openai": (GPT_OSS,),
    "qwen3_coder": (QWEN3_CODER,),
    "qwen3_xml": (QWEN3_CODER,),
}
FORMATS = {form.name: form for forms in PARSERS.values() for form in forms}


def check_tool_call_parser(name: str) -> None:
    if name != "auto" and name not in PARSERS:
        raise StartupError(
            f"--tool-call-parser {name!r} is not known.{suggestion(name, PARSERS)} Leave it out to use the chat "
            f"template's format, or give one of {', '.join(sorted(PARSERS))}."
        )


def choose_format(parser: str, call: str | None, instructions: str | None) -> CallFormat | None:
    """Return the format named by --tool-call-parser, or else the chat template's, or None if that is unknown.

    `call` is a prompt in which the template wrote a call of SAMPLE_NAME, and `instructions` one in which it listed
    tools. Each is None if the template cannot do that.
    """
    check_tool_call_parser(parser)
    written = next((form for form in FORMATS.values() if _finds(form.written_as, call)), None)
    if parser != "auto":
        return written if written in PARSERS[parser] else PARSERS[parser][0]
    if written or instructions is None:
        return written or HERMES  # in which tools are then described to the model
    return next((form for form in FORMATS.values() if call is None and _finds(form.asked_as, instructions)), None)


def _finds(pattern: str, prompt: str | None) -> bool:
    return bool(pattern and prompt and re.search(pattern, prompt))
