"""The `torch` back end on CUDA: Triton kernels, and CUDA graphs for the small steps."""
