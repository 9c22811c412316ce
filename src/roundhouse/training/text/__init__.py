"""A text model's adapter: its data's check, its trainer, its gate and its export."""
