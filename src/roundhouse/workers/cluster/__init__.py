"""Workers on a Ray cluster. Only this package imports Ray, and only `--ray` imports this package."""
