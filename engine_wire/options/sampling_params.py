"""`SamplingParams` and their validation. Each field is also a field of the HTTP request body."""

import functools
import math
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from engine_wire.errors import InvalidRequestError
from engine_wire.options.fields import MAX_INT, about, convert, to_plain
from engine_wire.options.sampler_settings import (
    GUIDES,
    STAGE_NUMBERS,
    STAGES_BY_NAME,
    SamplerSettings,
    Window,
    without_idle_tuning,
)

MAX_LOGPROBS = 20
MAX_CHOICES = 1024
MAX_BEAMS = 64
MAX_TOP_LOGPROBS = 2 * MAX_BEAMS
_EOS_ALLOWANCE = 8  # a beam must be able to continue even if the model's top tokens are all EOS
# The engine builds a call's stop matcher inside its loop, so the number and length of the strings are bounded.
MAX_STOP_STRINGS = 256
MAX_STOP_BYTES = 16_384
MAX_PRESERVED_TOKENS = 1024
MAX_GUIDE_BYTES = 2**20
TEXT_FIELDS = ("stop", "cache_salt", "adapter", "bad_words", "dry_sequence_breakers", *GUIDES)

NumLogprobs = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]


class SamplingParams(SamplerSettings, frozen=True, kw_only=True, omit_defaults=True):
    max_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_INT)] | None,
        about("Most tokens to generate. None, the default for chat over HTTP, allows the rest of the context."),
    ] = 16
    stop: Annotated[
        Annotated[tuple[str, ...], Meta(max_length=MAX_STOP_STRINGS)] | str | None,
        about("Text that ends the output and is left out of it: up to 256 strings, of 16 KiB in all."),
    ] = None
    stop_token_ids: Annotated[
        Annotated[tuple[int, ...], Meta(max_length=1024)] | None, about("Tokens that end the output in the same way.")
    ] = None
    include_stop_str_in_output: Annotated[bool, about("Keep the stop string or stop token in the text.")] = False
    ignore_eos: Annotated[bool, about("Keep generating after an end-of-sequence token.")] = False
    skip_special_tokens: Annotated[bool, about("Leave special tokens out of the text.")] = True
    spaces_between_special_tokens: Annotated[
        bool, about("If they are not left out, put a space between each and its neighbours.")
    ] = True
    preserved_token_ids: Annotated[
        Annotated[tuple[int, ...], Meta(max_length=MAX_PRESERVED_TOKENS)] | None,
        about("Special tokens that always stay in the text, with no spaces. A chat adds the markers that it parses."),
    ] = None
    add_special_tokens: Annotated[
        bool | None, about("Let the tokenizer add its own, such as BOS. By default it does to text, and not to chat.")
    ] = None
    truncate_prompt_tokens: Annotated[
        Window | None, about("Keep only this many of the prompt's tokens. -1 keeps what fits beside `max_tokens`.")
    ] = None
    truncation_side: Annotated[
        Literal["left", "right"], about("The end of the prompt that is cut off: `right` keeps the first tokens.")
    ] = "left"
    logprobs: Annotated[
        NumLogprobs | None,
        about("Report each token's log-probability under the raw model, and this many likeliest tokens."),
    ] = None
    prompt_logprobs: Annotated[NumLogprobs | None, about("The same for each token of the prompt but the first.")] = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES), about("Choices to return for each prompt.")] = 1
    best_of: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None,
        about("Generate this many choices, and return the `n` with the highest log-probability per token."),
    ] = None
    use_beam_search: Annotated[
        bool, about("Search instead of sampling, with `best_of` beams, or else `n`: at most 64.")
    ] = False
    length_penalty: Annotated[
        float,
        Meta(ge=-10, le=10),
        about("A beam scores its log-probability over its length to this power. Higher favours longer ones."),
    ] = 1.0
    early_stopping: Annotated[
        bool | Literal["never"],
        about(
            "With as many results as beams, a search ends at once (true), when a better one is unlikely (false), "
            'or when it is impossible (`"never"`).'
        ),
    ] = False
    priority: Annotated[
        int, Meta(ge=-1000, le=1000), about("Lower goes first. Each point is worth 10,000 arrivals.")
    ] = 0
    deadline_s: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None,
        about("Seconds, waiting included, after which it ends with the finish reason `deadline`."),
    ] = None
    cache_salt: Annotated[
        Annotated[str, Meta(max_length=1024)] | None,
        about("Share cached prefixes only with requests that have the same salt."),
    ] = None
    adapter: Annotated[
        Annotated[str, Meta(max_length=1024)] | None,
        about("The name of the LoRA adapter to run with. Over HTTP, `model` names it."),
    ] = None

    @property
    def num_sequences(self) -> int:
        """The number of sequences that run for the request."""
        return self.best_of or self.n

    @property
    def num_sequences_field(self) -> str:
        return "best_of" if self.best_of else "n"

    @property
    def num_engine_choices(self) -> int:
        """The choices that the engine returns. It picks the best beams, but the client picks the best samples."""
        return self.n if self.use_beam_search else self.num_sequences

    @property
    def num_top_logprobs(self) -> int | None:
        """How many top logprobs the sampler reports, or None if no logprob is needed at all."""
        if self.use_beam_search:
            return max(2 * self.num_sequences, self.num_sequences + _EOS_ALLOWANCE, self.logprobs or 0)
        return (self.logprobs or 0) if self.num_sequences > self.n else self.logprobs

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "SamplingParams":
        """Build from plain values, and validate everything that does not depend on the model."""
        params = convert(without_idle_tuning(fields), cls)
        params._check_text()
        params._check_samplers()
        if params.num_sequences < params.n:
            raise InvalidRequestError(f"best_of is {params.best_of}, and must be at least n, {params.n}", "best_of")
        if params.use_beam_search:
            params._check_beam_search()
        if isinstance(params.guided_json, dict):  # it may hold numbers that only JSON can carry
            return msgspec.structs.replace(params, guided_json=msgspec.json.encode(params.guided_json).decode())
        return params

    def checked(self) -> "SamplingParams":
        """Return a validated copy. The constructor checks neither types nor ranges."""
        return self.parse(to_plain(msgspec.structs.asdict(self)))

    def stop_bytes(self) -> tuple[bytes, ...]:
        """Return the non-empty stop strings in UTF-8."""
        return _encoded((self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))

    def _check_text(self) -> None:
        for name in TEXT_FIELDS:
            try:
                num_bytes = len(msgspec.json.encode(getattr(self, name)))
            except UnicodeEncodeError:
                raise InvalidRequestError(f"{name} holds text that is not valid Unicode", name) from None
            if name in GUIDES and num_bytes > MAX_GUIDE_BYTES:
                raise InvalidRequestError(f"{name} holds {num_bytes} bytes, over the limit of {MAX_GUIDE_BYTES}", name)
        if (num_bytes := sum(map(len, self.stop_bytes()))) > MAX_STOP_BYTES:
            raise InvalidRequestError(f"stop holds {num_bytes} bytes, over the limit of {MAX_STOP_BYTES}", "stop")

    def _check_samplers(self) -> None:
        if len(guides := [name for name in GUIDES if getattr(self, name) is not None]) > 1:
            raise InvalidRequestError(f"{' and '.join(guides)} are set, and only one constraint can hold", guides[-1])
        for stage in self.sampler_priority or ():
            if stage not in STAGES_BY_NAME:
                known = f"0 to {max(STAGE_NUMBERS.values())} and {', '.join(STAGE_NUMBERS)}"
                message = f"sampler_priority holds {reprlib.repr(stage)}. It takes {known}."
                raise InvalidRequestError(message, "sampler_priority")
        if self.logit_bias and not all(map(math.isfinite, self.logit_bias.values())):
            raise InvalidRequestError("logit_bias holds a number that is not finite", "logit_bias")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            message = f"min_tokens is {self.min_tokens}, and must be at most max_tokens, {self.max_tokens}"
            raise InvalidRequestError(message, "min_tokens")
        if self.truncate_prompt_tokens == 0:
            name = "truncate_prompt_tokens"
            raise InvalidRequestError(f"{name} is 0, and must be at least 1, or -1", name)

    def _check_beam_search(self) -> None:
        if self.num_sequences > MAX_BEAMS:
            name = self.num_sequences_field
            raise InvalidRequestError(
                f"{name} asks for {self.num_sequences} beams, over the limit of {MAX_BEAMS}", name
            )
        if self.max_tokens == 0:
            raise InvalidRequestError("max_tokens is 0, and a beam search needs at least 1", "max_tokens")
        for name in self.switched_on():
            if name != "temperature" or self.temperature != 0:
                raise InvalidRequestError(
                    f"A beam search follows the raw model and does not sample, so {name} cannot be "
                    f"{reprlib.repr(getattr(self, name))}. Leave it out.",
                    name,
                )


@functools.lru_cache(16)
def _encoded(strings: tuple[str, ...]) -> tuple[bytes, ...]:
    """Cached, so that the prompts and choices of one call share the result."""
    return tuple(string.encode() for string in strings if string)
