"""The residual sum and the RMS norm, in one pass."""

import torch
import triton
import triton.language as tl


def add_norm(
    x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    out, size = torch.empty_like(x), len(weight)
    width = triton.next_power_of_2(size)
    _add_norm[(len(x),)](x, residual, weight, out, eps, size, width, num_warps=min(max(width // 512, 1), 16))
    return out, x if residual is None else residual


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    inside = columns < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + columns
    scales = tl.load(weight + columns, inside).to(tl.float32)
    total = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if residual is not None:
        rounded = (total + tl.load(residual + at, inside, other=0.0).to(tl.float32)).to(out.dtype.element_ty)
        tl.store(residual + at, rounded, inside)
        total = rounded.to(tl.float32)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / SIZE + EPS) * scales, inside)
