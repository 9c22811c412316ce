"""RWKV-Runner's API, on a port of its own."""
