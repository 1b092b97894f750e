"""Run the simulator for a million steps, or for one seed."""

import argparse
import itertools
import time
from collections import Counter

from tests.simulator.run import simulate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seed", type=int, help="Run only this one.")
    arguments = parser.parse_args()

    start = time.perf_counter()
    events: Counter[str] = Counter()
    for seed in itertools.count(arguments.first_seed) if arguments.seed is None else [arguments.seed]:
        events += simulate(seed) + Counter(seeds=1)
        if events["steps"] >= arguments.steps:
            break
    print(f"No violation in {time.perf_counter() - start:.0f} s.")
    for name, count in sorted(events.items()):
        print(f"{count:>12,} {name}")


if __name__ == "__main__":
    main()
