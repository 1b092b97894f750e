"""Messages between the client and the engine."""

from typing import Literal

from msgspec import Struct

from engine_wire.incidents import Incident
from engine_wire.rank_messages import Sample
from engine_wire.sampling_params import SamplingParams
from engine_wire.status import Status

FinishReason = Literal["stop", "length", "abort"]


class Vocabulary(Struct, frozen=True, tag="vocabulary"):
    """Sent once, before any request, so that the engine can end a request without a tokenizer."""

    token_bytes: tuple[bytes, ...]  # as they appear in the output: empty for special tokens
    eos_token_ids: frozenset[int]


class Request(Struct, frozen=True, tag="request"):
    """Checked by the client: ids are in range, the length fits, and seed and max_tokens are set."""

    request_id: str
    prompt_token_ids: tuple[int, ...]
    params: SamplingParams


class Abort(Struct, frozen=True, tag="abort"):
    request_id: str


class ClientHeartbeat(Struct, frozen=True, tag="heartbeat"):
    pass


class Shutdown(Struct, frozen=True, tag="shutdown"):
    """End the ranks and exit, whatever is running."""


class Output(Struct, frozen=True, array_like=True):
    """One committed token of a request, or its end, or both."""

    request_id: str
    sample: Sample | None = None
    finish_reason: FinishReason | None = None
    stop_bytes: bytes | None = None  # the stop string that matched
    error: str | None = None


class Report(Struct, frozen=True, tag="report"):
    """The outputs of a step. With none, it is the engine's heartbeat."""

    status: Status
    outputs: tuple[Output, ...] = ()


class Notice(Struct, frozen=True, tag="notice"):
    """A line for the log."""

    text: str
    is_warning: bool = False


class Ready(Struct, frozen=True, tag="ready"):
    max_model_len: int


class Failure(Struct, frozen=True, tag="failure"):
    """The last words of the engine, or of a fork server that cannot start."""

    message: str
    incident: Incident | None = None


ToEngine = Vocabulary | Request | Abort | ClientHeartbeat | Shutdown
FromEngine = Report | Notice | Ready | Failure
