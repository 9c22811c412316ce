"""Classes that users of other tools import in place of their own."""
