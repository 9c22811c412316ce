"""The routes that manage the server, and its console."""
