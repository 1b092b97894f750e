"""The timer of a forward pass, by the host's clock. A GPU uses CUDA events instead."""

import time


class Timer:
    def start(self) -> None:
        self._start_s = time.monotonic()

    def stop(self) -> None:
        self._stop_s = time.monotonic()

    def elapsed_s(self) -> float:
        return self._stop_s - self._start_s
