"""Prometheus counters and histograms. The `vllm:` ones have vLLM's names, so that its dashboards work."""

import functools
import typing

from prometheus_client import CollectorRegistry, Counter, Histogram

from engine_wire.faults.incidents import IncidentKind
from engine_wire.messages.client_messages import FinishReason

_STEPS = (1, 1.5, 2, 3, 5, 7.5)
_SECONDS = [round(step * 10**power, 4) for power in range(-3, 3) for step in _STEPS]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Instruments:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = functools.partial(Counter, registry=self.registry)
        seconds = functools.partial(Histogram, registry=self.registry, buckets=_SECONDS)
        tokens = functools.partial(Histogram, registry=self.registry, buckets=_TOKENS)

        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens processed, including cached ones.")
        self.cached_tokens = counter("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.output_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self.endings = counter("vllm:request_success", "Finished requests, by reason.", ["finished_reason"])
        self.first_token_s = seconds("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens_s = seconds("vllm:inter_token_latency_seconds", "Between two tokens of a choice.")
        self.request_s = seconds("vllm:e2e_request_latency_seconds", "From arrival to the end.")
        self.queue_s = seconds("vllm:request_queue_time_seconds", "From arrival to the first step.")
        self.prefill_s = seconds("vllm:request_prefill_time_seconds", "From the first step to the first token.")
        self.decode_s = seconds("vllm:request_decode_time_seconds", "From the first token to the end.")
        self.prompt_lengths = tokens("vllm:request_prompt_tokens", "Tokens in a request's prompt.")
        self.output_lengths = tokens("vllm:request_generation_tokens", "Tokens in all choices of a request.")

        self.incidents = counter("lockstep_incidents", "Incidents, by kind.", ["kind"])
        self.recovery_s = seconds("lockstep_recovery_seconds", "From a fault's detection until requests resumed.")
        lags = counter("lockstep_rank_lag_seconds", "Time that the fastest rank waited for this one.", ["rank"])
        self.lag_of = functools.cache(lags.labels)

        # Prometheus sees no increase in a series that begins at 1.
        for kind in typing.get_args(IncidentKind):
            self.incidents.labels(kind)
        for reason in (*typing.get_args(FinishReason), "error"):
            self.endings.labels(reason)
