"""Decodes every picture of a job, and settles its buckets, steps and memory, before any weights load.

It runs as `python -m roundhouse.training.image.prepare HOME FOLDER`, and prints a summary or an error as JSON.
"""

import json
import math
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tomli_w

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest, RoundhouseError
from roundhouse.core.formats.diffusion import TITLES, Diffusion
from roundhouse.core.pictures import read_picture
from roundhouse.core.system.files import replacing
from roundhouse.runtime.devices import CUDA_CONTEXT_BYTES
from roundhouse.store.files import blobs
from roundhouse.store.home import Home
from roundhouse.training.image.buckets import Size, bucket_of, bucket_sizes
from roundhouse.training.image.folders import Item, listed
from roundhouse.training.image.memory import LIBRARY_BYTES, training_bytes
from roundhouse.training.image.plan import Plan, read_items, recipes_of
from roundhouse.training.image.recipe import Recipe
from roundhouse.training.processes.devices import choose_gpus

_SHOWN = ("processes", "gpu_ids", "threads", "nodes", "labels", "seed", "resolution")


def prepare(home: Home, folder: Path) -> dict[str, Any]:
    order = json.loads((folder / "order.json").read_bytes())
    recipe, items, previews = Recipe.read(order["options"]), read_items(folder), order["previews"]
    model = Diffusion(blobs.verified(home, order["files"]), order["model_options"])
    gpus, capacity = choose_gpus(recipe.gpu_ids, recipe.processes)
    width, height = recipe.resolution or (model.side, model.side)
    processes = len(gpus) or recipe.processes or 1
    recipe = replace(recipe, resolution=[width, height], gpu_ids=gpus, processes=processes)
    _check_fit(recipe, model, previews)
    recipes = recipes_of(recipe, items, subsets := order.get("subsets", ()))
    distinct = {id(own): own for own in recipes}
    sizes = {key: bucket_sizes(own, tuple(own.resolution or ())) for key, own in distinct.items()}  # type: ignore[arg-type]
    buckets = [bucket_of(size, sizes[id(own)], own) for size, own in zip(_measure(folder, items), recipes, strict=True)]
    plan = Plan(recipe, items, buckets, subsets)
    plan.check_outputs(len(previews))
    with replacing(folder / "buckets.json") as file:
        file.write(json.dumps(plan.buckets).encode())
    with replacing(folder / "job.toml") as file:
        tomli_w.dump({key: value for key, value in asdict(recipe).items() if value is not None}, file)

    steps = {(id(own), math.prod(bucket)) for own, bucket in zip(recipes, buckets, strict=True)}
    each = max(training_bytes(model, distinct[key], pixels, bool(previews)) for key, pixels in steps)
    staging = model.weight_bytes(2) if gpus else each  # a GPU's weights pass through memory
    return {
        "options": {key: getattr(recipe, key) for key in _SHOWN},
        "memory": dict.fromkeys(capacity, each + CUDA_CONTEXT_BYTES) | {"ram": processes * (LIBRARY_BYTES + staging)},
        "capacity": capacity,
        "examples": sum(not each.regularising for each in items),
        "steps": plan.steps,
        "epochs": plan.epochs,
        "buckets": {f"{width}x{height}": count for (width, height), count in sorted(plan.counts.items()) if count},
        "prompts": [each["prompt"][:1000] for each in previews],
        "notes": [*order["notes"], *_notes(recipe, model, plan, previews)],
    }


def _check_fit(recipe: Recipe, model: Diffusion, previews: list[dict[str, Any]]) -> None:
    if not recipe.rates(model.parts):
        raise InvalidRequest("Nothing would be trained: each part is switched off, or has a learning rate of 0.")
    if not model.xl and recipe.clip_skip > model.encoder_layers:
        raise InvalidRequest(f"clip_skip can be at most {model.encoder_layers} for this model.", "clip_skip")
    if recipe.scale_v_pred_loss_like_noise_pred and model.prediction != "v_prediction":
        raise InvalidRequest("scale_v_pred_loss_like_noise_pred needs v_parameterization.")
    for number, each in enumerate(previews, 1):
        if each.get("width", model.side) * each.get("height", model.side) > limits.PICTURE_AREAS * model.side**2:
            most = limits.PICTURE_AREAS * model.side**2
            raise InvalidRequest(f"Prompt {number} of sample_prompts: this model draws at most {most} pixels.")


def _measure(folder: Path, items: list[Item]) -> list[Size]:
    sizes, faults = [], []
    for index, item in enumerate(items):
        try:
            sizes.append(read_picture((folder / "pictures" / str(index)).read_bytes(), item.label).size)
        except InvalidRequest as error:
            faults.append(error.message.rstrip("."))
    if faults:
        raise InvalidRequest(f"{len(faults)} of the pictures cannot be used: {listed(faults, '; ')}.", "train_data_dir")
    return sizes


def _notes(recipe: Recipe, model: Diffusion, plan: Plan, previews: list[dict[str, Any]]) -> list[str]:
    others, unused = sum(each.regularising for each in plan.items), plan.repeats.count(0)
    sampled = recipe.sample_every_n_epochs or recipe.sample_every_n_steps or recipe.sample_at_first
    mistyped = recipe.model_train_type and (recipe.model_train_type == "sdxl-lora") != model.xl
    remarks = {
        f"model_train_type is {recipe.model_train_type}, but the base is {TITLES[model.family]}.": mistyped,
        "clip_skip has no effect on SDXL.": model.xl and recipe.clip_skip > 2,
        "Latents are not cached where random_crop or color_aug changes them.": any(
            each.cache_latents and not each.caches_latents for each in plan.recipes
        ),
        "train_data_dir and reg_data_dir are not read, since there is a dataset_config.": (
            recipe.dataset_config and (recipe.train_data_dir or recipe.reg_data_dir)
        ),
        "D-Adaptation has one learning rate, so the first is used for every part.": (
            recipe.optimizer_type.startswith("DAdapt") and len(set(recipe.rates(model.parts).values())) > 1
        ),
        f"{unused} regularisation pictures are left out, since an epoch has fewer of the others.": unused,
        "No samples are drawn, since sample_prompts has no prompt.": recipe.sample_prompts and not previews,
        "No samples are drawn without sample_every_n_epochs or sample_every_n_steps.": previews and not sampled,
        f"Most processors are far slower with mixed_precision {recipe.mixed_precision} than with 'no'.": (
            recipe.mixed_precision != "no" and not recipe.gpu_ids
        ),
    }
    counts = (
        f"{TITLES[model.family]}. Pictures: {len(plan.items) - others}; for regularisation: {others - unused}; "
        f"buckets: {len(+plan.counts)}; epochs: {plan.epochs}; steps: {plan.steps}."
    )
    return [*(remark for remark, applies in remarks.items() if applies), counts]


if __name__ == "__main__":
    try:
        print(json.dumps(prepare(Home(Path(sys.argv[1])), Path(sys.argv[2]))))
    except RoundhouseError as refusal:
        print(json.dumps({"error": [refusal.code, refusal.message, refusal.field]}))
