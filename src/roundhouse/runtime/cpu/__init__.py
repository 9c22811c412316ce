"""The `cpu` back end: an architecture is recorded once as a tape, which native threads replay at each step."""
