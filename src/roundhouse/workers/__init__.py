"""Start, talk to and stop an engine in another process."""
