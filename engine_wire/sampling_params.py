"""How a request is sampled and when it ends. Each field is also a field of the HTTP body."""

import functools
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from engine_wire.errors import InvalidRequestError
from engine_wire.fields import MAX_INT, about, convert, to_plain

MAX_LOGPROBS = 20
MAX_CHOICES = 1024
MAX_BEAMS = 64
MAX_LIKELIEST = 2 * MAX_BEAMS
_EOS_ALLOWANCE = 8  # a beam must be able to go on even if a model's likeliest tokens all end it
# The engine matches stop strings inside its loop, so their number and length are bounded.
MAX_STOP_STRINGS = 256
MAX_STOP_BYTES = 16_384


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=1e6)], about("Divides the logits. 0 always takes the likeliest token.")
    ] = 1.0
    top_k: Annotated[
        Annotated[int, Meta(ge=-1, le=MAX_INT)], about("Keep this many likeliest tokens. 0 and -1 keep all.")
    ] = 0
    top_p: Annotated[
        Annotated[float, Meta(ge=0, le=1)], about("Then keep the fewest tokens that hold this much probability.")
    ] = 1.0
    seed: Annotated[
        Annotated[int, Meta(ge=-MAX_INT - 1, le=MAX_INT)] | None,
        about("The same seed gives the same tokens. Unset or -1 takes a random one."),
    ] = None
    max_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_INT)] | None,
        about("Most tokens to generate. None, the default for chat over HTTP, allows the rest of the context."),
    ] = 16
    stop: Annotated[
        Annotated[tuple[str, ...], Meta(max_length=MAX_STOP_STRINGS)] | str | None,
        about("Text that ends the output and is left out of it: up to 256 strings, of 16 KiB in all."),
    ] = None
    ignore_eos: Annotated[bool, about("Keep generating after an end-of-sequence token.")] = False
    logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None,
        about("Report each token's log-probability under the raw model, and this many likeliest tokens."),
    ] = None
    n: Annotated[Annotated[int, Meta(ge=1, le=MAX_CHOICES)], about("Choices to return for each prompt.")] = 1
    best_of: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None,
        about("Generate this many choices, and return the `n` with the highest log-probability per token."),
    ] = None
    use_beam_search: Annotated[
        bool, about("Search instead of sampling, with `best_of` beams, or else `n`: at most 64.")
    ] = False
    length_penalty: Annotated[
        Annotated[float, Meta(ge=-10, le=10)],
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
        Annotated[int, Meta(ge=-1000, le=1000)], about("Lower goes first. Each point is worth 10,000 arrivals.")
    ] = 0
    deadline_s: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None,
        about("Seconds, waiting included, after which it ends with the finish reason `deadline`."),
    ] = None
    cache_salt: Annotated[
        Annotated[str, Meta(max_length=1024)] | None,
        about("Share cached prefixes only with requests that have the same salt."),
    ] = None

    @property
    def width(self) -> int:
        """The sequences that run for it."""
        return self.best_of or self.n

    @property
    def width_field(self) -> str:
        return "best_of" if self.best_of else "n"

    @property
    def num_engine_choices(self) -> int:
        """The engine picks the best beams, and the client the best samples."""
        return self.n if self.use_beam_search else self.width

    @property
    def num_likeliest(self) -> int | None:
        """How many of the likeliest tokens a sampler reports, or None if it need give no log-probability at all."""
        if self.use_beam_search:
            return max(2 * self.width, self.width + _EOS_ALLOWANCE, self.logprobs or 0)
        return (self.logprobs or 0) if self.width > self.n else self.logprobs

    def checked(self) -> "SamplingParams":
        """A copy whose fields have their declared types and ranges, which the constructor does not check."""
        params = convert(to_plain(msgspec.structs.asdict(self)), SamplingParams)
        num_bytes = len(_utf8("".join(params._stop_strings()), "stop"))
        _utf8(params.cache_salt or "", "cache_salt")
        if num_bytes > MAX_STOP_BYTES:
            raise InvalidRequestError(f"stop holds {num_bytes} bytes, over the limit of {MAX_STOP_BYTES}", "stop")
        if params.width < params.n:
            raise InvalidRequestError(f"best_of is {params.best_of}, and must be at least n, {params.n}", "best_of")
        if params.use_beam_search:
            params._check_beam_search()
        return params

    def for_ranks(self) -> "SamplingParams":
        """Less what no sampler reads, since it travels in every step."""
        temperature = 0 if self.use_beam_search else self.temperature
        return msgspec.structs.replace(self, temperature=temperature, stop=None, deadline_s=None, cache_salt=None)

    def stop_bytes(self) -> tuple[bytes, ...]:
        """The stop strings in UTF-8, less empty ones."""
        return _encoded(self._stop_strings())

    def _stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def _check_beam_search(self) -> None:
        if self.width > MAX_BEAMS:
            name = self.width_field
            raise InvalidRequestError(f"{name} asks for {self.width} beams, over the limit of {MAX_BEAMS}", name)
        for name, neutral in {"temperature": (0, 1), "top_k": (0, -1), "top_p": (1,)}.items():
            if (value := getattr(self, name)) not in neutral:
                raise InvalidRequestError(
                    f"A beam search follows the raw model and does not sample, so {name} cannot be {value}. "
                    f"Leave it out, or set it to {neutral[0]}.",
                    name,
                )


def _utf8(text: str, name: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{name} holds text that is not valid Unicode", name) from None


@functools.lru_cache(16)
def _encoded(strings: tuple[str, ...]) -> tuple[bytes, ...]:
    """The prompts and choices of one call share the result."""
    return tuple(string.encode() for string in strings if string)
