"""Measure any OpenAI-style server through HTTP.

    python -m benchmarks.load http://127.0.0.1:8000

Prompts are random token ids, so no two share a prefix. Rates are tokens over the whole wall time,
prefill and this client included, but that of the long context is timed from the first token.
That workload needs a context of 4,128 tokens.
The token counts are checked against the server's usage.
"""

import itertools
import json
import random
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

from benchmarks import parser_for
from launcher.http_client import HttpClient

_TIMEOUT_S = 300
_TOKEN_IDS = range(1000, 30_000)  # ordinary tokens in the vocabularies of all common models


@dataclass(frozen=True)
class Workload:
    streams: int
    tokens_in: int
    tokens_out: int
    times_prefill: bool = True

    @property
    def counted_tokens(self) -> int:
        """The output tokens, or the prompt tokens where only one token is generated."""
        if not self.times_prefill:
            return self.streams * (self.tokens_out - 1)
        return self.streams * (self.tokens_out if self.tokens_out > 1 else self.tokens_in)


WORKLOADS = {
    "single": Workload(1, 32, 128),
    "batch": Workload(16, 128, 128),
    "prefill": Workload(1, 1024, 1),
    "long": Workload(1, 4000, 128, times_prefill=False),
}


@dataclass(frozen=True)
class Measurement:
    tokens_per_s: float
    first_tokens_s: Sequence[float]  # of each stream
    gaps_s: Sequence[float]  # between two tokens of a stream

    @classmethod
    def pooled(cls, rounds: Sequence["Measurement"]) -> "Measurement":
        """Combine rounds: the median rate, and all their latencies, so that a slow round shows in the tail."""
        return cls(
            statistics.median(each.tokens_per_s for each in rounds),
            [first for each in rounds for first in each.first_tokens_s],
            [gap for each in rounds for gap in each.gaps_s],
        )

    def latencies_ms(self) -> dict[str, float]:
        """Return medians and 99th percentiles. With a hundred samples or fewer, the latter is the maximum."""
        figures = {}
        for name, seconds in (("first_token", self.first_tokens_s), ("between_tokens", self.gaps_s or [0])):
            figures[f"{name}_ms"] = 1000 * statistics.median(seconds)
            figures[f"{name}_p99_ms"] = 1000 * sorted(seconds)[len(seconds) * 99 // 100]
        return figures


class Target:
    def __init__(self, url: str, models: Sequence[str] | None = None, api_key: str | None = None) -> None:
        """Streams use the `models` round-robin."""
        self._client = HttpClient(url.rstrip("/").removesuffix("/v1"), _TIMEOUT_S, api_key)
        self._models = models or [self._client.json("/v1/models")["data"][0]["id"]]

    def measure(self, workload: Workload) -> Measurement:
        prompts = [random.choices(_TOKEN_IDS, k=workload.tokens_in) for _ in range(workload.streams)]
        start = time.perf_counter()
        with ThreadPoolExecutor(workload.streams) as pool:
            streams = list(
                pool.map(self._stream, itertools.cycle(self._models), prompts, itertools.repeat(workload.tokens_out))
            )
        end, firsts = time.perf_counter(), [arrivals[0] - start for arrivals in streams]
        gaps = [after - before for arrivals in streams for before, after in itertools.pairwise(arrivals)]
        wall_s = end - start - (0 if workload.times_prefill else min(firsts))
        return Measurement(workload.counted_tokens / wall_s, firsts, gaps)

    def _stream(self, model: str, prompt: list[int], num_tokens: int) -> list[float]:
        """Return the arrival time of each chunk that has a choice."""
        body = {"model": model, "prompt": prompt, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with self._client.open("/v1/completions", body) as lines:
            events = [(time.perf_counter(), line[5:]) for line in lines if line.startswith(b"data:") and b"{" in line]
        chunks = [(arrival, json.loads(data)) for arrival, data in events]
        usage = (chunks[-1][1].get("usage") if chunks else None) or {}
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), num_tokens):
            raise RuntimeError(
                f"expected {len(prompt)} tokens in and {num_tokens} out; the stream ended with {chunks[-1:]}"
            )
        return [arrival for arrival, chunk in chunks if chunk["choices"]]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("url")
    parser.add_argument(
        "--model", nargs="+", help="streams use several round-robin; by default the first that the server lists"
    )
    parser.add_argument("--api-key")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--repeat", type=int, default=3, choices=range(1, 101), metavar="N", help="report the median of N"
    )
    arguments = parser.parse_args()

    target = Target(arguments.url, arguments.model, arguments.api_key)
    target.measure(Workload(1, 8, 8))
    for name in arguments.workloads:
        result = Measurement.pooled([target.measure(WORKLOADS[name]) for _ in range(arguments.repeat)])
        exact = {"tokens_per_s": result.tokens_per_s} | result.latencies_ms()
        figures = {key: round(value, 1) for key, value in exact.items()}
        print(json.dumps({"workload": name} | asdict(WORKLOADS[name]) | figures), flush=True)


if __name__ == "__main__":
    main()
