"""The result of one row of a step. Every row gets exactly one, from the rank that owns it."""

from msgspec import Struct


class SequenceState(Struct, frozen=True, array_like=True, gc=False):
    """What a sequence carries from token to token that its tokens do not determine.

    It goes to the ranks with a row, returns with the sampled token, and is stored only at commit, so a rerun starts
    from the same state. The scheduler and the journal pass it on without reading it.
    """

    mirostat_mu: float | None = None
    closing_at: int | None = None  # the position of a draw that must lead on to the end of a thought


class Sample(Struct, frozen=True, array_like=True, gc=False, omit_defaults=True):
    """One generated token, with its logprobs if the request asks for them."""

    token_id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


class PromptLogprob(Struct, frozen=True, array_like=True, gc=False):
    """The logprob of one prompt token."""

    logprob: float
    rank: int  # 1 for the likeliest token
    top_logprobs: tuple[tuple[int, float], ...] = ()


class _Computed(Struct, frozen=True, array_like=True, gc=False, omit_defaults=True, kw_only=True, tag=True):
    """The base of the results whose row has written its tokens to the KV cache."""

    prompt_logprobs: tuple[PromptLogprob, ...] = ()  # for the positions in Row.logprob_range


class Sampled(_Computed, frozen=True, tag=0):
    """The row reached the end of its sequence, and the next token was sampled."""

    sample: Sample
    state: SequenceState | None = None
    weight: int = 1  # how many ordinary rows this one was worth, with the time that its sampler took


class Prefilled(_Computed, frozen=True, tag=1):
    """The row was a prefill chunk or an image, and had nothing to sample."""


class Deferred(_Computed, frozen=True, tag=2):
    """The row's grammar mask was not ready in time. Its last token runs again, in a waiting row until it `is_ready`."""

    is_ready: bool = False


class DeadEnd(_Computed, frozen=True, tag=3):
    """The request's grammar allows no next token. That is the caller's error, and no fault."""

    reason: str


class RowError(Struct, frozen=True, array_like=True, gc=False, tag=4):
    """The row gave NaN, or its sampler raised. Its sequence does not advance, and the other rows are unaffected."""

    message: str


RowResult = Sampled | Prefilled | Deferred | DeadEnd | RowError
