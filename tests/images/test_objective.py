"""The trainer's parts against diffusers' own, and its names at the sizes of the published models."""

import io

import diffusers
import pytest
import torch
from diffusers.loaders.lora_conversion_utils import (
    _convert_non_diffusers_lora_to_diffusers,
    _maybe_map_sgm_blocks_to_diffusers,
)
from diffusers.training_utils import compute_snr
from PIL import Image

from roundhouse.core.formats.diffusion import Diffusion
from roundhouse.engines.image.layer_names import layers_of
from roundhouse.engines.image.loading import load_parts
from roundhouse.engines.image.prompts import emphasised, encode
from roundhouse.training.image.folders import Item
from roundhouse.training.image.plan import Batch, Plan
from roundhouse.training.image.recipe import Recipe
from roundhouse.training.image.trainer.descent import schedule
from roundhouse.training.image.trainer.latents import Latents
from roundhouse.training.image.trainer.network import size_of
from roundhouse.training.image.trainer.objective import Objective, distances, noise_like, perturbed, timestep_weights
from tests.diffusion_files import PUBLISHED_UNETS, reference


@pytest.mark.parametrize("family", ["sd1", "sd2", "sdxl"])
@torch.no_grad()
def test_the_loss_is_that_of_diffusers_training_examples(family, pipelines, tmp_path):
    folder, pipeline = pipelines[family], reference(pipelines[family])
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.*")}
    parts = load_parts(Diffusion(paths, {}), folder, torch.device("cpu"), torch.float32)
    (tmp_path / "pictures").mkdir()
    (picture := Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 50).convert("RGB")).save(
        tmp_path / "pictures/0", "png"
    )
    recipe = Recipe(min_snr_gamma=2, prior_loss_weight=0.5, max_timestep=200)
    plan = Plan(recipe, [Item("a", "a fox", 1, True), Item("b", "", 1, False)], [(64, 64)] * 2)
    found = Objective(parts, recipe, plan, Latents(parts, plan, tmp_path, io.BytesIO())).loss(Batch([0], 3), 1)

    generator, noising = (
        torch.Generator().manual_seed(3),
        diffusers.DDPMScheduler.from_config(pipeline.scheduler.config),
    )
    pixels = pipeline.image_processor.preprocess(picture.crop((16, 0, 80, 64)))
    clean = pipeline.vae.encode(pixels).latent_dist.sample(generator) * pipeline.vae.config.scaling_factor
    noise, timesteps = torch.randn(clean.shape, generator=generator), torch.randint(200, (1,), generator=generator)
    settings = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": False}
    states, _, *pooled = pipeline.encode_prompt("a fox", **settings)
    added = {"text_embeds": pooled[0], "time_ids": torch.tensor([[64.0, 96, 0, 16, 64, 64]])} if pooled else None
    predicted = pipeline.unet(noising.add_noise(clean, noise, timesteps), timesteps, states, added_cond_kwargs=added)
    target = noising.get_velocity(clean, noise, timesteps) if family == "sd2" else noise
    ratio = compute_snr(noising, timesteps)
    weight = 0.5 * ratio.clamp(max=2) / (ratio + (family == "sd2"))
    assert ratio > 2
    assert found.item() == pytest.approx((weight * (predicted.sample - target).square().mean()).item(), rel=1e-5)


def test_offset_and_pyramid_noise_move_whole_channels():
    def spread(**keys):
        noise = noise_like(torch.zeros(64, 4, 32, 32), Recipe(**keys), torch.Generator().manual_seed(0))
        return noise.mean((2, 3)).std().item(), noise.std().item()

    assert spread() == pytest.approx((1 / 32, 1), rel=0.15)
    assert spread(noise_offset=0.3)[0] == pytest.approx(0.3, rel=0.15)
    means, overall = spread(multires_noise_iterations=6, multires_noise_discount=0.8)
    assert means > 0.2 and overall == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(("name", "bend"), [("constant", 0.1), ("exponential", 0.1**0.5), ("snr", 0.1 + 0.9 / 9)])
def test_the_huber_losses_are_their_formulas(name, bend):
    """At a signal of 0.2, the noise is twice as strong."""
    for kind, factor in (("huber", 2 * bend), ("smooth_l1", 2)):
        recipe = Recipe(loss_type=kind, huber_schedule=name)
        found = distances(torch.tensor([[[[-3.0, 0]]]]), recipe, torch.tensor([0.2]), torch.tensor([0.5]))
        assert found.flatten().tolist() == pytest.approx([factor * ((9 + bend**2) ** 0.5 - bend), 0], abs=1e-5)


def test_debiasing_adaptive_offsets_and_perturbation_are_their_formulas():
    signal, recipe = torch.tensor([0.2, 0.8, 0.99999]), Recipe(debiased_estimation_loss=True)
    assert timestep_weights(signal, recipe, False).tolist() == pytest.approx([2, 0.5, 1000**-0.5])
    assert timestep_weights(signal, recipe, True).tolist() == pytest.approx([0.8, 0.2, 1 / 1001])

    def seeded():
        return torch.Generator().manual_seed(0)

    latents, draws = torch.tensor([-2.0, 10]).reshape(1, 2, 1, 1).expand(1, 2, 4, 4), seeded()
    plain, shift = torch.randn(1, 2, 4, 4, generator=draws), torch.randn(1, 2, 1, 1, generator=draws)
    found = noise_like(latents, Recipe(noise_offset=0.05, adaptive_noise_scale=-0.01), seeded())
    torch.testing.assert_close(found, plain + torch.tensor([0.03, 0]).reshape(1, 2, 1, 1) * shift)
    torch.testing.assert_close(perturbed(latents, Recipe(ip_noise_gamma=0.1), seeded()), latents + 0.1 * plain)


@torch.no_grad()
def test_a_weighted_caption_scales_its_tokens_states(pipelines):
    pieces = emphasised(r"a (red [old] (fox:2)) \(x\) 1:2)")
    assert [text for text, _ in pieces] == ["a ", "red ", "old", " ", "fox", " (x) 1:2)"]
    assert [weight for _, weight in pieces] == pytest.approx([1, 1.1, 1, 1.1, 2.2, 1])
    folder = pipelines["sdxl"]
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.*")}
    parts = load_parts(Diffusion(paths, {}), folder, torch.device("cpu"), torch.float32)
    plain, weighted = encode(parts, ["a red"], 1, 75).states, encode(parts, ["(a:1.5) red"], 1, 75, True).states
    plain[:, 1] *= 1.5
    torch.testing.assert_close(weighted, plain)


def test_a_schedule_warms_up_by_a_share_and_restarts():
    recipe = Recipe(lr_scheduler="cosine_with_restarts", lr_warmup_steps=0.2, lr_scheduler_num_cycles=2)
    assert list(map(schedule(recipe, 10, 1e-4), (0, 1, 2, 4, 6, 8))) == pytest.approx([0, 0.5, 1, 0.5, 1, 0.5])


@pytest.mark.parametrize(("family", "count"), [("sd1", 192), ("sdxl", 722)])
def test_diffusers_finds_each_layer_of_a_published_unet_by_our_name(family, count):
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel(**PUBLISHED_UNETS[family])
    layers = list(layers_of({"unet": unet} | ({"text_encoder_2": torch.nn.Module()} if family == "sdxl" else {})))
    assert sum(bool(size_of(each, Recipe())) for each in layers) == count
    trained = [each for each in layers if size_of(each, Recipe(network_args={"conv_dim": 4}))]
    named = {f"{each.name}.lora_{half}.weight": each.path for each in trained for half in ("down", "up")}
    converted, _ = _convert_non_diffusers_lora_to_diffusers(_maybe_map_sgm_blocks_to_diffusers(named, unet.config))
    as_peft = diffusers.utils.convert_unet_state_dict_to_peft(converted)
    assert {name for name in as_peft if "lora_A" in name} == {f"unet.{each.path}.lora_A.weight" for each in trained}
    assert all(name.startswith(f"unet.{path}.") for name, path in as_peft.items())
