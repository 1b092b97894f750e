"""The KV cache as torch tensors, with swap space on the host."""

import torch

from workers.kernels import AttentionShape

# A power of two, to which torch would round up pinned memory anyway.
_SLAB_BYTES = 2**26


class BlockStore:
    def __init__(
        self, shape: AttentionShape, num_layers: int, num_blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        size = (num_layers, 2, num_blocks, shape.block_size, shape.num_kv_heads, shape.head_size)
        self._blocks = torch.empty(size, dtype=torch.uint8 if shape.is_fp8 else dtype, device=device).movedim(2, 0)
        self.slots = self._blocks.movedim(0, 2).flatten(2, 3)  # [layers, 2, slots, KV heads, head_size]
        self._blocks_per_slab = max(1, _SLAB_BYTES // self._blocks[0].nbytes)
        self._slabs: dict[int, torch.Tensor] = {}

    def move(self, source: int, target: int) -> None:
        """On a GPU it is queued on the stream. The host never reads swap space, so it need not wait."""
        self._block(target).copy_(self._block(source), non_blocking=True)

    def _block(self, block_id: int) -> torch.Tensor:
        blocks = self._blocks
        if block_id < len(blocks):
            return blocks[block_id]
        slab, index = divmod(block_id - len(blocks), self._blocks_per_slab)
        if slab not in self._slabs:
            size = (self._blocks_per_slab, *blocks.shape[1:])
            self._slabs[slab] = torch.empty(size, dtype=blocks.dtype, pin_memory=blocks.is_cuda)
        return self._slabs[slab][index]
