"""HTTP dialects: translation to and from the requests and events of `core`."""
