"""The CUDA calls of a rank (streams, events, graphs and memory), and a CPU stand-in for Triton's interpreter."""

import time
from collections.abc import Callable

import torch

from engine_wire.faults.progress import Collective, Phase, ProgressSlot
from workers.runner.timer import Timer

_SPIN_S = 0.1  # longer than most steps, whose end a sleep would notice late
_SLEEP_S = 0.001

Work = Callable[[], object]


class _EventTimer(Timer):
    """Uses the GPU's clock, and is read after a wait. The host's clock would count its work on the samplers."""

    def __init__(self) -> None:
        self._started, self._stopped = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def start(self) -> None:
        self._started.record()

    def stop(self) -> None:
        self._stopped.record()

    def elapsed_s(self) -> float:
        return float(self._started.elapsed_time(self._stopped)) / 1000


class Gpu:
    def __init__(self, index: int, timeout_s: float) -> None:
        self.torch_device = torch.device("cuda", index)
        torch.cuda.set_device(self.torch_device)
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        self.num_processors: int = torch.cuda.get_device_properties(self.torch_device).multi_processor_count
        self._timeout_s = timeout_s
        self._done = torch.cuda.Event()
        self.timer = _EventTimer()
        self._graph_memory = torch.cuda.graph_pool_handle()  # one graph runs at a time, so all can share it

    def require_bytes(self, weight_bytes: int) -> None:
        free, total = torch.cuda.mem_get_info(self.torch_device)
        if weight_bytes > free:
            raise MemoryError(
                f"this rank's weights need {weight_bytes / 2**30:.1f} GiB, and GPU {self.torch_device.index} has "
                f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free. Raise --tp, or choose a smaller model."
            )

    def share(self, words: memoryview) -> torch.Tensor:
        """Let kernels write to this host memory."""
        tensor = torch.frombuffer(words, dtype=torch.int64)
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), words.nbytes, 0))
        return tensor

    def wait(self) -> None:
        """Block until the queued work has finished, and raise any device error."""
        # Poll, because a blocking wait has no timeout, and torch's watchdog sees no collective inside a graph.
        self._done.record()
        start = time.monotonic()
        while not self._done.query():
            waited_s = time.monotonic() - start
            if waited_s > self._timeout_s:
                raise TimeoutError(f"the GPU has not finished after {waited_s:.0f} s")
            if waited_s > _SPIN_S:
                time.sleep(_SLEEP_S)

    def capture(self, work: Work) -> Work:
        """Return a function that queues what `work` queues, on the same addresses."""
        # torch.cuda.graph would also empty the allocator's cache, and so give up what the profiling run reserved.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")  # NCCL's threads call CUDA too
        work()
        graph.capture_end()
        return graph.replay

    def peak_bytes(self, work: Work) -> int:
        """Run `work`, and return its peak memory use."""
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    def spare_bytes(self, utilization: float) -> int:
        free, total = torch.cuda.mem_get_info(self.torch_device)
        return free - int(total * (1 - utilization))


class Interpreter:
    """Stands in for `Gpu`. Kernels run as they are launched, in host memory: nothing is waited for or captured."""

    torch_device = torch.device("cpu")
    num_processors = 2
    timer = Timer()

    def share(self, words: memoryview) -> torch.Tensor:
        return torch.frombuffer(words, dtype=torch.int64)

    def wait(self) -> None:
        pass

    def capture(self, work: Work) -> Work:
        return work

    def peak_bytes(self, work: Work) -> int:
        work()
        return 0

    def spare_bytes(self, utilization: float) -> None:
        return None


Device = Gpu | Interpreter


class SyncingProgressSlot(ProgressSlot):
    """The slot for the reference kernels on a GPU. The host writes it, so it waits at each phase and collective."""

    def __init__(self, progress_slot: ProgressSlot, device: Device) -> None:
        super().__init__(progress_slot.words)
        self._device = device

    def set_phase(self, phase: Phase) -> None:
        self._device.wait()
        super().set_phase(phase)

    def enter(self, collective: Collective, size: int) -> int:
        self._device.wait()
        return super().enter(collective, size)

    def leave(self) -> None:
        self._device.wait()
        super().leave()
