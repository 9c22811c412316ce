"""Which trainer a job gets, and why."""

from pathlib import Path

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.spec import ModelSpec
from roundhouse.core.strategy import parse
from roundhouse.core.system.extras import require
from roundhouse.models.adapters import read_adapter
from roundhouse.runtime.architecture import Architecture
from roundhouse.runtime.cpu.training.trained_adapter import trainable
from roundhouse.training.options import Options
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.lora import Lora
from roundhouse.weights.parameters import Linear
from roundhouse.weights.quantize import LANES


def earlier_adapter(folder: Path, model: Architecture, checkpoint: Checkpoint) -> Lora:
    """That a job continues from, if any."""
    if not (paths := {path.name: path for path in folder.glob("start/*")}):
        return {}
    linears = [each for each in model.weights() if isinstance(each, Linear)]
    return read_adapter(paths, dict.fromkeys(paths, ""), model, checkpoint, linears)[0]


def served_strategy(spec: ModelSpec, checkpoint: Checkpoint) -> str | None:
    """How the base runs on the `cpu` back end, unless it is told to run otherwise."""
    if not spec.strategy:
        return "cpu fp32" + "i8" * (checkpoint.is_quantized_gguf or not checkpoint.gguf)
    segment, *others = parse(spec.strategy)
    return segment.name if segment.native and not others else None


def choose_backend(
    options: Options, spec: ModelSpec, model: Architecture, checkpoint: Checkpoint, earlier: Lora, *, has_gpus: bool
) -> tuple[str, str]:
    own = {name for linear in trainable(model) for name, _ in linear.parts}
    obstacles = {
        "the base has recurrent layers": model.is_recurrent,
        f"the base has sizes that are no multiples of {LANES}": any(each.inputs % LANES for each in trainable(model)),
        "several processes or nodes were asked for": (options.processes or 1) * options.nodes > 1,
        "GPUs were asked for": options.gpu_ids,
        "load_in_4bit was asked for": options.load_in_4bit,
        "a precision was asked for": options.precision,
        f"the base is served as '{spec.strategy}'": not served_strategy(spec, checkpoint),
        "the adapter that it continues changes experts, or has several ranks": earlier.keys() - own
        or any(each.rank > (options.rank or 0) for each in earlier.values()),
    }
    obstacle = next((text for text, applies in obstacles.items() if applies), None)
    if obstacle and options.backend == "cpu":
        raise InvalidRequest(f"The cpu trainer cannot take this job, since {obstacle}. Leave out backend.", "backend")
    if options.backend:
        backend, why = options.backend, "it was asked for"
    elif obstacle or (has_gpus and not checkpoint.gguf):
        backend, why = "torch", obstacle or "there is a GPU"
    else:
        backend, why = "cpu", "the base is a GGUF file" if has_gpus else "no GPU is used"
    if backend == "torch" and checkpoint.gguf:
        raise InvalidRequest(
            f"The job needs the torch trainer, since {why}, and that cannot read a GGUF file. Train on the model that "
            "the file was made from; the adapter then runs on the file too.",
            "model",
        )
    for module in ("accelerate", "peft") if backend == "torch" else ():
        require(module, "train", f"Since {why}, the job takes the torch trainer, which")
    return backend, why
