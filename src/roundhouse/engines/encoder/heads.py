"""The heads of the BERT family."""

from collections.abc import Callable

import numpy as np

from roundhouse.engines.encoder.pooling import Floats, dense
from roundhouse.weights.checkpoint import Checkpoint


def bert_head(kind: str, weights: Checkpoint, output: str) -> Callable[[Floats], Floats]:
    """From a text's rows to the `output`: see `Backend`. A head is small, and runs in NumPy."""
    if output == "hidden":
        return lambda rows: rows
    if output == "tokens":
        return dense(weights, "classifier")
    last: Callable[[Floats], Floats]
    if output == "pooler":
        first, last = dense(weights, "pooler.dense", np.tanh), np.atleast_2d
    elif kind == "distilbert":
        first, last = dense(weights, "pre_classifier", lambda x: np.maximum(x, 0)), dense(weights, "classifier")
    elif kind == "bert":
        first, last = dense(weights, "pooler.dense", np.tanh), dense(weights, "classifier")
    else:
        first, last = dense(weights, "classifier.dense", np.tanh), dense(weights, "classifier.out_proj")
    return lambda rows: last(first(rows[0]))
