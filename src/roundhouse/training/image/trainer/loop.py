"""The training loop for an image LoRA."""

import json
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from roundhouse.core import environments
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.diffusion import Diffusion
from roundhouse.engines.image.denoising import check_drawable
from roundhouse.engines.image.loading import Parts, load_parts
from roundhouse.engines.image.prompts import count_tokens
from roundhouse.store.files import blobs, trees
from roundhouse.training.image.folders import listed
from roundhouse.training.image.plan import Plan, read_items
from roundhouse.training.image.recipe import WITHOUT_WHEELS, Recipe
from roundhouse.training.image.results import STATE
from roundhouse.training.image.trainer.descent import Descent
from roundhouse.training.image.trainer.latents import Latents
from roundhouse.training.image.trainer.network import Network
from roundhouse.training.image.trainer.objective import Objective
from roundhouse.training.image.trainer.outputs import DTYPES, Outputs
from roundhouse.training.processes.checkpoints import last_checkpoint
from roundhouse.training.processes.ranks import Rank, sum_across_processes
from roundhouse.training.processes.task import Pace


def train(rank: Rank) -> None:
    folder, accelerator, recipe = rank.folder, rank.accelerator, Recipe.read(rank.job)
    order = json.loads((folder / "order.json").read_bytes())
    buckets = json.loads((folder / "buckets.json").read_bytes())
    plan = Plan(recipe, read_items(folder), [(width, height) for width, height in buckets], order.get("subsets", ()))
    parts = _load(rank, recipe, order)
    network = Network(parts, recipe)
    _provide_optimizer(rank, recipe)
    descent = Descent(network, recipe, plan.steps, parts.device)
    first = _begin(rank, parts, recipe, plan, network, descent)
    outputs = Outputs(rank, parts, recipe, plan, order) if accelerator.is_main_process else None
    if outputs and recipe.sample_at_first and not first:
        outputs.sample(0)
        rank.report(saved=0)

    # The cache has no name, so it goes with the process. The system's temporary folder may be in memory.
    with tempfile.TemporaryFile(dir=rank.home.path) as cache:
        objective = Objective(parts, recipe, plan, Latents(parts, plan, folder, cache))
        pace = Pace(rank, first, plan.steps)
        for step, batches in plan.after(first):
            loss, epoch = torch.zeros((), device=parts.device), plan.epoch_of(step)
            for batch in batches[accelerator.process_index :: accelerator.num_processes]:
                share = objective.loss(batch, epoch) / len(batches)
                torch.autograd.backward(descent.scaler.scale(share))
                loss += share.detach()
            if accelerator.num_processes > 1:
                loss = sum_across_processes(accelerator, descent.parameters, loss)
            descent.take(step)
            pace.report(step, sum(len(each.pictures) for each in batches), epoch=epoch, loss=loss.item())
            if outputs and outputs.write(step, loss.item(), network, descent):
                rank.report(saved=step)


def _provide_optimizer(rank: Rank, recipe: Recipe) -> None:
    package = recipe.optimizer_package
    if package in WITHOUT_WHEELS and not find_spec(package):
        with tempfile.TemporaryDirectory() as scratch:
            (lock := Path(scratch, environments.LOCK)).write_text(f"{package}=={WITHOUT_WHEELS[package]}\n")
            environments.activate(environments.installed(lock, rank.home.cache, lock.parent, lambda _: None))


def _load(rank: Rank, recipe: Recipe, order: Mapping[str, Any]) -> Parts:
    model = Diffusion(blobs.verified(rank.home, rank.files), order["model_options"])
    base, vae = trees.folder_of(rank.home, rank.files), rank.folder / "inputs" / "vae" if recipe.vae else None
    parts = load_parts(model, base, rank.accelerator.device, DTYPES[recipe.mixed_precision], torch.float32, vae)
    for each in order["previews"]:
        check_drawable(parts, each.get("sampler", recipe.sample_sampler), each["prompt"], each.get("negative_prompt"))
    if recipe.gradient_checkpointing:
        parts.unet.enable_gradient_checkpointing()
        for encoder in parts.encoders:
            encoder.activation_checkpointing_enable({"use_reentrant": False})
    return parts


def _begin(rank: Rank, parts: Parts, recipe: Recipe, plan: Plan, network: Network, descent: Descent) -> int:
    """The steps that are done: by the job's own last checkpoint, or else by the state that it was given."""
    inputs, checkpoint = rank.folder / "inputs", last_checkpoint(rank.folder)
    state = checkpoint / STATE if checkpoint else inputs / "resume" if recipe.resume else None
    if (first := descent.restore(state) if state else 0) >= plan.steps:
        raise InvalidRequest(f"The state to resume from has done {first} steps, and the job has only {plan.steps}.")
    if not state and recipe.network_weights and (lost := network.start_from(inputs / "network_weights")):
        rank.report(message=f"{lost} layers of network_weights are not among those trained, and are left out.")
    most = recipe.max_token_length
    if not checkpoint and (long := [each.label for each in plan.items if count_tokens(parts, each.caption) > most]):
        rank.report(message=f"Captions are cut at max_token_length, {most} tokens, for: {listed(long)}.")
    for each in parts.networks.values():
        each.train()
    rank.report_start(first, rank.running_in(parts.dtype))
    return first
