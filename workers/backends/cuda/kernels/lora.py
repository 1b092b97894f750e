"""LoRA shrink and expand in Triton, over tiles of tokens that share an adapter. An empty tile is padding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.backends.kernels import LORA_TILE_TOKENS
from workers.backends.reference.torch_weights import TorchLoraStack

_TOKENS, _RANKS = tl.constexpr(LORA_TILE_TOKENS), tl.constexpr(16)
_INPUTS, _OUTPUTS = tl.constexpr(128), tl.constexpr(128)
_SPLIT_INPUTS = tl.constexpr(512)  # split-K, since A has too few rows to parallelize over


def shrink(x: Tensor, stack: TorchLoraStack, tiles: Tensor) -> Tensor:
    _, num_parts, max_rank, depth = stack.a.shape
    num_splits = max(1, triton.cdiv(depth, _SPLIT_INPUTS.value))
    partial = x.new_empty((len(x), num_splits, num_parts * max_rank), dtype=torch.float32)
    grid = len(tiles), num_parts * triton.cdiv(max_rank, _RANKS.value), num_splits
    sizes = x.shape[1], stack.shape.inputs.start, depth, num_parts, max_rank
    _shrink[grid](tiles, x, stack.a, stack.lora_ranks, stack.scales, partial, *sizes)
    return partial.sum(1)


def expand(low: Tensor, stack: TorchLoraStack, tiles: Tensor, bias: Tensor | None) -> Tensor:
    shape = stack.shape
    out = stack.b.new_empty((len(low), shape.width))
    sizes = shape.width, shape.first_output, stack.b.shape[1], len(shape.part_sizes), shape.max_rank
    grid = len(tiles), triton.cdiv(shape.width, _OUTPUTS.value)
    _expand[grid](tiles, low, stack.b, stack.lora_ranks, stack.edges, bias, out, *sizes)
    return out


@triton.jit
def _tile(tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    tile, offsets = tiles + 3 * tl.program_id(0), tl.arange(0, _TOKENS)[:, None]
    count = tl.load(tile + 2)
    return tl.load(tile).to(tl.int64), count, (tl.load(tile + 1) + offsets).to(tl.int64), offsets < count


@triton.jit
def _shrink(
    tiles: tl.tensor,
    x: tl.tensor,
    a: tl.tensor,
    lora_ranks: tl.tensor,
    scales: tl.tensor,
    partial: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST_INPUT: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
) -> None:
    slot, count, tokens, is_token = _tile(tiles)
    if count == 0:
        return
    part, first_row, split = tl.program_id(1) % PARTS, tl.program_id(1) // PARTS * _RANKS, tl.program_id(2)
    lora_rank, rows = tl.load(lora_ranks + slot * PARTS + part), first_row + tl.arange(0, _RANKS)[None, :]
    sums = tl.zeros([_TOKENS, _RANKS], tl.float32)
    if first_row < lora_rank:
        own = a + ((slot * PARTS + part) * MAX_RANK + rows) * DEPTH
        for start in range(split * _SPLIT_INPUTS, tl.minimum(DEPTH, (split + 1) * _SPLIT_INPUTS), _INPUTS):
            inputs = start + tl.arange(0, _INPUTS)
            inside = inputs < DEPTH
            left = tl.load(x + tokens * STRIDE + FIRST_INPUT + inputs[None, :], is_token & inside[None, :], other=0.0)
            right = tl.load(own + inputs[:, None], (rows < lora_rank) & inside[:, None], other=0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        sums *= tl.load(scales + slot * PARTS + part)
    at = ((tokens * tl.num_programs(2) + split) * PARTS + part) * MAX_RANK + rows
    tl.store(partial + at, sums, is_token & (rows < MAX_RANK))


@triton.jit
def _expand(
    tiles: tl.tensor,
    low: tl.tensor,
    b: tl.tensor,
    lora_ranks: tl.tensor,
    edges: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST_OUTPUT: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
) -> None:
    slot, count, tokens, is_token = _tile(tiles)
    if count == 0:
        return
    first = tl.program_id(1) * _OUTPUTS
    outputs = first + tl.arange(0, _OUTPUTS)[None, :]
    own = b + (slot * NUM_OUTPUTS + outputs - FIRST_OUTPUT) * MAX_RANK
    sums = tl.zeros([_TOKENS, _OUTPUTS], tl.float32)
    for part in tl.static_range(PARTS):
        start, stop = tl.load(edges + part), tl.load(edges + part + 1)
        lora_rank = tl.where((start < first + _OUTPUTS) & (first < stop), tl.load(lora_ranks + slot * PARTS + part), 0)
        for first_row in range(0, lora_rank, _RANKS):
            rows = first_row + tl.arange(0, _RANKS)
            inside = rows < lora_rank
            source = low + (tokens * PARTS + part) * MAX_RANK + rows[None, :]
            left = tl.load(source, is_token & inside[None, :], other=0.0)
            right = tl.load(own + rows[:, None], (start <= outputs) & (outputs < stop) & inside[:, None], other=0.0)
            sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + outputs, outputs < WIDTH).to(tl.float32)
    tl.store(out + tokens * WIDTH + outputs, sums, is_token & (outputs < WIDTH))
