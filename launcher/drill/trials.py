"""One fault under load, and the judgement of what followed."""

import http.client
import random
import time
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct

from client.models.config import describe_model
from client.models.files import ModelFiles
from engine_wire.errors import LockstepError
from engine_wire.faults.incidents import IncidentSummary
from engine_wire.options.config import EngineConfig
from launcher.drill.endpoint import Endpoint, NoAnswerError
from launcher.drill.scenarios import Name, NotApplicableError, Strike, aim, incidents_of, status_of
from launcher.drill.streams import Answer, Story

_MIN_STORY_S = 0.4  # so that a fault finds them running
_MAX_WAIT_S = 0.1  # before a strike, which may then come at any moment of a step and of the watchdog's tick
_MAX_ATTEMPTS = 3
_SLOW_STEP_TIMEOUTS = 1.25


@dataclass(frozen=True)
class Load:
    streams: int = 8
    tokens_in: int = 16
    tokens_out: int = 20  # more where the model is fast
    reuses_prompts: bool = False  # from the prefix cache, for long ones


class Trial(Struct, frozen=True, kw_only=True):
    fault: Name
    result: Literal["ok", "miss", "skipped"]
    rank: int | None = None  # that was struck
    expected: str | None = None
    verdict: str | None = None
    detected_after_s: float | None = None  # from the strike
    pause_s: float | None = None  # the longest gap between two tokens of any stream
    streams_interrupted: int = 0
    output_changed: bool | None = None
    reasons: list[str] = []  # why it is a miss, or was skipped
    incidents: list[IncidentSummary] = []


class Drill:
    def __init__(self, server: Endpoint, config: EngineConfig, load: Load) -> None:
        """Run the load undisturbed, for the answers that it should keep."""
        backends = status_of(server).backends
        assert backends is not None
        self.backends = backends
        self.promises_same_bits = backends.kernels == "numba"
        self._server = server
        self._load = load
        self._rng = random.Random(0)
        self._is_lost = False
        self._num_streams = max(1, min(load.streams, config.max_num_seqs - 1))  # a seat is left for a poison request
        self._num_layers = describe_model(ModelFiles(config.model), config).num_layers
        # The slow step outlasts the hang timeout, while no layer of it comes near that.
        hang_timeout_s = config.hang_timeout_s(backends.device)
        self._layer_delay_s = hang_timeout_s * min(0.5, _SLOW_STEP_TIMEOUTS / self._num_layers)
        max_model_len = server.json("/v1/models")["data"][0]["max_model_len"]
        self._max_tokens_out = max_model_len - load.tokens_in
        if self._max_tokens_out < load.tokens_out:
            raise LockstepError(
                f"The drill's requests have {load.tokens_in + load.tokens_out} tokens, and this server takes "
                f"{max_model_len}. Raise --max-model-len or --num-kv-blocks."
            )
        self._tokens_out = load.tokens_out
        self._expected: list[Answer] = []
        while self._rehearse() < _MIN_STORY_S and self._lengthen():
            pass

    def run(self, name: Name) -> Trial:
        if self._is_lost:
            return Trial(fault=name, result="skipped", reasons=["The server was lost to an earlier fault."])
        try:
            for _ in range(_MAX_ATTEMPTS):
                trial = self.strike(aim(name, self._server, self._rng))
                if trial.streams_interrupted or trial.result == "miss":
                    return trial
                if self._lengthen():
                    self._rehearse()
        except NotApplicableError as error:
            return Trial(fault=name, result="skipped", reasons=[str(error)])
        except (LockstepError, OSError, http.client.HTTPException) as error:
            self._is_lost = True
            return Trial(fault=name, result="miss", reasons=[f"The server did not come back. {error}"])
        reason = "Every stream ended before the fault came, so this proves nothing. Raise --max-model-len."
        return msgspec.structs.replace(trial, result="miss", reasons=[reason])

    def _begin(self) -> list[Story]:
        fields: dict[str, Any] = {"cache_salt": None} if self._load.reuses_prompts else {}
        shape = self._load.tokens_in, self._tokens_out
        return [Story(self._server, seed, *shape, **fields) for seed in range(self._num_streams)]

    def _rehearse(self) -> float:
        """Return for how long the briefest story ran."""
        stories = self._begin()
        self._expected = [story.answer() for story in stories]
        if errors := _errors_of(stories):
            raise LockstepError(f"A request failed with no fault injected: {errors[0]}")
        return min(story.arrivals[-1] - story.arrivals[0] for story in stories)

    def _lengthen(self) -> bool:
        before, self._tokens_out = self._tokens_out, min(2 * self._tokens_out, self._max_tokens_out)
        return self._tokens_out > before

    def strike(self, strike: Strike) -> Trial:
        server, num_seen, stories = self._server, len(incidents_of(self._server)), self._begin()
        server.wait_for(
            # In a small cache, some have to wait for others to end.
            lambda: all(each.has_reached(2) for each in stories) or any(each.has_reached(8) for each in stories),
            "the streams to begin",
        )
        time.sleep(self._rng.uniform(0, _MAX_WAIT_S))
        struck_at, struck_at_unix = time.monotonic(), time.time()
        latecomer = strike.deliver(server, self._layer_delay_s, seed=self._rng.getrandbits(32))
        latecomer.answer()
        has_changed = [story.answer() for story in stories] != self._expected
        errors = _errors_of(stories if strike.name == "poison" else [*stories, latecomer])
        if errors and not server.is_healthy():
            raise NoAnswerError(errors[0])
        server.wait_for(server.is_healthy, "/health to turn 200")
        server.json("/faults", method="DELETE")
        incidents = incidents_of(server)[num_seen:]

        verdict, reasons = strike.verdict_of(incidents), [f"An innocent request failed: {each}" for each in errors]
        if verdict != strike.expected:
            reasons += [f"The verdict should be {strike.expected}.", *(each.summary for each in incidents)]
        if has_changed and self.promises_same_bits:
            reasons.append("The output changed, and these kernels promise the same bits.")
        culprit = incidents[-1] if incidents and strike.name == "poison" else next(iter(incidents), None)
        if strike.name == "poison" and not (culprit and (latecomer.error or {}).get("incident") == culprit.id):
            reasons.append("The poison request did not fail with its incident's id.")
        delay_s = self._layer_delay_s * self._num_layers if strike.name == "slow" else 0.0
        if delay_s and latecomer.arrivals and latecomer.arrivals[0] - struck_at < delay_s:
            reasons.append(f"No step was delayed by {delay_s:.1f} s.")

        felt_at = struck_at + (incidents[0].created - struck_at_unix if incidents else delay_s)
        return Trial(
            fault=strike.name,
            result="miss" if reasons else "ok",
            rank=strike.rank,
            expected=strike.expected,
            verdict=verdict,
            detected_after_s=round(culprit.created - struck_at_unix, 3) if culprit else None,
            pause_s=round(max(story.longest_pause_s(struck_at) for story in stories), 3),
            streams_interrupted=sum(story.was_running(struck_at, felt_at) for story in stories),
            output_changed=has_changed,
            reasons=reasons,
            incidents=incidents,
        )


def _errors_of(stories: list[Story]) -> list[str]:
    """Each only once."""
    return list(dict.fromkeys(story.error["message"] for story in stories if story.error))
