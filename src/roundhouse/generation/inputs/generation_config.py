"""What a model's generation config says for the settings that a request leaves open."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.requests import Sampling
from roundhouse.weights.json_config import Config

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")

# What else changes `transformers`' output, with the values that switch it off.
_OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ["num_beams", "num_beam_groups", "typical_p", "encoder_repetition_penalty", "guidance_scale"], (1,)
    ),
    **dict.fromkeys(["min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"], (0,)),
    **dict.fromkeys(["bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"], ([],)),
    **dict.fromkeys(["sequence_bias", "stop_strings", "forced_decoder_ids", "constraints"], ([],)),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"], ()),
    **dict.fromkeys(["watermarking_config", "dola_layers", "top_h", "max_time"], ()),
}
_NO_ENGINE_HAS = ("typical_p", "stop_strings", "penalty_alpha", "dola_layers", "force_words_ids", "top_h")


class GenerationConfig:
    def __init__(self, paths: Mapping[str, Path], *, strict: bool = True) -> None:
        """Without `strict`, the caller sees to the keys that `transformers` applies to the logits."""
        model = Config.load(paths, "config.json")
        config = Config.load(paths, "generation_config.json") if "generation_config.json" in paths else model
        for key in _OFF if strict else _NO_ENGINE_HAS:
            config.only(key, *_OFF[key])
        self._settings = {name: config.get(name) for name in _SETTINGS}
        try:
            Sampling(**self._settings)
        except InvalidRequest as error:
            raise ModelError(f"{config.name}: {error}") from None
        self._samples = config.flag("do_sample")
        self.max_tokens = config.count("max_new_tokens") if config.get("max_new_tokens") else None
        ends = config.get("eos_token_id", model.get("eos_token_id", []))
        self.end_tokens: list[int] = ends if isinstance(ends, list) else [ends]
        if any(type(token) is not int for token in self.end_tokens):
            raise config.wrong("eos_token_id", "a token id or a list of them")

    def fill(self, asked: Sampling, n: int) -> Sampling:
        """A model that does not sample by itself is greedy, unless the request asks for what only sampling gives."""
        open_ = {name: value for name, value in self._settings.items() if getattr(asked, name) is None}
        if asked.temperature is None:
            wanted = n > 1 or any(value is not None for value in (asked.top_k, asked.top_p, asked.min_p, asked.seed))
            usual = self._settings["temperature"]
            open_["temperature"] = (1.0 if usual is None else usual) if self._samples or wanted else 0.0
        return replace(asked, **open_, seed=secrets.randbits(63) if asked.seed is None else asked.seed)
