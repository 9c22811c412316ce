"""The `torch` back end: each operation is a few PyTorch calls."""
