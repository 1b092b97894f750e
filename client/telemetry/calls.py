"""What the supervisor has seen of one request, and of the requests of one call together."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine_wire.faults.incidents import IncidentSummary
from engine_wire.messages.client_messages import Request
from engine_wire.options.sampling_params import SamplingParams

_MAX_INCIDENTS = 16


@dataclass
class ChoiceStats:
    first_token_at: float
    last_token_at: float
    num_tokens: int = 1


@dataclass
class RequestStats:
    """Token counts, and times on the monotonic clock. Only the I/O thread changes them."""

    request_id: str
    prompt_len: int
    params: SamplingParams
    arrived_at: float = field(default_factory=time.monotonic)
    began_at: float | None = None  # its first step
    first_token_at: float | None = None
    ended_at: float | None = None
    choices: dict[int, ChoiceStats] = field(default_factory=dict)  # those that have a token
    num_tokens: int = 0
    num_cached_tokens: int = 0
    finish_reason: str | None = None
    incidents: tuple[IncidentSummary, ...] = ()  # the latest that it was in or waited for

    @classmethod
    def of(cls, request: Request) -> "RequestStats":
        return cls(request.request_id, len(request.prompt_token_ids), request.params)

    def note_incident(self, incident: IncidentSummary) -> None:
        self.incidents = (*(each for each in self.incidents if each.id != incident.id), incident)[-_MAX_INCIDENTS:]


@dataclass
class CallStats:
    requests: Sequence[RequestStats] = ()  # none until the call is admitted

    @property
    def num_prompt_tokens(self) -> int:
        return sum(each.prompt_len for each in self.requests)

    @property
    def num_cached_tokens(self) -> int:
        return sum(each.num_cached_tokens for each in self.requests)

    @property
    def num_generated_tokens(self) -> int:
        return sum(each.num_tokens for each in self.requests)

    @property
    def began_at(self) -> float | None:
        return min(filter(None, (each.began_at for each in self.requests)), default=None)

    @property
    def first_token_at(self) -> float | None:
        return min(filter(None, (each.first_token_at for each in self.requests)), default=None)

    @property
    def finish_reason(self) -> str | None:
        """The least welcome reason for which one of the requests has ended."""
        reasons = {each.finish_reason for each in self.requests}
        return next((each for each in ("error", "abort", "deadline", "length", "stop") if each in reasons), None)

    @property
    def incidents(self) -> list[IncidentSummary]:
        by_id = {incident.id: incident for each in self.requests for incident in each.incidents}
        return sorted(by_id.values(), key=lambda incident: incident.created)[-_MAX_INCIDENTS:]
