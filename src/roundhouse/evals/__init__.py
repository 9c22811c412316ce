"""Which model is better on some examples, by what each really answers. The gate of training asks it too."""
