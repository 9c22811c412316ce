"""Pictures from text, with Stable Diffusion."""
