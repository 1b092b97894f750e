"""The result types of the Python API."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from engine_wire.messages.client_messages import FinishReason


class TokenLogprob(Struct, frozen=True, gc=False):
    """A token's logprob. A response may hold millions, so the garbage collector must not track them."""

    token_id: int
    token_bytes: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()  # the likeliest tokens at this position, best first
    rank: int | None = None  # for a prompt token: 1 if it was the likeliest

    @property
    def token(self) -> str:
        """The token as text. A partial character shows as an escape, such as \\xe2."""
        return self.token_bytes.decode(errors="backslashreplace")


@dataclass(frozen=True)
class Delta:
    """One streamed token. Its text is empty while a character or a stop string may be unfinished."""

    request_id: str
    index: int  # the choice; with several prompts, numbered across all of them
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None  # the stop string or stop token that ended it
    prompt_logprobs: list[TokenLogprob | None] | None = None  # in the first delta of each choice
    reasoning: str = ""  # a chat's thought, without its markers
    content: str = ""  # the answer. Either may lag behind `text`, while a marker may be unfinished.


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None
    reasoning: str = ""  # a chat's thought, without its markers
    content: str = ""  # the answer


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    seed: int | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0  # prompt tokens found in the prefix cache
    prompt_logprobs: list[TokenLogprob | None] | None = None  # None for the first token, which nothing predicts


def join(index: int, deltas: Sequence[Delta]) -> CompletionOutput:
    logprobs = [each for delta in deltas for each in delta.logprobs or ()]
    return CompletionOutput(
        index=index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        logprobs=None if deltas[-1].logprobs is None else logprobs,
        finish_reason=deltas[-1].finish_reason,
        stop_reason=deltas[-1].stop_reason,
        reasoning="".join(delta.reasoning for delta in deltas),
        content="".join(delta.content for delta in deltas),
    )
