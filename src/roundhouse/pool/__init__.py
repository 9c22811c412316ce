"""Which model answers to a name."""
