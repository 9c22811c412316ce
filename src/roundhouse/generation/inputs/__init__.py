"""From a request to tokens that are ready to run."""
