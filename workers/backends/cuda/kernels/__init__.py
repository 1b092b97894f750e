"""The GPU kernels, in Triton. Float matrix products are cuBLAS, through torch.

Triton compiles a kernel anew when an integer argument becomes 1 or a multiple of 16, or a pointer changes
its alignment. So what varies from step to step is in a tensor, in the grid, or marked as not to be
specialised. One warm-up then compiles all that a rank will ever run.
"""
