"""The drill's test streams: seeded, sampled completions with logprobs, so that any change in the logits shows."""

import http.client
import itertools
import json
import random
import threading
import time
import urllib.error
import uuid
from typing import Any

from launcher.drill.endpoint import Endpoint

StreamOutput = tuple[str, list[tuple[str, float]]]  # the text, and each token with its logprob


class SeededStream(threading.Thread):
    def __init__(self, server: Endpoint, seed: int, tokens_in: int, tokens_out: int, **fields: Any) -> None:
        """Start the request at once, on its own thread. `fields` go into the request body."""
        super().__init__(daemon=True)
        self.arrivals: list[float] = []  # of each token
        self.error: dict[str, Any] | None = None  # set if it ends abnormally
        self._server = server
        self._text = ""
        self._tokens: list[tuple[str, float]] = []
        prompt = random.Random(seed).choices(server.common_tokens, k=tokens_in)
        self._body = {"prompt": prompt, "max_tokens": tokens_out, "seed": seed, "logprobs": 0, "ignore_eos": True}
        self._body["cache_salt"] = uuid.uuid4().hex  # so that a repeat misses the prefix cache
        self._body |= fields
        self.start()

    def run(self) -> None:
        try:
            self.error = self._read()
        except (OSError, ValueError, LookupError, http.client.HTTPException) as error:
            self.error = {"message": f"{type(error).__name__}: {error}"}

    def has_reached(self, num_tokens: int) -> bool:
        return len(self.arrivals) >= num_tokens or not self.is_alive()

    def reach(self, num_tokens: int) -> None:
        self._server.wait_for(lambda: self.has_reached(num_tokens), f"token {num_tokens}")

    def result(self) -> StreamOutput:
        """Wait for the stream to end."""
        self._server.wait_for(lambda: not self.is_alive(), "a request to end")
        return self._text, self._tokens

    def was_running(self, start: float, end: float) -> bool:
        return bool(self.arrivals) and self.arrivals[0] < start and self.arrivals[-1] > end

    def longest_pause_s(self, since: float) -> float:
        gaps = (after - before for before, after in itertools.pairwise(self.arrivals) if after > since)
        return max(gaps, default=0.0)

    def _read(self) -> dict[str, Any] | None:
        try:
            response = self._server.open("/v1/completions", self._body | {"stream": True})
        except urllib.error.HTTPError as error:
            return dict(json.load(error)["error"])
        with response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    count, wanted = len(self._tokens), self._body["max_tokens"]
                    return None if count == wanted else {"message": f"It got {count} tokens, and asked for {wanted}."}
                if line.startswith(b"data: "):
                    event = json.loads(line[6:])
                    if "error" in event:
                        return dict(event["error"])
                    self._take(event["choices"][0])
        return {"message": "It was cut off."}

    def _take(self, choice: dict[str, Any]) -> None:
        self._text += choice["text"]
        if logprobs := choice["logprobs"]:
            self._tokens += zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
            self.arrivals += [time.monotonic()] * len(logprobs["tokens"])
