"""RoPE fused with the KV cache write, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from workers.backends.cuda.kernels import fp8
from workers.backends.kernels import AttentionShape

_HEADS_PER_PROGRAM = 8


def rotate_and_store(
    shape: AttentionShape, qkv: Tensor, cache: Tensor, scales: Tensor, slots: Tensor, cos: Tensor, sin: Tensor
) -> None:
    """Rotate queries (an image has none) in place. Store rotated keys and values in each KV slot that is not -1."""
    half, all_heads = shape.head_size // 2, qkv.shape[1] // shape.head_size
    grid = len(qkv), triton.cdiv(all_heads, _HEADS_PER_PROGRAM)
    num_heads = all_heads - 2 * shape.num_kv_heads
    sizes = num_heads, shape.num_kv_heads, half, triton.next_power_of_2(half), _HEADS_PER_PROGRAM
    _rotate_and_store[grid](qkv, *cache, scales, slots, cos, sin, *sizes, num_warps=2)


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]  # the queries', then keys', then values'
    dims = tl.arange(0, WIDTH)[None, :]
    inside = (heads < NUM_HEADS + 2 * NUM_KV_HEADS) & (dims < HALF)
    slot = tl.load(slots + token).to(tl.int64)
    cos = tl.load(cosines + token * HALF + dims, dims < HALF)
    sin = tl.load(sines + token * HALF + dims, dims < HALF)
    source = qkv + (token * (NUM_HEADS + 2 * NUM_KV_HEADS) + heads) * 2 * HALF + dims
    low = tl.load(source, inside).to(tl.float32)
    high = tl.load(source + HALF, inside).to(tl.float32)
    rotated_low, rotated_high = low * cos - high * sin, high * cos + low * sin
    tl.debug_barrier()  # where a tile is small, several threads read the element that one will overwrite

    is_query, is_value = heads < NUM_HEADS, heads >= NUM_HEADS + NUM_KV_HEADS
    stored = inside & ~is_query & (slot >= 0)
    at = (slot * NUM_KV_HEADS + (heads - NUM_HEADS) % NUM_KV_HEADS) * 2 * HALF + dims
    _store_halves(source, rotated_low, rotated_high, inside & is_query, HALF)
    low, high = tl.where(is_value, low, rotated_low), tl.where(is_value, high, rotated_high)
    if keys.dtype.element_ty == tl.uint8:
        scale = tl.load(scales + heads - NUM_HEADS, ~is_query & (heads < NUM_HEADS + 2 * NUM_KV_HEADS), other=1.0)
        low, high = fp8.encode(low, scale), fp8.encode(high, scale)
    _store_halves(keys + at, low, high, stored & ~is_value, HALF)
    _store_halves(values + at, low, high, stored & is_value, HALF)


@triton.jit
def _store_halves(target: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(target, low, mask)
    tl.store(target + HALF, high, mask)
