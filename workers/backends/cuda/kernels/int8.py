"""W8A8 in Triton: quantize each token, multiply on the int8 tensor cores, then apply both scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.backends.reference.torch_weights import Int8Matrix
from workers.weights.checkpoint import INT8_PEAK, ZERO_ROW_SCALE

_PEAK, _ZERO_ROW_SCALE, _ROUNDER = map(tl.constexpr, (INT8_PEAK, ZERO_ROW_SCALE, 1.5 * 2**23))
_WIDTH = 2048
# Block sizes: tokens, outputs, inputs. With few tokens, narrow blocks spread the weights over all SMs.
_FEW_TOKENS, _MANY_TOKENS = (16, 32, 256), (64, 128, 128)


def row_scales(x: Tensor) -> Tensor:
    scales = x.new_empty((len(x), 1), dtype=torch.float32)
    _quantize[(len(x),)](x, None, None, scales, 0, x.shape[1], _WIDTH)
    return scales


def linear(x: Tensor, matrix: Int8Matrix, addend: Tensor | None, given: Tensor | None) -> Tensor:
    (num_tokens, depth), width = x.shape, len(matrix.values)
    codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(num_tokens, dtype=torch.float32)
    _quantize[(num_tokens,)](x, given, codes, scales, _row_stride(given), depth, _WIDTH)
    out = x.new_empty((num_tokens, width))
    blocks = _FEW_TOKENS if num_tokens <= 2 * _FEW_TOKENS[0] else _MANY_TOKENS
    grid = triton.cdiv(num_tokens, blocks[0]), triton.cdiv(width, blocks[1])
    _multiply[grid](codes, scales, *matrix, addend, out, num_tokens, _row_stride(addend), width, depth, *blocks)
    return out


def _row_stride(rows: Tensor | None) -> int:
    """Return 0 if one row is broadcast to all tokens."""
    return 0 if rows is None or len(rows) == 1 else rows.shape[1]


@triton.jit(do_not_specialize=["given_stride"])
def _quantize(
    x: tl.tensor,
    given: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    given_stride: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Quantize a row. One that is not finite gets a NaN scale: magnitudes are compared as bits, NaN largest."""
    token = tl.program_id(0).to(tl.int64)
    peaks = tl.zeros([WIDTH], tl.int32)
    for start in range(0, SIZE, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        values = tl.load(x + token * SIZE + columns, columns < SIZE, other=0.0).to(tl.float32)
        peaks = tl.maximum(peaks, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    peak = tl.max(peaks).to(tl.float32, bitcast=True)
    scale = tl.div_rn(peak, _PEAK) if given is None else tl.load(given + token * given_stride)
    scale += peak - peak
    if codes is not None:
        scale = tl.where(scale == 0, _ZERO_ROW_SCALE, scale)
        for start in range(0, SIZE, WIDTH):
            columns = start + tl.arange(0, WIDTH)
            values = tl.load(x + token * SIZE + columns, columns < SIZE, other=0.0).to(tl.float32)
            scaled = tl.minimum(tl.maximum(tl.div_rn(values, tl.broadcast_to(scale, [WIDTH])), -128.0), 127.0)
            rounded = (scaled + _ROUNDER).to(tl.int32, bitcast=True)  # to nearest even, into the low bits
            tl.store(codes + token * SIZE + columns, rounded.to(tl.int8), columns < SIZE)
    tl.store(scales + token, scale)


@triton.jit(do_not_specialize=["num_tokens", "addend_stride"])
def _multiply(
    codes: tl.tensor,
    code_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.int32,
    addend_stride: tl.int32,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    outputs = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]).to(tl.int64)
    is_token, is_output = tokens < num_tokens, outputs < WIDTH
    sums = tl.zeros([TOKENS, OUTPUTS], tl.int32)
    for start in range(0, DEPTH, INPUTS):
        inputs = start + tl.arange(0, INPUTS)
        left = tl.load(codes + tokens * DEPTH + inputs[None, :], is_token & (inputs < DEPTH)[None, :], other=0)
        right = tl.load(weights + outputs * DEPTH + inputs[:, None], is_output & (inputs < DEPTH)[:, None], other=0)
        sums = tl.dot(left, right, sums, out_dtype=tl.int32)
    result = sums.to(tl.float32)
    result *= tl.load(code_scales + tokens, is_token) * tl.load(weight_scales + outputs, is_output)
    if addend is not None:
        result += tl.load(addend + tokens * addend_stride + outputs, is_token & is_output).to(tl.float32)
    tl.store(out + tokens * WIDTH + outputs, result, is_token & is_output)
