"""A text model as `transformers` has it, to train an adapter on or to merge one into."""

from pathlib import Path
from typing import Any

import transformers


def open_base(folder: str | Path, **settings: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        settings["attn_implementation"] = "eager"  # the others leave the cap out
    if method := (getattr(config, "quantization_config", None) or {}).get("quant_method"):  # with no backward pass
        widened = transformers.Mxfp4Config if method == "mxfp4" else transformers.FineGrainedFP8Config
        settings["quantization_config"] = widened(dequantize=True)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    opener = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    model = opener.from_pretrained(folder, **settings)
    return model.to(settings["dtype"]) if method else model
