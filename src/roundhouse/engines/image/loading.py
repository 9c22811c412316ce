"""A model's parts, from a diffusers folder or one checkpoint. Their classes are fixed here, so no file names code."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.loaders.single_file_utils import create_diffusers_clip_model_from_ldm
from safetensors.torch import load_file
from transformers import CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from roundhouse.core.errors import ModelError
from roundhouse.core.formats.diffusion import CHECKPOINT, Diffusion, usual_name
from roundhouse.engines.pretrained import explained

_CLASSES = {
    "unet": UNet2DConditionModel,
    "vae": AutoencoderKL,
    "text_encoder": CLIPTextModel,
    "text_encoder_2": CLIPTextModelWithProjection,
}


@dataclass(frozen=True)
class Parts:
    model: Diffusion
    networks: dict[str, Any]  # the UNet and the text encoders, by their folders' names
    vae: Any
    tokenizers: list[Any]
    device: torch.device
    dtype: torch.dtype

    @property
    def unet(self) -> Any:
        return self.networks["unet"]

    @property
    def encoders(self) -> list[Any]:
        return [each for name, each in self.networks.items() if name != "unet"]


def load_parts(
    model: Diffusion,
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    vae_dtype: torch.dtype | None = None,
    vae_file: Path | None = None,
) -> Parts:
    checkpoint = cache(lambda: {usual_name(name): each for name, each in load_file(folder / CHECKPOINT).items()})

    def load(part: str, dtype: torch.dtype) -> Any:
        with explained("diffusers"):
            if part == "vae" and vae_file:
                network = _from_checkpoint(model, part, folder, load_file(vae_file), dtype)
            elif model.single:
                network = _from_checkpoint(model, part, folder, checkpoint(), dtype)
            else:
                network = _from_folder(part, folder, dtype)
        for name, tensor in network.named_parameters():
            if tensor.is_meta:
                raise ModelError(f"The weights lack the tensor {name} of the {part}.")
            # Mapped weights would escape the pool's measurement of private memory.
            tensor.data = tensor.data.to(device, copy=True)
        return network.to(device).eval().requires_grad_(False)

    networks = {part: load(part, dtype) for part in model.parts}
    vae = load("vae", vae_dtype or (torch.float32 if dtype == torch.float16 else dtype))  # SDXL's overflows float16
    if getattr(vae.config, "latents_mean", None):
        raise ModelError("A VAE with latents_mean is not implemented.")
    with explained("transformers"):
        names = [part.replace("text_encoder", "tokenizer") for part in networks if part != "unet"]
        tokenizers = [CLIPTokenizer.from_pretrained(folder / name) for name in names]
    return Parts(model, networks, vae, tokenizers, device, dtype)


def _from_folder(part: str, folder: Path, dtype: torch.dtype) -> Any:
    variant = "fp16" if any((folder / part).glob("*.fp16*")) else None
    network, report = _CLASSES[part].from_pretrained(
        folder / part, dtype=dtype, variant=variant, use_safetensors=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # which the library fills with random numbers
        raise ModelError(f"The weights lack the tensor {missing[0]} of the {part}.")
    return network


def _from_checkpoint(model: Diffusion, part: str, folder: Path, tensors: dict[str, Any], dtype: torch.dtype) -> Any:
    settings = {"config": str(folder), "subfolder": part, "torch_dtype": dtype, "local_files_only": True}
    if part.startswith("text_encoder"):
        return create_diffusers_clip_model_from_ldm(_CLASSES[part], tensors, **settings)
    network = _CLASSES[part].from_single_file(tensors, **settings)
    if part == "unet" and model.single and network.num_parameters() != model.single.count("model.diffusion_model."):
        raise ModelError("The checkpoint's UNet is not the one that its config describes. Name another config.")
    return network
