"""What a Stable Diffusion model is, from its configs and its weights' headers alone."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roundhouse.core.errors import ModelError
from roundhouse.core.formats.safetensors_header import read_header

INDEX = "model_index.json"
CHECKPOINT = "checkpoint.safetensors"  # the stored name of a model that came as one file
LORA = "lora.safetensors"  # and of a LoRA
PREDICTIONS = ("epsilon", "v_prediction")
SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ddim": ("DDIMScheduler", {}),
    "pndm": ("PNDMScheduler", {"skip_prk_steps": True}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "dpm_2": ("KDPM2DiscreteScheduler", {}),
    "dpm_2_a": ("KDPM2AncestralDiscreteScheduler", {}),
    "dpmsolver++": ("DPMSolverMultistepScheduler", {}),
    "dpmsolver++_karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "dpmsingle": ("DPMSolverSinglestepScheduler", {}),
    "lcm": ("LCMScheduler", {}),
}
TITLES = {"sd1": "Stable Diffusion 1", "sd2": "Stable Diffusion 2", "sdxl": "SDXL"}
_PIPELINES = {"StableDiffusionPipeline": False, "StableDiffusionXLPipeline": True}
_ENCODER_OF = {  # a tensor of the text encoder that only this family has
    "sd1": "cond_stage_model.transformer.text_model.embeddings.position_embedding.weight",
    "sd2": "cond_stage_model.model.token_embedding.weight",
    "sdxl": "conditioner.embedders.1.model.positional_embedding",
}
_ZERO_SNR = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}


def usual_name(tensor: str) -> str:
    """Some older checkpoints of version 1 leave `text_model` out of their text encoder's names."""
    return re.sub(r"^(cond_stage_model\.transformer\.)(?!text_model\.)", r"\1text_model.", tensor)


@dataclass(frozen=True)
class Header:
    shapes: dict[str, tuple[int, ...]]
    metadata: dict[str, str]

    @classmethod
    def read(cls, path: Path, label: str) -> "Header":
        tensors, metadata = read_header(path, label)
        return cls({usual_name(name): each.shape for name, each in tensors.items()}, metadata)

    @property
    def family(self) -> str | None:
        """Of a whole model in one file."""
        return next((family for family, tensor in _ENCODER_OF.items() if tensor in self.shapes), None)

    @property
    def is_lora(self) -> bool:
        return any("lora" in name for name in self.shapes)

    def count(self, prefix: str | tuple[str, ...] = "") -> int:
        return sum(math.prod(shape) for name, shape in self.shapes.items() if name.startswith(prefix))


def is_xl(index: object, source: str) -> bool:
    """From a folder's `model_index.json`."""
    kind = index.get("_class_name") if isinstance(index, dict) else None
    if not isinstance(kind, str) or kind not in _PIPELINES:
        raise ModelError(
            f"The {INDEX} of {source} names {kind!r:.80}. Of diffusion models, Roundhouse runs Stable Diffusion 1, 2 "
            "and XL, from text to picture."
        )
    return _PIPELINES[kind]


class Diffusion:
    """A stored model. The options `prediction` and `zero_terminal_snr` overrule what its files say."""

    def __init__(self, paths: Mapping[str, Path], options: Mapping[str, Any]) -> None:
        self._paths = paths
        self.index, self.scheduler = self._config(INDEX), self._config("scheduler/scheduler_config.json")
        self.xl, unet, vae = (
            is_xl(self.index, "the model"),
            self._config("unet/config.json"),
            self._config("vae/config.json"),
        )
        if unet.get("in_channels", 4) != unet.get("out_channels", 4) or unet.get("time_cond_proj_dim"):
            raise ModelError("Inpainting, upscaling and guidance-distilled UNets are not implemented.")
        encoder = self._config("text_encoder/config.json")
        try:
            self.shrink = 2 ** (len(vae["block_out_channels"]) - 1)  # pixels to a latent's side
            self.side = int(unet["sample_size"]) * self.shrink
            self.unet_widths = list(map(int, unet["block_out_channels"]))
            self.vae_width = int(vae["block_out_channels"][0])
            self.encoder_layers = int(encoder["num_hidden_layers"])
        except (LookupError, TypeError, ValueError) as error:
            raise ModelError(f"The model's configs lack a size, or have a wrong one: {error!s:.100}.") from None
        # Version 2 has OpenCLIP's text encoder, which differs from OpenAI's in its activation.
        self.family = "sdxl" if self.xl else "sd2" if encoder.get("hidden_act") == "gelu" else "sd1"
        self.single = Header.read(paths[CHECKPOINT], "The checkpoint") if CHECKPOINT in paths else None
        self.unet, self.states_prediction = unet, not self.single or "prediction" in options
        if self.single:
            self._read_markers(self.single)
        if options.get("zero_terminal_snr"):
            self.scheduler |= _ZERO_SNR
        self.scheduler["prediction_type"] = options.get("prediction", self.scheduler.get("prediction_type", "epsilon"))
        if self.prediction not in PREDICTIONS:
            raise ModelError(f"The prediction must be {' or '.join(PREDICTIONS)}, not {self.prediction!r:.40}.")

    @property
    def prediction(self) -> str:
        return str(self.scheduler["prediction_type"])

    @property
    def parts(self) -> tuple[str, ...]:
        """Those that a LoRA can change."""
        return ("unet", "text_encoder", *["text_encoder_2"] * self.xl)

    def weight_bytes(self, element: int) -> int:
        """The VAE is counted in float32, in which it mostly runs."""
        if self.single:
            vae = self.single.count("first_stage_model.")
            return 4 * vae + element * self.single.count(("model.", "cond_stage_model.", "conditioner."))
        files = {name: path for name, path in self._paths.items() if name.endswith(".safetensors")}
        return sum(
            Header.read(path, name).count() * (4 if name.startswith("vae/") else element)
            for name, path in files.items()
        )

    def vae_bytes(self, pixels: float) -> int:
        """The activations of decoding so many pixels at once."""
        return int(32 * self.vae_width * pixels)

    def _read_markers(self, header: Header) -> None:
        if header.family != self.family:
            raise ModelError(
                f"The checkpoint is {TITLES[header.family or 'sd1']}, but its config is of {TITLES[self.family]}."
            )
        stated = {"v": "v_prediction", "epsilon": "epsilon"}.get(header.metadata.get("modelspec.prediction_type", ""))
        if stated := "v_prediction" if "v_pred" in header.shapes else stated:
            self.scheduler["prediction_type"], self.states_prediction = stated, True
        if "ztsnr" in header.shapes:
            self.scheduler |= _ZERO_SNR

    def _config(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._paths[name].read_bytes()))
        except (KeyError, ValueError, TypeError, RecursionError):
            raise ModelError(f"The model's {name} is missing, or is not a JSON object.") from None
