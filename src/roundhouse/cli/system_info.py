"""What the machine has, and what is installed."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points

import roundhouse
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.formats.sizes import show_size
from roundhouse.core.suggestions import Suggestion, suggest
from roundhouse.core.system import extras, machine
from roundhouse.engines.external.llama_server import find_program
from roundhouse.runtime.cpu import isa
from roundhouse.store.home import Home

_EXTRAS = {
    "torch": "GPUs, and strategies other than the CPU's own",
    "transformers": "other architectures, and classifiers of pictures",
    "tables": "spreadsheets and Parquet files",
    "speech": "transcription",
    "voice": "text to speech",
    "onnx": "ONNX files",
    "train": "fine-tuning on GPUs, and of hybrid and recurrent models",
    "qlora": "fine-tuning on a 4-bit base",
    "image": "drawing, and image LoRAs",
    "paddle": "Paddle Serving's pipelines",
    "telemetry": "OpenTelemetry spans",
    "cluster": "Ray clusters",
}
_ENGINES = {  # what each runs, and the extra that it needs
    "text": ("language models, and those that see", None),
    "encoder": ("embeddings and reranking", None),
    "transformers": ("other architectures", "transformers"),
    "whisper": ("transcription", "speech"),
    "piper": ("text to speech", "voice"),
    "onnx": ("ONNX files", "onnx"),
    "paddle": ("Paddle's models", None),
    "image": ("Stable Diffusion", "image"),
    "external": ("other servers", None),
    "module": ("your own code", None),
    "pipeline": ("pipelines", None),
}
_GPUS = """
import torch
for each in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
    print(f"{each.name}, {each.total_memory / 2**30:.0f} GiB")
if torch.backends.mps.is_available():
    print("Apple's")
"""


@dataclass(frozen=True)
class Check:
    name: str
    found: bool
    detail: str
    advice: str | None = None


def examine() -> dict[str, list[Check]]:
    return {
        "Machine": [_system(), _processor(), _memory(), *_gpus(), _home()],
        "Engines": list(_engines()),
        "Extras": [_extra(name, purpose) for name, purpose in _EXTRAS.items()],
        "Models that fit": list(map(_model, suggest(machine.default_budget(machine.memory())))),
    }


def _system() -> Check:
    python = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    return Check("Roundhouse", True, f"{roundhouse.__version__} on {python}")


def _processor() -> Check:
    try:
        chosen = isa.choose()
    except RoundhouseError as error:
        return Check("Processor", False, error.message)
    cores = f"{machine.cores()} core{'s' * (machine.cores() > 1)}"
    if not chosen.features:
        return Check("Processor", False, f"{cores}, with the portable kernels", "AVX2 or Arm's dot product is faster.")
    return Check("Processor", True, f"{cores}, with the {chosen.name} kernels ({' '.join(chosen.features)})")


def _memory() -> Check:
    total = machine.memory()
    return Check(
        "Memory", True, f"{show_size(total)}; the default budget is {show_size(machine.default_budget(total))}"
    )


def _gpus() -> list[Check]:
    if not machine.gpu_is_likely():
        return [Check("GPU", False, "none was found, so models run on the processor")]
    if extras.missing("torch"):
        return [Check("GPU", False, "using it needs PyTorch", extras.command("torch"))]
    try:  # apart, since a broken driver can crash or hang
        probe = subprocess.run([sys.executable, "-P", "-c", _GPUS], capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        return [Check("GPU", False, "its driver did not answer in two minutes")]
    why = probe.stderr.strip().rpartition("\n")[2] if probe.returncode else "PyTorch finds none"
    advice = "Install a build of PyTorch that suits the driver: https://pytorch.org/get-started"
    return [Check("GPU", True, each) for each in probe.stdout.splitlines()] or [Check("GPU", False, why, advice)]


def _home() -> Check:
    path = Home.find().path
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return Check("Home", False, f"{path} cannot be written", "Set ROUNDHOUSE_HOME to another folder.")
    return Check("Home", True, f"{path}, with {show_size(shutil.disk_usage(nearest).free)} free")


def _engines() -> Iterator[Check]:
    for each in sorted(entry_points(group="roundhouse.engines"), key=lambda each: each.name):
        if each.name == "gguf":
            try:
                yield Check(each.name, True, f"with {find_program()}")
            except RoundhouseError as error:
                yield Check(
                    each.name,
                    False,
                    "GGUF files that the own engines cannot run, or on a GPU: needs llama-server",
                    error.message.partition(". ")[2],
                )
        else:
            purpose, extra = _ENGINES.get(each.name, (f"from {each.module}", None))
            lacking = bool(extra and extras.missing(extra))
            yield Check(each.name, not lacking, f"{purpose}: needs the extra '{extra}'" if lacking else purpose)


def _extra(name: str, purpose: str) -> Check:
    if lacking := extras.missing(name):
        return Check(name, False, f"{purpose}: needs {', '.join(lacking)}", extras.command(name))
    return Check(name, True, purpose)


def _model(model: Suggestion) -> Check:
    facts = [f"{show_size(model.download)} to download", f"{show_size(model.memory)} in memory"]
    facts += [f"about {model.tokens_per_second} tokens a second"] * bool(model.tokens_per_second)
    command = f"roundhouse swap {model.name} {model.source}"
    return Check(model.name, True, f"{model.purpose}: {', '.join(facts)}", command)
