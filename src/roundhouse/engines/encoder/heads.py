"""The heads that classify a text, or its tokens."""

import math
from collections.abc import Callable

import numpy as np

from roundhouse.core.errors import ModelError
from roundhouse.engines.encoder.pooling import POOLINGS, Floats, dense
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config


def head_of(config: Config, weights: Checkpoint, output: str) -> Callable[[Floats], Floats]:
    """From a text's rows to the `output`: see `Backend`. A head is small, and runs in NumPy."""
    if output == "hidden":
        return lambda rows: rows
    if output == "tokens":
        return dense(weights, "classifier")
    if (kind := config.get("model_type")) == "modernbert":
        return _modernbert(config, weights)
    if "score.weight" in weights:  # a decoder's
        score = dense(weights, "score")
        return lambda rows: score(rows[-1])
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


def _modernbert(config: Config, weights: Checkpoint) -> Callable[[Floats], Floats]:
    config.only("classifier_pooling", "cls", "mean")
    pool, epsilon = POOLINGS[config.get("classifier_pooling", "cls")], config.number("norm_eps", 1e-5)
    first, last = dense(weights, "head.dense"), dense(weights, "classifier")
    if "head.norm.weight" not in weights:
        raise ModelError("The weights lack the tensor head.norm.weight, which the model's files call for.")
    scale, bias = weights.read("head.norm.weight"), weights.read("head.norm.bias") if "head.norm.bias" in weights else 0

    def head(rows: Floats) -> Floats:
        x = np.array([each * (1 + math.erf(each / 2**0.5)) / 2 for each in first(pool(rows, 0)).tolist()], np.float32)
        return last((x - x.mean()) / np.sqrt(x.var() + epsilon) * scale + bias)

    return head
