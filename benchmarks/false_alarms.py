"""Load a healthy server beside busy processes, pause all of it now and then, and count its incidents.

    python -m benchmarks.false_alarms [--tp 4] [--minutes 15] [--busy 8]

It exits with 1 if there is an incident, or if an output changes.
"""

import contextlib
import itertools
import sys
import time

from benchmarks import parser_for
from benchmarks.servers import Server, busy_processes, launch
from launcher.drill.streams import SeededStream

_PAUSE_S = 10
_PAUSE_EVERY_S = 120
_SHAPES = [(16, 48)] * 4 + [(4000, 4)]  # of the streams that are kept running: tokens in and out


def pause(server: Server) -> None:
    processes = server.processes
    for process in processes:
        process.suspend()
    time.sleep(_PAUSE_S)
    for process in processes:
        process.resume()


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--tp", type=int, default=4)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--busy", type=int, default=8, help="processes that only spin")
    arguments = parser.parse_args()

    with contextlib.ExitStack() as running:
        server = running.enter_context(launch(["--tp", str(arguments.tp)]))
        expected = [SeededStream(server, seed, *shape).result() for seed, shape in enumerate(_SHAPES)]
        running.enter_context(busy_processes(arguments.busy))
        streams = [SeededStream(server, seed, *shape) for seed, shape in enumerate(_SHAPES)]
        finished, num_changed, num_pauses, start = [0] * len(streams), 0, 0, time.monotonic()
        for seed in itertools.cycle(range(len(streams))):
            if (elapsed_s := time.monotonic() - start) > 60 * arguments.minutes:
                break
            if elapsed_s > (num_pauses + 0.5) * _PAUSE_EVERY_S:
                pause(server)
                num_pauses += 1
            streams[seed].join(0.2)
            if not streams[seed].is_alive():
                finished[seed] += 1
                num_changed += streams[seed].result() != expected[seed] or bool(streams[seed].error)
                streams[seed] = SeededStream(server, seed, *_SHAPES[seed])
        incidents, status = server.json("/incidents"), server.json("/status")

    for incident in incidents:
        print(f"{incident['kind']}: {incident['summary']}")
    print(f"{status['step']} steps, {sum(finished)} requests ({finished[-1]} long) and {num_pauses} pauses")
    print(f"{len(incidents)} incidents, {num_changed} changed outputs")
    return bool(incidents or num_changed)


if __name__ == "__main__":
    sys.exit(main())
