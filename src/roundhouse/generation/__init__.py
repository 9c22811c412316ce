"""Text generation with continuous batching. `engine_core.py` is the loop."""
