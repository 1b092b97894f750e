"""Seeded, sampled streams with logprobs: any change in their logits shows."""

import itertools
import json
import random
import threading
import time
import uuid

from benchmarks.servers import Server, wait_for


class Story(threading.Thread):
    def __init__(self, server: Server, seed: int, tokens_in: int, tokens_out: int) -> None:
        super().__init__(daemon=True)
        self.arrivals: list[float] = []
        self.events: list[object] = []  # each token with its logprob, or an error
        self._server = server
        prompt = random.Random(seed).choices(range(1000, 30_000), k=tokens_in)
        self._body = {"prompt": prompt, "max_tokens": tokens_out, "seed": seed, "logprobs": 0}
        self._body["cache_salt"] = uuid.uuid4().hex  # a story that is told again is also computed again
        self.start()

    def run(self) -> None:
        with self._server.open("/v1/completions", self._body | {"ignore_eos": True, "stream": True}) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    self.events.append(event.get("error") or event["choices"][0]["logprobs"])
                    self.arrivals.append(time.monotonic())

    def reach(self, num_tokens: int) -> None:
        wait_for(lambda: len(self.arrivals) >= num_tokens or not self.is_alive(), f"token {num_tokens}")
        if not self.is_alive():
            raise SystemExit(f"A stream ended too early, with {self.events[-1:]}")

    def answer(self) -> list[object]:
        self.join()
        return self.events if len(self.events) == self._body["max_tokens"] else [*self.events, object()]

    def longest_pause_s(self, since: float) -> float:
        return max(after - before for before, after in itertools.pairwise(self.arrivals) if after > since)
