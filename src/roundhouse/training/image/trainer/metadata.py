"""A LoRA's file, with the `ss_` metadata that A1111, ComfyUI's add-ons and model sites read."""

import hashlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors.torch import save
from torch import Tensor

from roundhouse.core.formats.diffusion import CHECKPOINT, Diffusion
from roundhouse.core.system.files import replacing
from roundhouse.training.image.captions import tags_of
from roundhouse.training.image.plan import Plan
from roundhouse.training.image.recipe import Recipe

_AS_GIVEN = (
    *("output_name", "learning_rate", "unet_lr", "lr_scheduler", "lr_warmup_steps", "max_grad_norm", "seed"),
    *("network_dropout", "scale_weight_norms", "gradient_checkpointing", "gradient_accumulation_steps"),
    *("mixed_precision", "cache_latents", "clip_skip", "max_token_length", "shuffle_caption", "keep_tokens"),
    *("caption_dropout_rate", "caption_dropout_every_n_epochs", "caption_tag_dropout_rate", "flip_aug", "random_crop"),
    *("enable_bucket", "bucket_no_upscale", "min_bucket_reso", "max_bucket_reso", "prior_loss_weight", "loss_type"),
    *("noise_offset", "multires_noise_iterations", "multires_noise_discount", "min_snr_gamma", "training_comment"),
    *("color_aug", "adaptive_noise_scale", "ip_noise_gamma", "huber_schedule", "huber_c", "debiased_estimation_loss"),
)
_TAGS = 20_000  # the most frequent ones, shared among the folders


def describe(recipe: Recipe, model: Diffusion, plan: Plan, order: Mapping[str, Any]) -> dict[str, str]:
    """All that is the same in each of a job's files. It names no path of the user's."""
    velocity, (width, height) = model.prediction == "v_prediction", recipe.resolution or (0, 0)
    facts: dict[str, Any] = {
        "network_module": recipe.network_module,
        "network_dim": recipe.network_dim,
        "network_alpha": float(recipe.alpha),
        "network_args": json.dumps({key: str(value) for key, value in recipe.network_args.items()}),
        "v2": model.family == "sd2",
        "base_model_version": "sdxl_base_v1-0" if model.xl else f"sd_v{model.family[-1]}{'_v' * velocity}",
    }
    if not recipe.no_metadata:
        facts |= {key: getattr(recipe, key) for key in _AS_GIVEN} | _dataset(recipe, plan)
        facts |= {
            "sd_model_name": order["base_name"],
            "new_sd_model_hash": order["files"].get(CHECKPOINT),
            "training_started_at": time.time(),
            "optimizer": f"{recipe.optimizer_type}({','.join(f'{k}={v}' for k, v in recipe.optimizer_args.items())})",
            "text_encoder_lr": ",".join(map(str, recipe.text_encoder_lr)) or None,
            "zero_terminal_snr": bool(model.scheduler.get("rescale_betas_zero_snr")),
            "resolution": (width, height),
            "num_epochs": plan.epochs,
            "max_train_steps": plan.steps,
            "num_batches_per_epoch": plan.batches,
            "batch_size_per_device": recipe.train_batch_size,
            "total_batch_size": recipe.train_batch_size * recipe.step_batches,
        }
    families = {"sd1": "v1", "sd2": "v2-768-v" if velocity else "v2-512", "sdxl": "xl-v1-base"}
    spec = {
        "sai_model_spec": "1.0.0",
        "architecture": f"stable-diffusion-{families[model.family]}/lora",
        "implementation": "diffusers",
        "title": recipe.output_name,
        "resolution": f"{width}x{height}",
        "prediction_type": "v" if velocity else "epsilon",
    }
    return {f"ss_{key}": str(each) for key, each in facts.items()} | {f"modelspec.{k}": v for k, v in spec.items()}


def write_lora(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> None:
    """A1111 knows a LoRA by the hash of its tensors; its older hash is of 64 KiB of the file without the hashes."""
    plain = save(tensors, {key: value for key, value in metadata.items() if key.startswith("ss_")})
    hashes = {
        "sshs_model_hash": hashlib.sha256(memoryview(plain)[8 + int.from_bytes(plain[:8], "little") :]).hexdigest(),
        "sshs_legacy_hash": hashlib.sha256(plain[2**20 : 2**20 + 2**16]).hexdigest()[:8],
    }
    del plain
    with replacing(path) as file:
        file.write(save(tensors, {**metadata, **hashes}))


def _dataset(recipe: Recipe, plan: Plan) -> dict[str, Any]:
    tags, folders = defaultdict[str, Counter[str]](Counter), [dict[str, dict[str, int]]() for _ in range(2)]
    totals = [0, 0]  # like `folders`: of the training pictures, and of those for regularisation
    for item, repeats in zip(plan.items, plan.repeats, strict=True):
        name = PurePosixPath(item.label).parent.name or f"{item.repeats}_zkz"
        tags[name].update(tag.lower()[:200] for tag in tags_of(item.caption, recipe))
        folders[item.regularising].setdefault(name, {"n_repeats": item.repeats, "img_count": 0})["img_count"] += 1
        totals[item.regularising] += repeats
    buckets = [{"resolution": size, "count": count} for size, count in sorted(plan.counts.items()) if count]
    return {
        "num_train_images": totals[0],
        "num_reg_images": totals[1],
        "dataset_dirs": json.dumps(folders[0]),
        "reg_dataset_dirs": json.dumps(folders[1]),
        "tag_frequency": json.dumps({name: dict(each.most_common(_TAGS // len(tags))) for name, each in tags.items()}),
        "bucket_info": json.dumps({"buckets": dict(enumerate(buckets))}),
    }
