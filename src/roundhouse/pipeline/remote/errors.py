"""What every protocol's client raises when it gets no answer."""


class Unreachable(Exception):
    """Another endpoint may do better."""
