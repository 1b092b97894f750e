"""The GPU kernels, in Triton. Matrix products are cuBLAS, through torch.

Triton compiles a kernel anew when an integer argument becomes 1 or a multiple of 16, or a pointer changes
its alignment. So nothing that varies from step to step is an argument here: it is in a tensor, or in the
grid. One warm-up then compiles all that a rank will ever run.
"""
