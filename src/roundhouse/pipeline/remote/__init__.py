"""Ops that call other servers."""
