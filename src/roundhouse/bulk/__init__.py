"""Work on many inputs at low priority, with a result or an error for each, once."""
