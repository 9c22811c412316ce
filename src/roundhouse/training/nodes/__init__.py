"""Training on the nodes of a cluster, which share no disk with the server."""
