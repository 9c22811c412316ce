"""The server as a process: starting, listening and stopping."""
