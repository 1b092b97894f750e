"""KV block copies within the GPU cache, all of a step's in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from engine_wire.messages.rank_messages import BlockCopy

_WIDTH = 2048


def copy_blocks(planes: torch.Tensor, copies: Sequence[BlockCopy]) -> None:
    """Copy in order, so a copy may read what an earlier one wrote. `planes` is [planes, blocks, size]."""
    num_planes, _, size = planes.shape
    # torch does not reuse this pinned memory until the stream has read it.
    pairs = torch.tensor([(copy.source, copy.target) for copy in copies], dtype=torch.int64, pin_memory=planes.is_cuda)
    pairs = pairs.to(planes.device, non_blocking=True)
    _copy_blocks[(triton.cdiv(size, _WIDTH), num_planes)](planes, pairs, len(copies), planes.stride(0), size, _WIDTH)


@triton.jit(do_not_specialize=["num_copies"])
def _copy_blocks(
    planes: tl.tensor,
    pairs: tl.tensor,
    num_copies: tl.int32,
    plane_size: tl.int64,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each program handles the same part of every block, so the copies stay ordered."""
    offsets = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    part = planes + tl.program_id(1).to(tl.int64) * plane_size + offsets
    for index in range(num_copies):
        source, target = tl.load(pairs + 2 * index), tl.load(pairs + 2 * index + 1)
        tl.store(part + target * SIZE, tl.load(part + source * SIZE, offsets < SIZE), offsets < SIZE)
        tl.debug_barrier()
