"""The `cpu` back end: an architecture is recorded once as a graph, which native threads replay at each step."""
