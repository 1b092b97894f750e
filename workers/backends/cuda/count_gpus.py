"""Counts the GPUs for the engine, in a process of its own: a broken driver can make that hang."""

import os

from engine_wire.messages.launch import GpuProbe
from engine_wire.system.processes import become_child

probe = become_child("lockstep-gpus", GpuProbe)

import torch  # noqa: E402 (slow, so first make sure that we die with the engine)

os.write(probe.answer_fd, b"%d" % torch.cuda.device_count())
