"""GET /metrics: the Prometheus counters and histograms, and gauges of the current state."""

import time
import typing
from collections.abc import Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from engine_wire.messages.status import State

from ..supervisor.supervisor import Supervisor

# Series that have a second name: vLLM's former one, or that of a count which is always equal here.
_ALIASES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
    "vllm:prefix_cache_hits": "vllm:prompt_tokens_cached",
    "vllm:prompt_tokens": "vllm:prefix_cache_queries",
}


class Metrics:
    def __init__(self, supervisor: Supervisor, model_name: str) -> None:
        self._supervisor = supervisor
        self._labels = {"model_name": model_name, "engine": "0"}

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for family in (*self._supervisor.telemetry.instruments.registry.collect(), *self._gauges()):
            for name in filter(None, (family.name, _ALIASES.get(family.name))):
                labelled = Metric(name, family.documentation, family.type)
                for sample in family.samples:
                    if (suffix := sample.name.removeprefix(family.name)) != "_created":
                        labelled.add_sample(name + suffix, self._labels | sample.labels, sample.value)
                yield labelled

    def _gauges(self) -> Iterator[Metric]:
        status, config = self._supervisor.snapshot(), self._supervisor.config
        requests, kv = status.requests, status.kv
        yield GaugeMetricFamily("vllm:num_requests_running", "Requests that hold blocks.", requests.running)
        num_waiting = requests.waiting + requests.swapped
        yield GaugeMetricFamily("vllm:num_requests_waiting", "Requests that wait or are swapped out.", num_waiting)
        reasons = GaugeMetricFamily("vllm:num_requests_waiting_by_reason", "Waiting requests.", labels=["reason"])
        num_deferred = min(self._supervisor.num_deferred, num_waiting)
        reasons.add_metric(["capacity"], num_waiting - num_deferred)
        reasons.add_metric(["deferred"], num_deferred)
        yield reasons
        yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.", kv.usage)
        yield CounterMetricFamily("vllm:num_preemptions", "Preemptions of requests.", requests.preemptions)
        if kv.total_blocks:
            sizes = {"block_size": kv.block_size, "num_gpu_blocks": kv.total_blocks}
            yield _info("vllm:cache_config_info", "The KV cache.", 1, **sizes)
        if config.enable_lora:
            running, waiting = (",".join(sorted(each)) for each in self._supervisor.telemetry.adapters_in_use())
            labels = {"max_lora": config.max_loras, "running_lora_adapters": running, "waiting_lora_adapters": waiting}
            yield _info("vllm:lora_requests_info", "Adapters in use.", time.time(), **labels)

        states = GaugeMetricFamily("lockstep_state", "1 for the state that the server is in.", labels=["state"])
        for state in typing.get_args(State):
            states.add_metric([state], state == status.state)
        yield states
        yield GaugeMetricFamily("lockstep_ranks", "Running ranks.", len(status.ranks))
        yield GaugeMetricFamily("lockstep_ranks_wanted", "The value of --tp.", config.tp)


def _info(name: str, meaning: str, value: float, **labels: object) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=list(labels))
    family.add_metric(list(map(str, labels.values())), value)
    return family
