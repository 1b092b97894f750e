"""fp8 e4m3 conversion on plain bytes, since Triton has no such type on Ampere. cpu/vectors.py explains both ways."""

import triton
import triton.language as tl

from workers.backends.kernels import FP8_MAX

_MAX = tl.constexpr(FP8_MAX)
_LOWEST_EXPONENT = tl.constexpr(127 - 6)


@triton.jit
def encode(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    values = tl.div_rn(values, tl.broadcast_to(scale, values.shape))
    size = tl.minimum(tl.abs(values), _MAX)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, _LOWEST_EXPONENT)
    rounder = (exponent + 20) << 23
    ulps = (size + rounder.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - rounder
    code = ((exponent - _LOWEST_EXPONENT) << 3) + ulps | (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(tl.abs(values) < float("inf"), code, 0x7F).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    moved = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
    return ((moved ^ (moved + 0x80) & 0x4000).to(tl.float16, bitcast=True) * 256.0).to(dtype)
