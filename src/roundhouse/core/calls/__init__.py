"""Between the shapes of a call: named values, streams, callbacks and progress."""
