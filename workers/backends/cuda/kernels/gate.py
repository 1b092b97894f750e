"""Gating in Triton: the MLP's SwiGLU, and the gates of cross-attention layers."""

import triton
import triton.language as tl
from torch import Tensor

_WIDTH = 1024


def silu_gate(gate_up: Tensor) -> Tensor:
    """Return silu(gate) * up, from the two side by side."""
    size = gate_up.shape[1] // 2
    out = gate_up.new_empty((len(gate_up), size))
    _silu_gate[len(out), triton.cdiv(size, _WIDTH)](gate_up, out, size, _WIDTH)
    return out


def gate_by_exposure(x: Tensor, gain: Tensor, exposures: Tensor, least: int) -> None:
    _gate_by_exposure[len(x), triton.cdiv(x.shape[1], _WIDTH)](x, gain, exposures, least, x.shape[1], _WIDTH)


@triton.jit
def _gate_by_exposure(
    x: tl.tensor, gain: tl.tensor, exposures: tl.tensor, LEAST: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    is_kept = (columns < SIZE) & (tl.load(exposures + token) >= LEAST)
    kept = tl.load(x + token * SIZE + columns, is_kept, other=0.0).to(tl.float32)
    tl.store(x + token * SIZE + columns, kept * tl.load(gain), columns < SIZE)


@triton.jit
def _silu_gate(gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside = columns < SIZE
    gate = tl.load(gate_up + 2 * token * SIZE + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * SIZE + columns, inside).to(tl.float32)
    tl.store(out + token * SIZE + columns, gate * tl.sigmoid(gate) * up, inside)
