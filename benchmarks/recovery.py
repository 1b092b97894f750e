"""Strike a server under load, many times with each kind of fault, and measure what its callers see.

    python -m benchmarks.recovery [--tp 4] [--faults 20] [--kinds kill hang] [-- further launcher flags]

It exits with 1 if a verdict is wrong or an output changes.
"""

import argparse
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass

from benchmarks.servers import Server, launch, wait_for
from benchmarks.stories import Story

# What is done, and the verdict that it should get.
KINDS = {
    "kill": "rank_dead",
    "kill-long": "rank_dead",
    "crash": "rank_dead",
    "raise": "rank_error",
    "skip_collective": "desync",
    "hang": "rank_hung",
    "spin": "rank_hung",
    "stop": "rank_hung",
    "kill-engine": "engine_dead",
    "stop-engine": "engine_hung",
}
_STREAMS, _TOKENS_IN, _TOKENS_OUT = 8, 16, 20
_LONG_CONTEXT, _TOKENS_PER_LONG_FAULT = 7000, 16


@dataclass
class Trial:
    verdict_s: float
    pause_s: float
    is_right: bool
    is_identical: bool = False


def strike(server: Server, kind: str, stories: list[Story], rng: random.Random) -> Trial:
    status, seen = server.json("/status"), len(server.json("/incidents"))
    rank = rng.choice(status["ranks"])
    time.sleep(rng.uniform(0, 0.1))  # any moment of a step, and of the watchdog's tick
    struck_at, struck_at_unix = time.monotonic(), time.time()
    if kind.startswith(("kill", "stop")):
        victim = status["engine"] if kind.endswith("engine") else rank
        os.kill(victim["pid"], signal.SIGKILL if kind.startswith("kill") else signal.SIGSTOP)
    else:
        server.json("/faults", {"kind": kind, "rank": rank["rank"]})
    # Tokens that were on their way may still come. Asking the server meanwhile would slow it down.
    for story, num_tokens in [(story, len(story.arrivals)) for story in stories]:
        story.reach(num_tokens + 4)
    wait_for(server.is_healthy, "the recovery")
    incidents = [each for each in server.json("/incidents")[seen:] if each["kind"] != "straggler"]
    expected = [(KINDS[kind], [] if kind.endswith("engine") else [rank["rank"]])]
    return Trial(
        verdict_s=incidents[0]["created"] - struck_at_unix if incidents else float("inf"),
        pause_s=max(story.longest_pause_s(struck_at) for story in stories),
        is_right=[(each["kind"], each["ranks"]) for each in incidents] == expected,
    )


def with_short_contexts(server: Server, kind: str, num_faults: int, rng: random.Random) -> list[Trial]:
    def begin() -> list[Story]:
        return [Story(server, seed, _TOKENS_IN, _TOKENS_OUT) for seed in range(_STREAMS)]

    expected, trials = [story.answer() for story in begin()], []
    for _ in range(num_faults):
        stories = begin()
        for story in stories:
            story.reach(2)
        trials.append(strike(server, kind, stories, rng))
        trials[-1].is_identical = [story.answer() for story in stories] == expected
    return trials


def with_a_long_context(server: Server, kind: str, num_faults: int, rng: random.Random) -> list[Trial]:
    """One stream takes all the faults."""
    shape = (_LONG_CONTEXT, (num_faults + 1) * _TOKENS_PER_LONG_FAULT)
    expected, story, trials = Story(server, 0, *shape).answer(), Story(server, 0, *shape), []
    for _ in range(num_faults):
        story.reach(len(story.arrivals) + 2)
        trials.append(strike(server, kind, [story], rng))
    for trial in trials:
        trial.is_identical = story.answer() == expected
    return trials


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tp", type=int, default=4)
    parser.add_argument("--faults", type=int, default=20, choices=range(1, 61), metavar="N", help="of each kind")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_args()

    rng, has_missed = random.Random(0), False
    flags = ["--tp", str(arguments.tp), "--enable-fault-injection", *arguments.flags]
    print(f"{'verdict, s':>32}{'pause, s':>16}{'right':>8}{'same':>8}")
    print(" " * 16 + f"{'median':>8}{'max':>8}" * 2)
    with tempfile.TemporaryFile() as log, launch(flags, log) as server:
        for kind in arguments.kinds:
            if kind == "skip_collective" and arguments.tp == 1:
                continue
            run = with_a_long_context if kind == "kill-long" else with_short_contexts
            trials = run(server, kind, arguments.faults, rng)
            times = [[trial.verdict_s for trial in trials], [trial.pause_s for trial in trials]]
            counts = [sum(trial.is_right for trial in trials), sum(trial.is_identical for trial in trials)]
            cells = [f"{statistics.median(each):8.2f}{max(each):8.2f}" for each in times]
            print(f"{kind:<16}", *cells, *(f"{f'{count}/{len(trials)}':>8}" for count in counts), sep="", flush=True)
            has_missed |= min(counts) < len(trials)
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
