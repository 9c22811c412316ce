"""A name, its settings, and the changes that give it versions."""
