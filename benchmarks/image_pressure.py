"""Chat requests with 512 x 512 images, 16 at a time, on a tiny Mllama whose cache holds about half of them.

Each response is compared with that of a server whose cache holds them all. It exits with 1 if any differs, if a block
leaks, if there is an incident, or unless requests were both swapped and recomputed.
"""

import hashlib
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import parser_for
from benchmarks.servers import launch
from tests.support.vision_checkpoints import asking, data_url, picture, write_vision_checkpoint

_AT_ONCE = 16
_BLOCK_SIZE, _BLOCK_GIB = 16, 10_240 / 2**30


def _serve(flags: list[str], num_requests: int, length: int) -> tuple[list[bytes], dict[str, Any], int]:
    """Return a digest of each response, the final status, and the number of incidents."""

    def ask(seed: int) -> bytes:
        text = "".join(random.Random(seed).choices("bc", k=length - 3))  # a token each, and the template adds three
        body = {"messages": asking(text, data_url(picture(512, 512, seed))), "seed": seed, "logprobs": True}
        response = server.json("/v1/chat/completions", body | {"max_tokens": length, "ignore_eos": True})
        assert (response["usage"]["prompt_tokens"], response["usage"]["completion_tokens"]) == (length, length)
        return hashlib.sha256(repr(response["choices"]).encode()).digest()

    with launch(flags) as server, ThreadPoolExecutor(_AT_ONCE) as pool:
        digests = list(pool.map(ask, range(num_requests)))
        incidents = [each for each in server.json("/incidents") if each["kind"] != "straggler"]
        return digests, server.json("/status"), len(incidents)


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=2048, help="in each prompt, and in each response")
    parser.add_argument("--tp", type=int, default=2)
    arguments = parser.parse_args()
    per_request = 2 * arguments.tokens // _BLOCK_SIZE
    cramped = ["--num-kv-blocks", str(_AT_ONCE // 2 * per_request)]
    cramped += ["--preemption-mode", "swap", "--swap-space", str(per_request * _BLOCK_GIB)]

    with tempfile.TemporaryDirectory() as folder:
        flags = ["--model", str(write_vision_checkpoint(Path(folder), "mllama")), "--tp", str(arguments.tp)]
        start = time.perf_counter()
        found, status, num_incidents = _serve(flags + cramped, arguments.requests, arguments.tokens)
        seconds = time.perf_counter() - start
        expected, roomy, _ = _serve(flags, arguments.requests, arguments.tokens)
    assert roomy["requests"]["preemptions"] == 0
    num_changed = sum(one != other for one, other in zip(found, expected, strict=True))
    num_swaps, num_removed = status["requests"]["swaps"], status["kv"]["used_blocks"]
    num_recomputes = status["requests"]["preemptions"] - num_swaps
    print(
        f"{len(found):,} requests in {seconds:,.0f} s, with {num_swaps:,} swaps and {num_recomputes:,} recomputes. "
        f"Responses changed: {num_changed}. Blocks left: {num_removed}. Incidents: {num_incidents}."
    )
    return int(bool(num_changed or num_removed or num_incidents or not num_swaps or not num_recomputes))


if __name__ == "__main__":
    sys.exit(main())
