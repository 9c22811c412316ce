"""Paddle's inference models."""
