"""Text generation with any other model, through `transformers`."""
