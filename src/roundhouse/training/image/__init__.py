"""Training a LoRA for Stable Diffusion, from kohya's keys and folders."""
