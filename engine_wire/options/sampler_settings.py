"""The table of samplers (top-p, penalties, DRY…) and their request fields. docs/sampling.md has the formulas.

A field whose default is None takes the value in the model's generation_config.json, and is off if that has none.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from engine_wire.options.fields import MAX_INT, about

MAX_TOKEN_IDS = 2**18  # in one field: a whole vocabulary
MAX_NGRAM = 100  # the work for one token grows with it
CUTOFF_UNIT = 1e-4
MIN_TEMPERATURE = 1e-6  # below it, dividing could overflow and the draw is greedy anyway
GUIDES = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


class SamplerSpec(NamedTuple):
    """One sampler. If it is in a stage, its name finds both of its forms, and a missing one fails at import.

    The host form is the function `name` in workers/sampling/operations.py, which is given the switches and then the
    tuning fields, or the method `name` of `ContextSamplers` in workers/sampling/chain.py. A function's device form is
    `Opcode.NAME` in workers/backends/cuda/sampling/operations.py.
    """

    name: str
    switches: Mapping[str, Sequence[Any]]  # the fields that turn it on, with the values besides None that do not
    stage: tuple[str, int] | None = None  # its name and Aphrodite's number, for `sampler_priority`
    tuning: tuple[str, ...] = ()  # fields that are ignored while it is off
    unit: float = 1  # multiplies the function's arguments
    reads_history: bool = False
    off_if_greedy: bool = False
    on_gpu: Literal["plain", "chain", "host"] = "chain"  # the fastest kernel that can run it. "host" has no opcode.


_DRY_TUNING = ("dry_base", "dry_allowed_length", "dry_range", "dry_sequence_breakers")
_DYNATEMP = {"dynatemp_min": [0], "dynatemp_max": [0]}

SAMPLERS = (
    # The limits, which `SamplerChain` applies before all stages.
    SamplerSpec("grammar", dict.fromkeys(GUIDES, ()), reads_history=True),
    SamplerSpec("thinking_budget", {"thinking_token_budget": [-1]}, reads_history=True),
    SamplerSpec("allowed_token_ids", {"allowed_token_ids": []}),
    SamplerSpec("custom_token_bans", {"custom_token_bans": [()]}),
    SamplerSpec("bad_words", {"bad_words": [()]}, reads_history=True),
    SamplerSpec("ban_eos_token", {"ban_eos_token": [False]}),
    SamplerSpec("min_tokens", {"min_tokens": [0]}, reads_history=True),
    SamplerSpec("logit_bias", {"logit_bias": [{}]}),
    # The stages, in Aphrodite's default order.
    SamplerSpec("dry", {"dry_multiplier": [0]}, ("dry", 7), _DRY_TUNING, reads_history=True),
    SamplerSpec("repetition_penalty", {"repetition_penalty": [1]}, ("penalties", 6), reads_history=True),
    SamplerSpec("counts", {"presence_penalty": [0], "frequency_penalty": [0]}, ("penalties", 6), reads_history=True),
    SamplerSpec("no_repeat_ngram", {"no_repeat_ngram_size": [0]}, ("no_repeat_ngram", 8), reads_history=True),
    SamplerSpec("temperature", {"temperature": [1]}, ("temperature", 5), off_if_greedy=True, on_gpu="plain"),
    SamplerSpec("dynatemp", _DYNATEMP, ("temperature", 5), ("dynatemp_exponent",), off_if_greedy=True),
    SamplerSpec("top_nsigma", {"nsigma": [0]}, ("top_nsigma", 9)),
    SamplerSpec("top_k", {"top_k": [0, -1]}, ("top_k", 0), off_if_greedy=True, on_gpu="plain"),
    SamplerSpec("top_p", {"top_p": [1]}, ("top_p", 0), off_if_greedy=True, on_gpu="plain"),
    SamplerSpec("top_a", {"top_a": [0]}, ("top_a", 1), off_if_greedy=True),
    SamplerSpec("min_p", {"min_p": [0]}, ("min_p", 2), off_if_greedy=True),
    SamplerSpec("tail_free", {"tfs": [1]}, ("tfs", 3), on_gpu="host"),
    SamplerSpec("eta", {"eta_cutoff": [0]}, ("eta_cutoff", 10), unit=CUTOFF_UNIT),
    SamplerSpec("epsilon", {"epsilon_cutoff": [0]}, ("epsilon_cutoff", 11), unit=CUTOFF_UNIT),
    SamplerSpec("typical", {"typical_p": [1]}, ("typical_p", 4)),
    SamplerSpec("smoothing", {"smoothing_factor": [0]}, ("quadratic", 12), ("smoothing_curve",)),
    SamplerSpec("xtc", {"xtc_probability": [0]}, ("xtc", 13), ("xtc_threshold",)),
    # Those that change the draw.
    SamplerSpec("mirostat", {"mirostat_mode": [0]}, tuning=("mirostat_tau", "mirostat_eta"), off_if_greedy=True),
    SamplerSpec("skew", {"skew": [0]}, off_if_greedy=True, on_gpu="host"),
)
STAGE_NUMBERS = dict(each.stage for each in SAMPLERS if each.stage)
STAGES_BY_NAME: dict[str | int, tuple[str, ...]] = {
    **{key: (name,) for name, number in STAGE_NUMBERS.items() for key in (name, number)},
    **dict.fromkeys([0, "top_p_top_k"], ("top_k", "top_p")),
}
_OFF_VALUES = {name: (None, *values) for each in SAMPLERS for name, values in each.switches.items()}
_READ_HISTORY = {name for each in SAMPLERS if each.reads_history for name in each.switches}

Share = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e6)]
UpTo100 = Annotated[float, Meta(ge=0, le=100)]
Length = Annotated[int, Meta(ge=0, le=MAX_INT)]
Window = Annotated[int, Meta(ge=-1, le=MAX_INT)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Cutoff = Annotated[float, Meta(ge=0, le=10_000)]
TokenIds = Annotated[tuple[int, ...], Meta(max_length=MAX_TOKEN_IDS)]
Phrase = Annotated[str, Meta(max_length=256)]


class SamplerSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    temperature: Annotated[Amount | None, about("Divides the logits. 0 takes the likeliest token.")] = None
    top_k: Annotated[Window | None, about("Keep this many likeliest tokens, and any ties. 0 and -1 keep all.")] = None
    top_p: Annotated[Share | None, about("Keep the fewest tokens that hold this much probability.")] = None
    min_p: Annotated[Share | None, about("Drop tokens with less than this share of the highest probability.")] = None
    top_a: Annotated[Amount, about("Drop tokens below this times the square of the highest probability.")] = 0.0
    tfs: Annotated[Share, about("Tail-free sampling: drop the tail, past this share of the curvature.")] = 1.0
    typical_p: Annotated[
        Share | None, about("Keep this much probability, taking first the tokens whose surprise is most usual.")
    ] = None
    epsilon_cutoff: Annotated[Cutoff | None, about("Drop tokens below this probability, in units of 1e-4.")] = None
    eta_cutoff: Annotated[Cutoff | None, about("The same, with a cutoff that falls as the entropy rises.")] = None
    nsigma: Annotated[Amount, about("Keep logits within this many standard deviations of the highest.")] = 0.0
    xtc_probability: Annotated[Share, about("How often XTC drops all the top choices but the least likely.")] = 0.0
    xtc_threshold: Annotated[Amount, about("The probability that makes a token a top choice.")] = 0.1

    dynatemp_min: Annotated[Amount, about("If either bound is set, the temperature when the model is sure.")] = 0.0
    dynatemp_max: Annotated[Amount, about("The temperature when all tokens are equally likely.")] = 0.0
    dynatemp_exponent: Annotated[float, Meta(gt=0, le=100), about("Bends the line between them.")] = 1.0
    smoothing_factor: Annotated[Amount, about("Replace each logit by a parabola around the highest.")] = 0.0
    smoothing_curve: Annotated[UpTo100, about("Above 1, it turns cubic.")] = 1.0
    skew: Annotated[
        float, Meta(ge=-100, le=100), about("Above 0, the draw favours unlikely tokens; below, likely ones.")
    ] = 0.0
    mirostat_mode: Annotated[Literal[0, 2], about("2 turns on Mirostat 2, which holds the surprise steady.")] = 0
    mirostat_tau: Annotated[UpTo100, about("The surprise to aim at, in bits.")] = 5.0
    mirostat_eta: Annotated[UpTo100, about("How quickly it corrects.")] = 0.1

    repetition_penalty: Annotated[
        Annotated[float, Meta(gt=0, le=1e6)] | None,
        about("Divides positive logits, and multiplies negative ones, of tokens in the prompt or the output."),
    ] = None
    presence_penalty: Annotated[Penalty | None, about("Taken off the logit of each token in the output.")] = None
    frequency_penalty: Annotated[Penalty | None, about("The same, for each time that it occurs there.")] = None
    repetition_penalty_range: Annotated[
        Window, about("The three penalties see this many of the last tokens. 0 and -1 mean all.")
    ] = 0
    no_repeat_ngram_size: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_NGRAM)] | None, about("Never repeat a run of this many tokens.")
    ] = None
    dry_multiplier: Annotated[Amount, about("DRY's penalty for a token that would extend a repeated run.")] = 0.0
    dry_base: Annotated[
        float, Meta(ge=1, le=1000), about("It grows by this factor with each further token of the run.")
    ] = 1.75
    dry_allowed_length: Annotated[Length, about("Shorter runs may be extended freely.")] = 2
    dry_range: Annotated[Window, about("DRY sees this many of the last tokens. 0 and -1 mean all.")] = 0
    dry_sequence_breakers: Annotated[
        Annotated[tuple[Phrase, ...], Meta(max_length=256)] | None,
        about("A token that holds one of these ends a run. By default newline, colon, double quote and asterisk."),
    ] = None

    sampler_priority: Annotated[
        Annotated[tuple[str | int, ...], Meta(max_length=64)] | None,
        about("The [stages](sampling.md#order) to run first, by name or number. It overrides `temperature_last`."),
    ] = None
    temperature_last: Annotated[bool, about("Apply the temperature after the other stages.")] = False
    seed: Annotated[
        Annotated[int, Meta(ge=-MAX_INT - 1, le=MAX_INT)] | None,
        about("The same seed gives the same tokens. Unset or -1 takes a random one."),
    ] = None

    logit_bias: Annotated[
        Annotated[dict[int, float], Meta(max_length=MAX_TOKEN_IDS)] | None,
        about("By token id, a number to add to its logit. It is clamped to ±100."),
    ] = None
    custom_token_bans: Annotated[TokenIds | None, about("Token ids that are never drawn.")] = None
    allowed_token_ids: Annotated[TokenIds | None, about("The only token ids that may be drawn.")] = None
    bad_words: Annotated[
        Annotated[tuple[Phrase, ...], Meta(max_length=4096)] | None,
        about("Phrases whose last token is never drawn after their other tokens."),
    ] = None
    ban_eos_token: Annotated[bool, about("Never draw an end-of-sequence token.")] = False
    min_tokens: Annotated[Length | None, about("No end of sequence, stop token or stop string before this many.")] = (
        None
    )
    thinking_token_budget: Annotated[
        Window | None, about("End a [thought](reasoning.md#budget) after this many tokens. -1 sets no limit.")
    ] = None

    guided_json: Annotated[
        dict[str, Any] | str | None, about("A JSON schema that the output [must follow](structured-output.md).")
    ] = None
    guided_json_strict: Annotated[bool, about("Refuse the schema if any part of it cannot be enforced.")] = False
    guided_regex: Annotated[str | None, about("A regular expression that the whole output must match.")] = None
    guided_choice: Annotated[
        Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_TOKEN_IDS)] | None,
        about("The output must be one of these."),
    ] = None
    guided_grammar: Annotated[str | None, about("A grammar for the output, in Lark or GBNF.")] = None

    @property
    def is_greedy(self) -> bool:
        return self.temperature is not None and self.temperature < MIN_TEMPERATURE

    @property
    def guide_field(self) -> str | None:
        """The name of the structured output field that is set, if any."""
        return next((name for name in GUIDES if getattr(self, name) is not None), None)

    @property
    def reads_history(self) -> bool:
        """Whether a sampler needs the tokens so far."""
        return not _READ_HISTORY.isdisjoint(self.switched_on())

    def switched_on(self) -> list[str]:
        """Return the fields whose values turn a sampler on."""
        return [name for name, off in _OFF_VALUES.items() if getattr(self, name) not in off]

    def active_samplers(self) -> list[SamplerSpec]:
        """Return the samplers that run: those in no stage, then the stages in this request's order."""
        on = set(self.switched_on())
        if not on.isdisjoint(_DYNATEMP):
            on.discard("temperature")
        first = [stage for name in self.sampler_priority or () for stage in STAGES_BY_NAME[name]]
        if self.temperature_last and not first:
            first = [stage for stage in STAGE_NUMBERS if stage != "temperature"]
        order = [*first, *STAGE_NUMBERS]
        active = [s for s in SAMPLERS if not (on.isdisjoint(s.switches) or (s.off_if_greedy and self.is_greedy))]
        return sorted(active, key=lambda each: order.index(each.stage[0]) if each.stage else -1)


def without_idle_tuning(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the tuning fields of samplers that are off. Clients send a whole settings panel, with any values there."""
    idle = {name for s in SAMPLERS if s.tuning and not any(map(fields.get, s.switches)) for name in s.tuning}
    return {name: value for name, value in fields.items() if name not in idle}
