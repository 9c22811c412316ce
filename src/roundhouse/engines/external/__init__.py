"""Models that another server runs: at a URL, under a managed command, or in `llama-server`."""
