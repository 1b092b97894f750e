"""GPU throughput and latency through `Engine`, and the time that a start and a recovery take."""

import functools
import gc
import itertools
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.baseline import LLAMA_8B, Transformers, copy_bytes_per_s, median_s
from benchmarks.load import WORKLOADS, Workload
from client import Engine, SamplingParams

_WORKLOADS = [WORKLOADS["single"], WORKLOADS["batch"], Workload(128, 128, 128), WORKLOADS["prefill"]]
_OPTIONS = {"device": "cuda", "kernels": "triton", "max_num_batched_tokens": 2048}
_LONG_CONTEXT = 16_384
_REPEAT = 3

Generate = Callable[[list[list[int]], int], None]


def measure_speed() -> str:
    """Return a section of the report."""
    limit = copy_bytes_per_s()
    with tempfile.TemporaryDirectory() as folder:
        baseline = Transformers()
        baseline.save(Path(folder))
        rates, bytes_per_token = {"transformers": _rates(baseline.generate)}, baseline.bytes_per_token
        del baseline
        gc.collect()
        torch.cuda.empty_cache()

        with Engine(folder, enforce_eager=True, incident_dir=folder, **_OPTIONS) as engine:
            rates["Lockstep, eager"] = _rates(functools.partial(_generate, engine))
        start = time.perf_counter()
        with Engine(folder, incident_dir=folder, **_OPTIONS) as engine:
            facts = {"Start, with the kernels and the checkpoint cached": f"{time.perf_counter() - start:.1f} s"}
            rates["Lockstep"] = _rates(functools.partial(_generate, engine))
            facts |= _latencies(engine)

    share = rates["Lockstep"][0] * bytes_per_token / limit
    facts["Weights read for each token"] = f"{bytes_per_token / 1e9:.2f} GB"
    facts["A copy within the GPU, read plus written"] = f"{limit / 1e12:.2f} TB/s"
    facts["One stream's share of that"] = f"{share:.0%}"
    lines = ["## Speed\n", f"| streams x (tokens in, out) | {' | '.join(rates)} |", "|---" * (1 + len(rates)) + "|"]
    for each, *row in zip(_WORKLOADS, *rates.values(), strict=True):
        cells = " | ".join(f"{rate:,.0f}" for rate in row)
        lines.append(f"| {each.streams} x ({each.tokens_in}, {each.tokens_out}) | {cells} |")
    lines += ["\nTokens per second: of output, or of the prompt where there is one token of output.\n"]
    return "\n".join([*lines, *(f"- {name}: {value}" for name, value in facts.items()), ""])


def _prompt(length: int) -> list[int]:
    return random.choices(range(LLAMA_8B["vocab_size"]), k=length)


def _generate(engine: Engine, prompts: list[list[int]], num_tokens: int) -> None:
    results = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True))
    assert all(len(result.outputs[0].token_ids) == num_tokens for result in results)


def _rates(generate: Generate) -> list[float]:
    def rate(workload: Workload) -> float:
        def run() -> None:
            generate([_prompt(workload.tokens_in) for _ in range(workload.streams)], workload.tokens_out)

        counted = workload.tokens_out if workload.tokens_out > 1 else workload.tokens_in
        tokens_per_s = workload.streams * counted / median_s(run, _REPEAT)
        print(f"{time.strftime('%X')} {workload}: {tokens_per_s:,.0f} tokens/s", flush=True)
        return tokens_per_s

    return list(map(rate, _WORKLOADS))


def _gaps_s(engine: Engine, context: int, *, kill_rank: bool = False, **sampling: Any) -> list[float]:
    """Return the inter-token latencies of one stream."""
    times = [time.perf_counter()]
    for _ in engine.stream(_prompt(context), SamplingParams(max_tokens=128, ignore_eos=True, **sampling)):
        times.append(time.perf_counter())
        if kill_rank and len(times) == 10:
            os.kill(engine.status()["ranks"][0]["pid"], signal.SIGKILL)
    return [after - before for before, after in itertools.pairwise(times)]


def _latencies(engine: Engine) -> dict[str, str]:
    long_gaps_s = _gaps_s(engine, _LONG_CONTEXT, temperature=0)
    gaps_s = {
        "greedy": _gaps_s(engine, 32, temperature=0),
        "with top-k 50 and top-p 0.9": _gaps_s(engine, 32, top_k=50, top_p=0.9),
        # A bias of 0 changes no token, but moves the row from the plain sampling kernel to the chain kernel.
        "the same, in the chain kernel": _gaps_s(engine, 32, top_k=50, top_p=0.9, logit_bias={0: 0}),
        "greedy, in the chain kernel": _gaps_s(engine, 32, temperature=0, logit_bias={0: 0}),
        "with min-p and penalties": _gaps_s(engine, 32, min_p=0.05, repetition_penalty=1.1, frequency_penalty=0.2),
        "with tail-free sampling, which is done on the host": _gaps_s(engine, 32, tfs=0.95),
        f"greedy, after {_LONG_CONTEXT:,} tokens": long_gaps_s,
    }
    facts = {f"Between tokens, {name}": f"{1000 * statistics.median(each):.2f} ms" for name, each in gaps_s.items()}
    facts[f"First token after {_LONG_CONTEXT:,}"] = f"{long_gaps_s[0]:.2f} s"
    free, total = torch.cuda.mem_get_info()
    facts["GPU memory in use, at --gpu-memory-utilization 0.9"] = f"{1 - free / total:.1%}"
    pauses_s = [max(_gaps_s(engine, 1024, kill_rank=True, temperature=0)) for _ in range(_REPEAT)]
    facts["A stream's pause when its rank is killed"] = f"{statistics.median(pauses_s):.1f} s"
    return facts
