"""The families that generate text, by the `model_type` of their configs."""

from collections.abc import Callable, Mapping
from pathlib import Path

from roundhouse.core.errors import ModelError
from roundhouse.models import gemma, llama, phi, rwkv
from roundhouse.runtime.architecture import Architecture
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

ARCHITECTURES: dict[str, Callable[[Config, Checkpoint], Architecture]] = {
    **dict.fromkeys(llama.FAMILIES, llama.read),
    "phi3": phi.read,
    "gemma3_text": gemma.read,
    "gemma3": gemma.read,
    "rwkv": rwkv.Rwkv,
}


def load_architecture(paths: Mapping[str, Path], digests: Mapping[str, str]) -> tuple[Architecture, Checkpoint]:
    """It reads only the checkpoint's index. RWKV alone comes without a config, and its types end in a version."""
    config, checkpoint = Config.load(paths, "config.json"), Checkpoint(paths, digests)
    kind = str(config.get("model_type"))
    if "config.json" not in paths or kind.startswith("rwkv"):
        kind = "rwkv"
    if kind not in ARCHITECTURES:
        raise ModelError(f"The model's type is {kind!r}; Roundhouse runs {', '.join(ARCHITECTURES)}.")
    model = ARCHITECTURES[kind](config, checkpoint)
    checkpoint.verify(model.weights())
    return model, checkpoint
