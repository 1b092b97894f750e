"""Measure the time to first token for a question about one image, beside transformers in the same run.

Both start from a PNG file's bytes, and Lockstep is asked through HTTP. Each round has a new picture, so nothing is
cached. transformers runs in float32 and in bfloat16, since which is faster depends on the CPU.
"""

import contextlib
import functools
import io
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks import parser_for
from benchmarks.servers import Server, launch, wait_for_quiet
from tests.support.vision_checkpoints import asking, data_url, picture, saved

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUESTION = "What is in this picture?"


class _Transformers:
    def __init__(self, dtype: torch.dtype, settings: dict[str, Any]) -> None:
        self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(_MODEL, dtype=dtype)
        self._processor: Any = transformers.AutoProcessor.from_pretrained(_MODEL, backend="pil", **settings)

    def count_prompt_and_answer(self, file: bytes) -> int:
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}]
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self._processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        return len(self._model.generate(**inputs.to(self._model.dtype), max_new_tokens=1, do_sample=False)[0])


def _ask(server: Server, file: bytes) -> int:
    body = {"messages": asking(_QUESTION, data_url(file)), "max_tokens": 1, "temperature": 0}
    return int(server.json("/v1/chat/completions", body)["usage"]["total_tokens"])


def _compare(is_split: bool, sizes: list[int], dtypes: list[str], num_rounds: int) -> None:
    settings = {"do_image_splitting": is_split}
    contenders: dict[str, Callable[[bytes], int]] = {
        f"transformers, {dtype}": _Transformers(getattr(torch, dtype), settings).count_prompt_and_answer
        for dtype in dtypes
    }
    times: dict[str, list[float]] = {}
    with contextlib.ExitStack() as servers:
        for tp in sizes:
            flags = ["--model", _MODEL, "--tp", str(tp), "--mm-processor-kwargs", json.dumps(settings)]
            contenders[f"Lockstep, --tp {tp}"] = functools.partial(_ask, servers.enter_context(launch(flags)))
        for seed in range(num_rounds):
            file, lengths = saved(picture(512, 512, seed)), set()
            for name, answer in contenders.items():
                wait_for_quiet()
                start = time.perf_counter()
                lengths.add(answer(file))
                times.setdefault(name, []).append(time.perf_counter() - start)
            [length] = lengths  # all have read the same prompt
    best = min(statistics.median(times[f"transformers, {dtype}"]) for dtype in dtypes)
    print(f"Splitting {'on' if is_split else 'off'}, {length - 1:,} tokens:")
    for name, each in times.items():
        print(f"  {name:<26}{statistics.median(each):>7.2f} s{best / statistics.median(each):>7.2f} x", flush=True)


def main() -> None:
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--tp", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="of transformers")
    parser.add_argument("--splitting", nargs="+", choices=["off", "on"], default=["off", "on"])
    arguments = parser.parse_args()
    for splitting in arguments.splitting:
        _compare(splitting == "on", arguments.tp, arguments.dtypes, arguments.rounds)


if __name__ == "__main__":
    main()
