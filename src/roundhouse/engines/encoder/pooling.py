"""From a text's hidden rows to its vector, as the files of sentence-transformers say."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.formats.file_names import TEXT_MODULE_CONFIGS
from roundhouse.engines.encoder.template import TextTemplate
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

Floats = NDArray[np.float32]

POOLINGS: dict[str, Callable[[Floats, int], Floats]] = {  # of the rows from `skip` on
    "cls": lambda rows, skip: rows[skip],
    "max": lambda rows, skip: rows[skip:].max(0),
    "mean": lambda rows, skip: rows[skip:].sum(0) / np.float32(len(rows) - skip),
    "mean_sqrt_len_tokens": lambda rows, skip: rows[skip:].sum(0) / np.float32((len(rows) - skip) ** 0.5),
    "weightedmean": lambda rows, skip: np.average(rows[skip:], 0, np.arange(skip, len(rows), dtype=np.float32) + 1),
    "lasttoken": lambda rows, _: rows[-1],
}
_HEADS = ("lm_head.weight", "model.embed_tokens.weight")
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")


def sigmoid(x: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.exp(-np.logaddexp(np.float32(0), -x)))


def normalized(vector: Floats) -> Floats:
    return vector / np.float32(max(float(vector @ vector) ** 0.5, 1e-12))


_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "ReLU": lambda x: np.maximum(x, 0),
}


def activation(name: object, where: str) -> Callable[[Floats], Floats]:
    """Files name a class of PyTorch's. It is looked up here, never imported."""
    if (short := str(name).rpartition(".")[2]) not in _ACTIVATIONS:
        raise ModelError(f"{where} names the activation {name!r:.80}; Roundhouse has {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[short]


class Recipe:
    """A model without these files is mean-pooled and not normalised, as that library would do it."""

    def __init__(self, paths: Mapping[str, Path], digests: Mapping[str, str], causal: bool) -> None:
        self._paths, self._digests = paths, digests
        text = Config.load(paths, next((name for name in TEXT_MODULE_CONFIGS if name in paths), ""))
        self.template = _read_modalities(text, paths)
        self.longest = text.count("max_seq_length") if text.get("max_seq_length") else None
        self.tokenizer_config = Config.load(paths, "tokenizer_config.json")
        self.lower = text.flag("do_lower_case")
        for key in (key for key, value in text.values.items() if value == {}):
            text.get(key)
        text.refuse_unread(["unpad_inputs", "backend", "cache_dir"])
        self.settings = settings = Config.load(paths, "config_sentence_transformers.json")
        settings.only("model_type", "SentenceTransformer", "CrossEncoder")
        self._prompts: dict[str, str] = settings.get("prompts", {})
        if not isinstance(self._prompts, dict) or not all(isinstance(each, str) for each in self._prompts.values()):
            raise settings.wrong("prompts", "texts by name")
        self._default_prompt = settings.get("default_prompt_name")
        settings.only("default_prompt_name", *self._prompts)
        self._width = settings.count("truncate_dim") if settings.get("truncate_dim") else None
        self.modes, self.pools_prompt = ["lasttoken" if causal else "mean"], True
        self._steps: list[Callable[[Floats], Floats]] = []
        self.scores = False  # its vector is a reranker's one logit
        for kind, folder in _modules(paths):
            if kind == "Pooling":
                self._read_pooling(Config.load(paths, f"{folder}/config.json", required=True))
            elif kind == "Dense":
                self._steps.append(self._dense(folder))
            elif kind == "LogitScore":
                self.modes, self.scores = ["lasttoken"], True
                self._steps.append(self._logit_score(Config.load(paths, f"{folder}/config.json", required=True)))
            elif kind == "Normalize":
                for key in ("module_input_name", "module_output_name"):
                    Config.load(paths, f"{folder}/config.json").only(key, "sentence_embedding")
                self._steps.append(normalized)
            elif kind != "Dropout" and (kind, folder) != ("Transformer", ""):
                raise ModelError(
                    f"modules.json has a {kind:.60} in {folder!r:.60}, which Roundhouse does not implement."
                )

    def prompt(self, name: str | None) -> str:
        """Every model answers to `query` and `document`, so that a client need not know which has prompts."""
        if name is None or (name in ("query", "document") and name not in self._prompts):
            alias = next((each for each in ("passage", "corpus") if name == "document" and each in self._prompts), None)
            return self._prompts.get(alias or self._default_prompt, "")
        if name not in self._prompts:
            names = ", ".join(dict.fromkeys(["query", "document", *self._prompts]))
            raise InvalidRequest(f"The model has no prompt {name!r:.80}. It has: {names}.", "prompt_name")
        return self._prompts[name]

    def vector(self, rows: Floats, skip: int) -> Floats:
        vector = np.concatenate([POOLINGS[mode](rows, min(skip, len(rows) - 1)) for mode in self.modes])
        for step in self._steps:
            vector = step(vector)
        return vector[: self._width]

    def shortened(self, vector: Floats, dimensions: int) -> Floats:
        """As OpenAI's: the first so many, of unit length again if the whole was."""
        return normalized(vector[:dimensions]) if normalized in self._steps[-1:] else vector[:dimensions]

    def _read_pooling(self, config: Config) -> None:
        flagged = [mode for mode, flag in zip(POOLINGS, _FLAGS, strict=True) if config.flag(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode", flagged or "mean")
        self.modes = modes if isinstance(modes, list) else [modes]
        if not self.modes or any(str(mode) not in POOLINGS for mode in self.modes):
            raise config.unsupported("pooling_mode")
        self.pools_prompt = config.flag("include_prompt", True)
        config.refuse_unread(["word_embedding_dimension", "embedding_dimension"])

    def _logit_score(self, config: Config) -> Callable[[Floats], Floats]:
        """How much likelier a language model finds one token than another, such as yes and no."""
        weights = Checkpoint(self._paths, self._digests)
        if not (name := next((each for each in _HEADS if each in weights), None)):
            raise ModelError(f"The weights lack the tensor {_HEADS[0]}, which the model's files call for.")

        def row(key: str) -> Floats:
            return weights.read(name, token := config.count(key, least=0, most=weights.shape(name)[0] - 1), token + 1)

        direction = row("true_token_id") - (0 if config.get("false_token_id") is None else row("false_token_id"))
        return lambda vector: direction @ vector

    def _dense(self, folder: str) -> Callable[[Floats], Floats]:
        config, name = Config.load(self._paths, f"{folder}/config.json", required=True), f"{folder}/model.safetensors"
        config.only("use_residual", False)
        for key in ("module_input_name", "module_output_name"):
            config.only(key, "sentence_embedding")
        if name not in self._paths:
            raise ModelError(f"The model has no {name}. Pickled weights are not loaded, since they can run code.")
        weights = Checkpoint({"dense.safetensors": self._paths[name]}, {"dense.safetensors": self._digests[name]})
        return dense(weights, "linear", activation(config.get("activation_function", "Tanh"), config.name))


def _read_modalities(config: Config, paths: Mapping[str, Path]) -> TextTemplate | None:
    config.only("transformer_task", "feature-extraction", "sequence-classification", "text-generation")
    config.only("module_output_name", "token_embeddings", "scores", "causal_logits")
    modalities = Config(f"{config.name}: modality_config", config.get("modality_config", {"text": {}}))
    if not (kind := next((each for each in ("message", "text") if each in modalities.values), None)):
        raise config.unsupported("modality_config")
    chosen = Config(f"{modalities.name}.{kind}", modalities.get(kind, {}))
    chosen.only("method", "forward")
    chosen.only("method_output_name", "last_hidden_state", "logits")
    chosen.only("format", "flat", "structured", "auto")
    chosen.refuse_unread()
    settings = config.section("processing_kwargs")
    variables = settings.section("chat_template").values
    settings.refuse_unread()
    return TextTemplate(paths, chosen.get("format", "auto"), variables) if kind == "message" else None


def dense(weights: Checkpoint, name: str, then: Callable[[Floats], Floats] = lambda x: x) -> Callable[[Floats], Floats]:
    if f"{name}.weight" not in weights:
        raise ModelError(f"The weights lack the tensor {name}.weight, which the model's files call for.")
    bias = weights.read(f"{name}.bias") if f"{name}.bias" in weights else np.zeros(1, np.float32)
    return partial(_affine, weights.read(f"{name}.weight").T, bias, then)


def _affine(matrix: Floats, bias: Floats, then: Callable[[Floats], Floats], x: Floats) -> Floats:
    return then(x @ matrix + bias)


def _modules(paths: Mapping[str, Path]) -> list[tuple[str, str]]:
    if "modules.json" not in paths:
        return []
    try:
        return [
            (each["type"].rpartition(".")[2], each["path"]) for each in json.loads(paths["modules.json"].read_bytes())
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ModelError("modules.json is not a JSON list of modules, each with a type and a path.") from None
