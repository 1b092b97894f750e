"""What an operator watches: Prometheus' metrics, the status page's history, and a line of statistics in the log."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from engine_wire.faults.incidents import Incident
from engine_wire.messages.client_messages import Output, Request, StepStats
from engine_wire.messages.status import Status

from .history import History
from .instruments import Instruments
from .log import log


@dataclass
class _Life:
    """Of one request. Times are monotonic."""

    prompt_len: int
    adapter: str | None
    arrived_at: float
    began_at: float | None = None  # its first step
    first_token_at: float | None = None
    last_tokens_at: dict[int, float] = field(default_factory=dict)  # by choice
    num_tokens: int = 0


class Telemetry:
    """It witnesses the journal. Only the connection's thread calls it, and any may read."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.instruments = Instruments()
        self.history = History(log.info, clock())
        self._clock = clock
        self._lives: dict[str, _Life] = {}

    def adapters_in_use(self) -> tuple[set[str], set[str]]:
        """Of the requests that have begun, and of the others."""
        lives = [(life.adapter, life.began_at) for life in list(self._lives.values()) if life.adapter]
        return {name for name, began in lives if began is not None}, {name for name, began in lives if began is None}

    def opened(self, request: Request) -> None:
        self._lives[request.request_id] = _Life(len(request.prompt_token_ids), request.params.adapter, self._clock())

    def stepped(self, step: StepStats) -> None:
        began_at, quickest_s = self._clock() - step.duration_s, min(step.busy_s)
        for life in self._known(step.new_request_ids):
            if life.began_at is None:  # a new engine names it again
                life.began_at = max(began_at, life.arrived_at)
                self.instruments.queue_s.observe(life.began_at - life.arrived_at)
        for rank, busy_s in enumerate(step.busy_s):
            self.instruments.lag_of(rank).inc(busy_s - quickest_s)
            self.history.tally.lags_s[rank] += busy_s - quickest_s

    def produced(self, output: Output) -> None:
        life, now, instruments, tally = (
            self._lives[output.request_id],
            self._clock(),
            self.instruments,
            self.history.tally,
        )
        if life.first_token_at is None and (output.sample or output.finish_reason == "length"):
            life.first_token_at = now
            instruments.first_token_s.observe(now - life.arrived_at)
            instruments.prefill_s.observe(now - (life.arrived_at if life.began_at is None else life.began_at))
            instruments.prompt_tokens.inc(life.prompt_len)
            instruments.cached_tokens.inc(output.num_cached_tokens)
            tally.first_tokens_s.append(now - life.arrived_at)
            tally.prompt_tokens += life.prompt_len
        if output.sample:
            life.num_tokens += 1
            tally.output_tokens += 1
            instruments.output_tokens.inc()
            if (last_at := life.last_tokens_at.get(output.choice)) is not None:
                instruments.between_tokens_s.observe(now - last_at)
                tally.gaps_s.append(now - last_at)
            life.last_tokens_at[output.choice] = now

    def closed(self, request_id: str, reason: str) -> None:
        life, now, instruments = self._lives.pop(request_id), self._clock(), self.instruments
        instruments.endings.labels(reason).inc()
        instruments.request_s.observe(now - life.arrived_at)
        instruments.prompt_lengths.observe(life.prompt_len)
        instruments.output_lengths.observe(life.num_tokens)
        if life.first_token_at is not None:
            instruments.decode_s.observe(now - life.first_token_at)

    def count_incident(self, incident: Incident, before: Incident | None) -> None:
        if before is None:
            self.instruments.incidents.labels(incident.kind).inc()
        was_open = before is None or before.recovered_after_s is None
        if was_open and incident.recovered_after_s is not None and incident.kind != "bad_request":
            self.instruments.recovery_s.observe(incident.recovered_after_s)

    def tick(self, status: Callable[[], Status]) -> None:
        self.history.tick(self._clock(), status)

    def _known(self, request_ids: Iterable[str]) -> list[_Life]:
        return [self._lives[each] for each in request_ids if each in self._lives]
