"""The process that trains an image LoRA."""
