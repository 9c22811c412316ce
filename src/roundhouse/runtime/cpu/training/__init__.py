"""The backward pass on the `cpu` back end, from the `forward` that serves and the weights that it has mapped."""
