"""From a classifier's logits to labels, as the pipelines of `transformers` give them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from roundhouse.engines.encoder.pooling import Floats, sigmoid
from roundhouse.weights.json_config import Config


class Labeller:
    def __init__(self, config: Config) -> None:
        named = config.get("id2label") or {
            str(index): f"LABEL_{index}" for index in range(config.count("num_labels", 2))
        }
        if not isinstance(named, dict) or set(named) != set(map(str, range(len(named)))):
            raise config.wrong("id2label", "a label for each number from 0 on")
        self.names = [str(named[str(index)]) for index in range(len(named))]
        self._problem = config.get("problem_type")

    def ranked(self, logits: Floats, top_k: int | None) -> dict[str, Any]:
        if self._problem == "regression":
            scores = logits
        else:
            scores = (
                sigmoid(logits)
                if self._problem == "multi_label_classification" or len(logits) == 1
                else _softmax(logits)
            )
        best = [{"label": self.names[index], "score": float(scores[index])} for index in np.argsort(-scores)[:top_k]]
        return {**best[0], "scores": best}

    def entities(self, logits: Floats, spans: Sequence[tuple[int, int] | None], text: str) -> dict[str, Any]:
        """Neighbouring tokens of one kind are one entity, until a `B-` begins another. Its score is their mean."""
        runs: list[tuple[str, list[float], list[int]]] = []
        for scores, span in zip(_softmax(logits), spans, strict=True):
            if span is not None:
                name = self.names[int(scores.argmax())]
                label = name[2:] if name.startswith(("B-", "I-")) else name
                if name.startswith("B-") or not runs or runs[-1][0] != label:
                    runs.append((label, [], []))
                runs[-1][1].append(float(scores.max()))
                runs[-1][2].extend(span)
        found = [
            {"label": label, "score": sum(scores) / len(scores), "start": ends[0], "end": ends[-1]}
            | {"text": text[ends[0] : ends[-1]]}
            for label, scores, ends in runs
            if label != "O"
        ]
        return {"entities": found}


def _softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    scores: Floats = weights / weights.sum(-1, keepdims=True)
    return scores
