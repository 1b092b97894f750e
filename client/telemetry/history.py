"""Throughput and latency for each second of the last 15 minutes, and a log line every 10 s while busy."""

import collections
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from engine_wire.messages.status import Status

_POINT_S, _NUM_POINTS = 1.0, 900
_POINTS_IN_A_LINE = 10


class Point(Struct, frozen=True):
    time: float  # Unix
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    first_token_s: float | None  # the mean
    between_tokens_s: float | None
    longest_gap_s: float | None
    running: int
    waiting: int
    kv_usage: float
    rank_lags: tuple[float, ...]  # the share of the time for which the fastest rank waited for each


@dataclass
class Tally:
    """Totals since the last point."""

    since: float
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_tokens_s: list[float] = field(default_factory=list)
    gaps_s: list[float] = field(default_factory=list)
    lags_s: dict[int, float] = field(default_factory=lambda: collections.defaultdict(float))


class History:
    def __init__(self, log_line: Callable[[str], None], now: float) -> None:
        self.tally = Tally(now)
        self._log_line = log_line
        self._points: collections.deque[Point] = collections.deque(maxlen=_NUM_POINTS)
        self._unlogged: list[Point] = []

    def after(self, unix_time: float) -> list[Point]:
        return [point for point in self._points.copy() if point.time > unix_time]

    def tick(self, now: float, get_status: Callable[[], Status]) -> None:
        tally = self.tally
        if (seconds := now - tally.since) < _POINT_S:
            return
        self.tally, status = Tally(now), get_status()
        point = Point(
            round(time.time(), 3),
            round(tally.prompt_tokens / seconds, 1),
            round(tally.output_tokens / seconds, 1),
            _mean(tally.first_tokens_s),
            _mean(tally.gaps_s),
            round(max(tally.gaps_s), 5) if tally.gaps_s else None,
            status.requests.running,
            status.requests.waiting + status.requests.swapped,
            round(status.kv.usage, 5),
            tuple(round(min(tally.lags_s[rank.rank] / seconds, 1), 3) for rank in status.ranks),
        )
        self._points.append(point)
        if self._unlogged or point.running or point.waiting or tally.prompt_tokens or tally.output_tokens:
            self._unlogged.append(point)
        if len(self._unlogged) == _POINTS_IN_A_LINE:
            self._log_line(_line(self._unlogged, status))
            self._unlogged = []


def _mean(values: Sequence[float]) -> float | None:
    return round(statistics.fmean(values), 5) if values else None


def _line(points: Sequence[Point], status: Status) -> str:
    last = points[-1]
    prompts = statistics.fmean(point.prompt_tokens_per_s for point in points)
    outputs = statistics.fmean(point.output_tokens_per_s for point in points)
    return (
        f"Tokens/s: {prompts:,.1f} in, {outputs:,.1f} out. Requests: {last.running:,} running, {last.waiting:,} "
        f"waiting. KV cache: {last.kv_usage:.1%}. Preemptions so far: {status.requests.preemptions:,}."
    )
