"""Callers of every temper. Each valid request that is read to its end must get its undisturbed answer."""

import contextlib
import http.client
import json
import random
import socket
import threading
import time
import urllib.parse
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.servers import Server
from benchmarks.soak import menu
from benchmarks.soak.menu import Dish

_NUM_CALLERS = 10
_TEMPERS = {"finished": 70, "stalled": 6, "hung up": 12, "refused": 12}


class Callers:
    def __init__(self, server: Server, dishes: list[Dish], misses: list[str]) -> None:
        """It gets the undisturbed answers."""
        self.counts: Counter[str] = Counter()
        self._server = server
        self._dishes = dishes
        self._misses = misses
        self._expected = self._ask_all()
        if refusals := [answer for answer in self._expected if "error" in answer]:
            raise SystemExit(f"A request failed with no fault injected: {refusals[0]}")

    def ask_again(self) -> None:
        if self._ask_all() != self._expected:
            self._misses.append("After the faults, some answer is not what it was before them.")

    @contextlib.contextmanager
    def calling(self, seed: int) -> Iterator[None]:
        is_over = threading.Event()
        with ThreadPoolExecutor(_NUM_CALLERS) as pool:
            calls = [pool.submit(self._call, random.Random(f"{seed} {n}"), is_over) for n in range(_NUM_CALLERS)]
            try:
                yield
            finally:
                is_over.set()
        self.counts = sum((each.result() for each in calls), Counter())

    def _ask_all(self) -> list[dict[Any, Any]]:
        with ThreadPoolExecutor(_NUM_CALLERS) as pool:
            return list(pool.map(self._ask, self._dishes))

    def _call(self, rng: random.Random, is_over: threading.Event) -> Counter[str]:
        counts: Counter[str] = Counter()
        while not is_over.is_set():
            [temper], number = rng.choices(list(_TEMPERS), list(_TEMPERS.values())), rng.randrange(len(self._dishes))
            counts[temper] += 1
            if temper == "hung up":
                with contextlib.closing(self._send(self._dishes[number])):
                    time.sleep(rng.expovariate(1))
            elif temper == "refused":
                dish = menu.invalid(rng)
                if (answer := self._ask(dish)).get("status") not in (400, 404):
                    self._misses.append(f"{dish.body} was not refused as a mistake: {answer}")
            elif (
                answer := self._ask(self._dishes[number], rng.uniform(1, 8) * (temper == "stalled"))
            ) != self._expected[number]:
                self._misses.append(f"Request {number} {answer.get('error', 'got another answer')}")
        return counts

    def _send(self, dish: Dish) -> http.client.HTTPConnection:
        tenant = (f"127.0.0.{1 + threading.get_native_id() % 2}", 0)  # the same answers, from two prefix caches
        connection = http.client.HTTPConnection(
            urllib.parse.urlsplit(self._server.url).netloc, timeout=self._server.timeout_s, source_address=tenant
        )
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)  # so that a stall fills it
        connection.request("POST", dish.path, json.dumps(dish.body))
        return connection

    def _ask(self, dish: Dish, stall_s: float = 0) -> dict[Any, Any]:
        try:
            with contextlib.closing(self._send(dish)) as connection:
                time.sleep(stall_s)
                reply = connection.getresponse()
                text = reply.read().decode()
        except (OSError, http.client.HTTPException) as error:
            return {"error": repr(error)}
        if reply.status != 200:
            return {"error": text, "status": reply.status}
        events = (
            [line[6:] for line in text.split("\n") if line.startswith("data: {")] if dish.body.get("stream") else [text]
        )
        return _joined(list(map(json.loads, events)))


def _joined(events: list[dict[str, Any]]) -> dict[Any, Any]:
    """All that an answer says, by choice and field, however it was cut into events."""
    whole: dict[Any, Any] = defaultdict(list)
    for event in events:
        if "error" in event:
            return event
        for choice in event["choices"]:
            message = choice.get("delta") or choice.get("message") or {}
            fields = {name: choice.get(name) for name in ("text", "finish_reason", "prompt_logprobs")}
            for name, value in (fields | (choice.get("logprobs") or {}) | {"said": message.get("content")}).items():
                whole[choice["index"], name] += value or []
    return dict(whole)
