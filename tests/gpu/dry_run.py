"""A rank on torch's meta device, where tensors have no contents and no kernel runs.

The interpreter's device is the host, so it forgives what a GPU would not. Here a rank fails if it mixes devices,
compiles during a step, stalls the host before the step's one wait, or touches the host's memory inside a graph.
With DRY_RUN_COMPILES set, each kernel is also compiled, for sm_90.
"""

import contextlib
import os

import torch
import triton
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.kernels.compile_for_gpus import AbsentGpu
from workers.backends.cuda import device
from workers.backends.cuda.triton_backend import TritonBackend
from workers.rank import Rank
from workers.runner.lora_slots import LoraSlots

aten = torch.ops.aten
_COPIES = (aten.copy_.default, aten._to_copy.default)


class Inspector(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.is_in_step = self.is_capturing = self.may_stall = False
        self.num_waits = 0
        self.shared_address = None
        self.compiled = set()

    @contextlib.contextmanager
    def setting(self, name):
        setattr(self, name, True)
        try:
            yield
        finally:
            setattr(self, name, False)

    def __torch_dispatch__(self, function, types, arguments=(), settings=None):
        settings = settings or {}
        tensors = [each for each in tree_leaves((arguments, settings)) if isinstance(each, torch.Tensor)]
        devices = {each.device.type for each in tensors} | {torch.device(settings.get("device") or "meta").type}
        assert not (self.is_capturing and "cpu" in devices), f"{function} touches the host inside a graph"
        if function is aten._local_scalar_dense.default and arguments[0].is_meta:
            self.stall(function)
            return 0
        if function in _COPIES and len(devices) > 1 and (settings.get("device") or any(t.is_meta for t in tensors)):
            if not settings.get("non_blocking", arguments[-1] is True):
                self.stall(function)
            if function is aten._to_copy.default and arguments[0].is_meta:
                return torch.zeros_like(arguments[0], device="cpu")
            if function is aten.copy_.default:
                return arguments[0]
        else:
            assert len({each.device for each in tensors if each.ndim}) <= 1, f"{function} mixes devices"
        return function(*arguments, **settings)

    def stall(self, cause):
        assert self.may_stall or not self.is_in_step, f"{cause} stalls the host"

    def wait(self):
        self.num_waits += 1
        if self.num_waits > 1:
            self.stall("a second wait")

    def check_launch(self, kernel, arguments):
        for each in arguments:
            if isinstance(each, torch.Tensor):
                assert each.is_meta or each.data_ptr() == self.shared_address, f"{kernel} reads the host's memory"

    def check_compilation(self, key, repr, fn, **_):
        assert (fn.name, key) in self.compiled or not self.is_in_step, f"a step compiles {repr}"
        self.compiled.add((fn.name, key))
        return not os.environ.get("DRY_RUN_COMPILES")


def plant():
    inspector, launch, step = Inspector(), triton.JITFunction.run, Rank._step

    class Meta(device.Interpreter):
        torch_device = torch.device("meta")
        num_processors = 132
        wait = staticmethod(inspector.wait)

        def share(self, words):
            shared = super().share(words)
            inspector.shared_address = shared.data_ptr()
            return shared

        def capture(self, work):
            with inspector.setting("is_capturing"):
                work()
            return lambda: None

    def launch_nothing(kernel, *arguments, warmup, **settings):
        inspector.check_launch(kernel, [*arguments, *settings.values()])
        return launch(kernel, *arguments, warmup=True, **settings)

    def inspected_step(*arguments):
        inspector.num_waits = 0
        with inspector.setting("is_in_step"):
            return step(*arguments)

    device.Interpreter, triton.JITFunction.run, Rank._step = Meta, launch_nothing, inspected_step
    distributed.all_reduce = distributed.all_gather = lambda *_: None
    # The two documented exceptions to one wait in a step.
    LoraSlots._load = inspector.setting("may_stall")(LoraSlots._load)
    TritonBackend.to_host = inspector.setting("may_stall")(TritonBackend.to_host)
    triton.runtime.driver.set_active(AbsentGpu(90))
    triton.knobs.runtime.jit_cache_hook = inspector.check_compilation
    inspector.__enter__()
