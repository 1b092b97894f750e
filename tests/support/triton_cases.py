"""Where the tests of Triton kernels run: in the interpreter, or with --gpu on the card."""

import pytest
import torch

ON_GPU = torch.cuda.is_available()
PLACE = torch.device("cuda" if ON_GPU else "cpu")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="the interpreter is too slow for it, or wrong in bfloat16")
DTYPES = ["float32", "float16", pytest.param("bfloat16", marks=needs_gpu)]


def pair(dtype, values):
    """Return the same numbers for the Triton kernels and for the reference."""
    rounded = torch.tensor(values).to(getattr(torch, dtype))
    return rounded.to(PLACE, copy=True), rounded.float()
