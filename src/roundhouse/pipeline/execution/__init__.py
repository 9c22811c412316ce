"""Runs a graph: a queue and workers for each op."""
