"""The families that generate text, by the `model_type` of their configs."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from roundhouse.core.errors import ModelError
from roundhouse.models import gemma, gemma4, gpt_oss, granite, lfm, llama, mixtral, phi, qwen3_next, rwkv
from roundhouse.models.common.decoder import without_wrapper
from roundhouse.models.gguf.tensors import translate
from roundhouse.runtime.architecture import Architecture
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

ARCHITECTURES: dict[str, Callable[[Config, Checkpoint], Architecture]] = {
    **{kind: each.read for each in (llama, granite, mixtral, qwen3_next, lfm) for kind in each.FAMILIES},
    **dict.fromkeys(["gemma2", "gemma3_text"], gemma.read),
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], gemma4.Gemma4),
    "gpt_oss": gpt_oss.read,
    "phi3": phi.read,
}
# Models that can also see or hear, with the usual type of their language model. `vision/` has their towers.
MULTIMODAL = {
    **{kind: f"{kind}_text" for kind in ("gemma3", "gemma4", "gemma4_unified")},
    **{kind: f"{kind}_text" for kind in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")},
    **dict.fromkeys(["idefics3", "smolvlm"], "llama"),
    "mistral3": "mistral",
}
_OTHER_PARTS = re.compile(
    r"(model\.)?(vision_|visual\.|audio_|embed_(vision|audio)\.|multi_modal_projector\.|connector\.|mtp\.)"
)


def load_architecture(paths: Mapping[str, Path], digests: Mapping[str, str]) -> tuple[Architecture, Checkpoint]:
    """It reads only the checkpoint's index. RWKV alone comes without a config, and its types end in a version."""
    config, checkpoint = Config.load(paths, "config.json"), Checkpoint(paths, digests)
    if checkpoint.gguf:
        config = translate(checkpoint)
    if not (checkpoint.gguf or "config.json" in paths) or str(config.get("model_type")).startswith("rwkv"):
        model: Architecture = rwkv.Rwkv(config, checkpoint)
    else:
        config = _language_model(config, checkpoint)
        model = ARCHITECTURES[config.get("model_type")](config, checkpoint)
    checkpoint.verify(model.weights())
    return model, checkpoint


def _language_model(whole: Config, checkpoint: Checkpoint) -> Config:
    config, kind = whole, str(whole.get("model_type"))
    if kind in MULTIMODAL:
        config = whole.section("text_config").with_defaults(model_type=MULTIMODAL[kind])
        config = (
            config.changed(tie_word_embeddings=True)
            if whole.flag("tie_word_embeddings", kind == "mistral3")
            else config
        )
    if (kind := str(config.get("model_type"))) not in ARCHITECTURES:
        known = ", ".join([*ARCHITECTURES, *MULTIMODAL, "rwkv"])
        raise ModelError(f"The model's type is {kind!r}; Roundhouse runs {known}.")
    if not re.fullmatch(r"None|\['\w+For(CausalLM|ConditionalGeneration)'\]", str(whole.get("architectures"))):
        raise whole.unsupported("architectures")
    checkpoint.rename(without_wrapper)
    checkpoint.forget(list(filter(_OTHER_PARTS.match, checkpoint)))
    if (quantization := whole.section("quantization_config")).values:
        if quantization.get("quant_method") not in ("mxfp4", "fp8"):
            raise whole.unsupported("quantization_config")
        checkpoint.join_scales(quantization)
    return config
