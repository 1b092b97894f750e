"""Measure W8A8, the fp8 KV cache and LoRA adapters: speed through HTTP, accuracy, and memory while loading.

    python -m benchmarks.formats [--model M] [--only speed | accuracy | loading] [-- further launcher flags]

The text is the start of Query 31 in Isaac Newton's Opticks (fourth edition, 1730), which is in the public domain.
"""

import contextlib
import math
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks import parser_for
from benchmarks.derived import write_adapter, write_quantized
from benchmarks.load import WORKLOADS, Target
from benchmarks.servers import launch
from client import Engine, SamplingParams
from client.models.files import ModelFiles
from engine_wire.options.config import DEFAULT_MODEL, EngineConfig

_WINDOW_TOKENS, _NUM_WINDOWS = 1024, 8
_ADAPTERS = "abcd"


def our_perplexity(model: Path, windows: list[list[int]], **options: Any) -> float:
    with Engine(model, **options) as engine:
        results = engine.generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return math.exp(
        -statistics.mean(each.logprob for result in results for each in result.prompt_logprobs or () if each)
    )


def their_perplexity(model: Path, windows: list[list[int]]) -> float:
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        losses = [loaded(ids, labels=ids).loss.item() for ids in torch.tensor(windows)[:, None]]
    return math.exp(statistics.mean(losses))


def report_perplexity(source: Path, quantized: Path, windows: list[list[int]]) -> None:
    figures = {
        "bfloat16": our_perplexity(source, windows),
        "bfloat16, fp8 cache": our_perplexity(source, windows, kv_cache_dtype="fp8"),
        "W8A8 checkpoint": our_perplexity(quantized, windows),
        "W8A8 checkpoint, tp 2": our_perplexity(quantized, windows, tp=2),
        "W8A8 checkpoint, fp8 cache": our_perplexity(quantized, windows, kv_cache_dtype="fp8"),
        "--quantization int8": our_perplexity(source, windows, quantization="int8"),
        "transformers in float32": their_perplexity(source, windows),
        "compressed-tensors in float32": their_perplexity(quantized, windows),
    }
    for name, perplexity in figures.items():
        print(f"{name:<34}{perplexity:8.3f}")


def report_rounding(source: Path, window: list[int]) -> None:
    with torch.no_grad():
        oracle = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        expected = oracle(torch.tensor([window])).logits[0].log_softmax(-1).numpy()
    for dtype in ("bfloat16", "float32"):
        with Engine(source, dtype=dtype) as engine:
            [result] = engine.generate(window, SamplingParams(max_tokens=0, prompt_logprobs=20))
        entries = filter(None, result.prompt_logprobs or ())
        errors = np.abs([top.logprob - expected[n, top.token_id] for n, each in enumerate(entries) for top in each.top])
        rms = np.sqrt(np.mean(errors**2))
        print(f"{dtype}: error of the 20 likeliest logprobs: root mean square {rms:.2g}, largest {errors.max():.2g}")


def report_speed(source: Path, quantized: Path, folder: Path, rounds: int, flags: list[str]) -> None:
    """Print each setup's speed. Setups alternate within a round, and a ratio is the median over rounds."""
    modules = [f"{name}={write_adapter(source, folder / name, ord(name), 0.01, r=16)}" for name in _ADAPTERS]
    with contextlib.ExitStack() as running:
        plain, int8, fp8, adapted = (
            running.enter_context(launch(["--model", str(model), *own, *flags]))
            for model, own in [
                (source, []),
                (quantized, []),
                (source, ["--kv-cache-dtype", "fp8"]),
                (source, ["--enable-lora", "--lora-modules", *modules]),
            ]
        )
        targets = {"bfloat16": plain.target, "W8A8": int8.target, "fp8 cache": fp8.target}
        targets["four adapters"] = Target(adapted.url, list(_ADAPTERS))
        print(f"{'tokens/s (over bfloat16)':<26}" + "".join(f"{name:>16}" for name in targets))
        for label, workload in WORKLOADS.items():
            rates = [[each.measure(workload).tokens_per_s for each in targets.values()] for _ in range(rounds)]
            medians = np.median(rates, 0), np.median([np.divide(row, row[0]) for row in rates], 0)
            cells = [f"{rate:.0f} ({ratio:.2f})" for rate, ratio in zip(*medians, strict=True)]
            print(f"{label:<26}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def report_loading(source: Path, quantized: Path) -> None:
    """Print a rank's memory after loading. Until the first request, its shared memory is its weights."""
    setups = {"bfloat16": (source, "auto"), "W8A8 checkpoint": (quantized, "auto"), "int8 at load": (source, "int8")}
    for name, (model, quantization) in setups.items():
        with Engine(model, tp=2, quantization=quantization) as engine:
            status = Path(f"/proc/{engine.status()['ranks'][0]['pid']}/status").read_text()
        mib = {field: int(kib) // 1024 for field, kib in re.findall(r"(\w+):\s+(\d+) kB", status)}
        print(f"{name}, a rank of two: weights {mib['RssShmem']} MiB, resident {mib['VmRSS']}, peak {mib['VmHWM']}")


def main() -> None:
    parser = parser_for(__doc__, rounds=7)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", choices=["speed", "accuracy", "loading"])
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_args()

    files = ModelFiles(EngineConfig(model=arguments.model))
    files.fetch_weights()
    text = Path(__file__).with_name("opticks.txt").read_text("utf-8")
    token_ids = transformers.AutoTokenizer.from_pretrained(files.folder).encode(text)
    windows = [
        token_ids[start : start + _WINDOW_TOKENS] for start in range(0, len(token_ids) - _WINDOW_TOKENS, _WINDOW_TOKENS)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        quantized = write_quantized(files.folder, Path(scratch, "W8A8"), token_ids[:16])
        if arguments.only in (None, "speed"):
            report_speed(files.folder, quantized, Path(scratch), arguments.rounds, arguments.flags)
        if arguments.only in (None, "accuracy"):
            report_perplexity(files.folder, quantized, windows[:_NUM_WINDOWS])
            report_rounding(files.folder, windows[0])
        if arguments.only in (None, "loading"):
            report_loading(files.folder, quantized)


if __name__ == "__main__":
    main()
