"""Each architecture, written once against `Ops`, and found by the `model_type` of its config."""

from roundhouse.core.errors import ModelError
from roundhouse.models import gemma, llama, phi
from roundhouse.runtime.ops import Architecture
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

ARCHITECTURES = {
    **dict.fromkeys(llama.FAMILIES, llama.read),
    "phi3": phi.read,
    "gemma3_text": gemma.read,
    "gemma3": gemma.read,
}


def read_architecture(config: Config, checkpoint: Checkpoint) -> Architecture:
    kind = str(config.get("model_type"))
    if kind not in ARCHITECTURES:
        raise ModelError(f"The model's type is {kind!r}; Roundhouse runs {', '.join(ARCHITECTURES)}.")
    model = ARCHITECTURES[kind](config, checkpoint)
    checkpoint.verify([model.embedding, *(weight for slot in range(model.slots) for weight in model.weights(slot))])
    return model
