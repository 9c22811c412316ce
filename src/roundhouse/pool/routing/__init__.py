"""From a request for a name to a replica."""
