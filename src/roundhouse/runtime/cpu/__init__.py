"""The `cpu` back end: an architecture is recorded once as a graph, which native threads run at each step."""
