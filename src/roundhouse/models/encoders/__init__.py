"""Models that embed, rerank and classify. A text is one chunk, so no key outlives its layer."""
