"""Which tokens each step computes, and who holds which part of the caches. No tensors."""
