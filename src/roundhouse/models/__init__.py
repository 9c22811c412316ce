"""A file for each family of models, written once against the operations of `runtime/ops.py`."""
