"""From sampled tokens to the events that a client gets."""
