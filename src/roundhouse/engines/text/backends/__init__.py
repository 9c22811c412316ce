"""Providers of the operations that architectures are written against."""
