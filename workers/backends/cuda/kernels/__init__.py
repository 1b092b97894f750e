"""The GPU kernels, in Triton. Float matmuls use cuBLAS, through torch.

Triton recompiles a kernel when an integer argument becomes 1 or a multiple of 16, or a pointer's alignment changes. So
whatever varies between steps is in a tensor, in the grid, or marked do_not_specialize. One warm-up then compiles all
that a rank will ever run.
"""
