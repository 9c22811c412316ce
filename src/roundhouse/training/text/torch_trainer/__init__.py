"""The `torch` trainer, on `transformers` and PEFT. It runs under `accelerate launch`, never in the server."""
