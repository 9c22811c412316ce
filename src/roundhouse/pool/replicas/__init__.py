"""Which models are in memory, where, and how many times."""
