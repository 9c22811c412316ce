"""The vocabulary that every other package shares. No tensors, no HTTP."""
