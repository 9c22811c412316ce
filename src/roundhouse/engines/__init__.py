"""Engines turn a request into events."""
