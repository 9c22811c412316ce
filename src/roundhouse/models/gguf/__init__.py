"""GGUF files, presented as the configs and tensors of `transformers`, so that each family is written once."""
