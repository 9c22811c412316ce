"""From a source, as a user writes it, to stored files and an engine."""
