"""Collects request and step statistics for Prometheus, the status page's history and the log."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from engine_wire.faults.incidents import Incident
from engine_wire.messages.client_messages import Output, Request, StepStats
from engine_wire.messages.status import Status

from .history import History
from .instruments import Instruments
from .log import log


@dataclass
class _Stats:
    """One unfinished request's token counts and monotonic timestamps."""

    prompt_len: int
    adapter: str | None
    arrived_at: float = field(default_factory=time.monotonic)
    began_at: float | None = None  # its first step
    first_token_at: float | None = None
    last_tokens_at: dict[int, float] = field(default_factory=dict)  # by choice
    num_tokens: int = 0


class Telemetry:
    """The journal's observer. Only the I/O thread updates it; any thread may read."""

    def __init__(self) -> None:
        self.instruments = Instruments()
        self.history = History(log.info, time.monotonic())
        self._stats: dict[str, _Stats] = {}

    def adapters_in_use(self) -> tuple[set[str], set[str]]:
        """Return the LoRA adapters of running requests, and those of waiting ones."""
        pairs = [(each.adapter, each.began_at) for each in list(self._stats.values()) if each.adapter]
        return {name for name, began in pairs if began is not None}, {name for name, began in pairs if began is None}

    def opened(self, request: Request) -> None:
        self._stats[request.request_id] = _Stats(len(request.prompt_token_ids), request.params.adapter)

    def stepped(self, step: StepStats) -> None:
        began_at, fastest_s = time.monotonic() - step.duration_s, min(step.busy_s)
        for stats in filter(None, map(self._stats.get, step.new_request_ids)):
            if stats.began_at is None:  # a new engine reports it again
                stats.began_at = max(began_at, stats.arrived_at)
                self.instruments.queue_s.observe(stats.began_at - stats.arrived_at)
        for rank, busy_s in enumerate(step.busy_s):
            self.instruments.lag_of(rank).inc(busy_s - fastest_s)
            self.history.tally.lags_s[rank] += busy_s - fastest_s

    def produced(self, output: Output) -> None:
        stats, now = self._stats[output.request_id], time.monotonic()
        instruments, tally = self.instruments, self.history.tally
        if stats.first_token_at is None and (output.sample or output.finish_reason == "length"):
            stats.first_token_at = now
            instruments.first_token_s.observe(now - stats.arrived_at)
            instruments.prefill_s.observe(now - (stats.arrived_at if stats.began_at is None else stats.began_at))
            instruments.prompt_tokens.inc(stats.prompt_len)
            instruments.cached_tokens.inc(output.num_cached_tokens)
            tally.first_tokens_s.append(now - stats.arrived_at)
            tally.prompt_tokens += stats.prompt_len
        if output.sample:
            stats.num_tokens += 1
            tally.output_tokens += 1
            instruments.output_tokens.inc()
            if (last_at := stats.last_tokens_at.get(output.choice)) is not None:
                instruments.between_tokens_s.observe(now - last_at)
                tally.gaps_s.append(now - last_at)
            stats.last_tokens_at[output.choice] = now

    def closed(self, request_id: str, reason: str) -> None:
        stats, now, instruments = self._stats.pop(request_id), time.monotonic(), self.instruments
        instruments.endings.labels(reason).inc()
        instruments.request_s.observe(now - stats.arrived_at)
        instruments.prompt_lengths.observe(stats.prompt_len)
        instruments.output_lengths.observe(stats.num_tokens)
        if stats.first_token_at is not None:
            instruments.decode_s.observe(now - stats.first_token_at)

    def count_incident(self, incident: Incident, before: Incident | None) -> None:
        if before is None:
            self.instruments.incidents.labels(incident.kind).inc()
        was_open = before is None or before.recovered_after_s is None
        if was_open and incident.recovered_after_s is not None and incident.kind != "bad_request":
            self.instruments.recovery_s.observe(incident.recovered_after_s)

    def tick(self, status: Callable[[], Status]) -> None:
        self.history.tick(time.monotonic(), status)
