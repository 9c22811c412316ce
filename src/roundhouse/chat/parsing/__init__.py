"""Reads an answer while it is being written."""
