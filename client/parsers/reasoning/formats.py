"""The reasoning formats of each model family, for --reasoning-parser."""

from collections.abc import Collection

from msgspec.structs import replace

from engine_wire.errors import StartupError
from engine_wire.options.fields import suggestion
from engine_wire.text.thoughts import ReasoningFormat

THINK = ReasoningFormat(("<think>",), ("</think>",))
THINK_RESPONSE = replace(THINK, answer_start="<response>", answer_end="</response>")
THINK_ANSWER = replace(THINK, answer_start="<answer>", answer_end="</answer>")
MISTRAL = ReasoningFormat(("[THINK]",), ("[/THINK]",))
GEMMA4 = ReasoningFormat(("<|channel>thought",), ("<channel|>",))
SEED = ReasoningFormat(("<seed:think>",), ("</seed:think>",))
MINIMAX_M3 = ReasoningFormat(("<mm:think>",), ("</mm:think>",))
COHERE = ReasoningFormat(("<|START_THINKING|>",), ("<|END_THINKING|>",))
GRANITE = ReasoningFormat(
    ("Here is my thought process:", "Here's my thought process:"),
    ("Here is my response:", "Here's my response:"),
    padding=" \r\n",
)
HARMONY = ReasoningFormat(
    ("<|channel|>analysis<|message|>",),
    ("<|end|><|start|>assistant",),
    "<|channel|>final<|message|>",
    has_channels=True,
)

_THINK_NAMES = (
    *("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "holo2", "kimi_k2", "mimo", "minimax_m2"),
    *("minimax_m2_append_think", "nano_v3", "nemotron_v3", "olmo3", "poolside_v1", "qwen3", "step3", "step3p5"),
)
# By vLLM's names. Of several formats, a model has the first that its template shows, or else the last.
PARSERS: dict[str, tuple[ReasoningFormat, ...]] = {
    **dict.fromkeys(_THINK_NAMES, (THINK,)),
    "cohere_command3": (COHERE,),
    "cohere_command4": (COHERE,),
    "ernie45": (THINK_RESPONSE,),
    "gemma4": (GEMMA4,),
    "granite": (THINK_RESPONSE, GRANITE),
    "hunyuan_a13b": (THINK_ANSWER,),
    "minimax_m3": (MINIMAX_M3,),
    "mistral": (MISTRAL,),
    "openai_gptoss": (HARMONY,),
    "seed_oss": (SEED,),
}
# In the order in which auto tries them: one with more markers comes before one that has some of them.
FORMATS = (HARMONY, GEMMA4, MISTRAL, SEED, MINIMAX_M3, COHERE, GRANITE, THINK_RESPONSE, THINK_ANSWER, THINK)


def check_reasoning_parser(name: str) -> None:
    if name not in (known := ["auto", "none", *sorted(PARSERS)]):
        raise StartupError(
            f"--reasoning-parser is {name!r}, which is not known.{suggestion(name, known)} It takes {', '.join(known)}."
        )


def tokens_in_markers(form: ReasoningFormat, tokens: Collection[str]) -> list[str]:
    """Return those of a tokenizer's special tokens that the parser must see in the text."""
    markers = (*form.markers, "<|constrain|>") if form.has_channels else form.markers
    return [token for token in tokens if token and any(token in marker for marker in markers)]
