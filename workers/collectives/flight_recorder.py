"""Saves torch's flight recorder (recent gloo and NCCL collectives) for the engine's incident reports."""

import contextlib
import os
import threading

_NUM_ENTRIES = 16


class FlightRecorder:
    def __init__(self, fd: int, backend: str) -> None:
        """Call this before the process group exists, since torch reads the buffer size only once."""
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", str(_NUM_ENTRIES))
        self._fd = fd
        self._dump_name = "_dump_nccl_trace_json" if backend == "nccl" else "_dump_fr_trace_json"
        self._lock = threading.Lock()

    def save(self) -> None:
        """Write the trace. Any thread may call this, even while another waits in a collective."""
        import torch

        with self._lock, contextlib.suppress(Exception):  # these functions are private, and an incident can do without
            trace = getattr(torch._C._distributed_c10d, self._dump_name)()
            os.pwrite(self._fd, trace, 0)
            os.ftruncate(self._fd, len(trace))
