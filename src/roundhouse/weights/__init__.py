"""Weights on disk: the readers of checkpoints and adapters, the weight formats, and the packed file."""
