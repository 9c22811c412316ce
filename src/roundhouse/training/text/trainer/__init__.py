"""The built-in LoRA trainer. It runs under `accelerate launch`, never in the server."""
