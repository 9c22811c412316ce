"""The `cpu` trainer, on the own kernels and the weights as they are served. It runs in a process of its own."""
