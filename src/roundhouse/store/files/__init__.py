"""Files by digest, and the holds that keep them."""
