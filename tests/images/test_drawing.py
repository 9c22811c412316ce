"""The image engine in this process, against diffusers' own pipelines."""

import asyncio
import contextlib
import io
import shutil
from dataclasses import replace
from types import SimpleNamespace

import diffusers
import numpy as np
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.formats.diffusion import SAMPLERS
from roundhouse.core.requests import Attach
from roundhouse.core.spec import ModelSpec
from roundhouse.core.tasks import Draw
from roundhouse.engines.image.blueprint import ImageBlueprint
from roundhouse.store.database import Database
from roundhouse.store.files import blobs, trees
from roundhouse.store.files.holds import Hold
from roundhouse.store.home import Home
from roundhouse.store.resolving import hub, sources
from tests.diffusion_files import distance, make_checkpoint, reference, reference_picture

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def database(new_home):
    return Database(Home(new_home()))


@pytest.fixture(scope="module")
def load(database):
    home = database.home
    host = SimpleNamespace(
        locate=lambda files: blobs.locate(home, files),
        folder=lambda files: trees.folder_of(home, files),
        report=lambda _: None,
        working=contextlib.nullcontext,
        threads=lambda: 1,
    )

    def load(source, config=None, **options):
        found = sources.resolve(Hold(database), str(source), None, host.report, config=config and str(config))
        with pytest.MonkeyPatch.context() as patch:  # a worker has its environment to itself
            patch.setattr("os.environ", {})
            return ImageBlueprint(ModelSpec(found.engine, found.files, "cpu fp32", options=options), host).load()

    return load


@pytest.fixture(scope="module")
def engines(load, pipelines):
    return {family: load(folder) for family, folder in pipelines.items()}


async def picture(engine, prompt="a red fox", **settings):
    [found] = [each async for each in engine.run(Draw(prompt, **{"seed": 7, "steps": 3} | settings))]
    return np.asarray(Image.open(io.BytesIO(found.data)), int)


async def attach(engine, database, base, path):
    files = sources.resolve(Hold(database), str(base), str(path), lambda _: None).adapter
    return [each async for each in engine.run(Attach("lora", files))]


@pytest.mark.parametrize("family", ["sd1", "sd2", "sdxl"])
async def test_both_layouts_draw_what_diffusers_draws(family, engines, load, pipelines, tmp_path):
    folder, engine = pipelines[family], engines[family]
    expected, ours = reference(folder), await picture(engine)
    assert distance(ours, reference_picture(expected, "a red fox", 7)) <= 1
    assert distance(ours, await picture(engine, seed=8)) > 20
    settings = {"width": 72, "height": 64, "negative_prompt": "blur", "guidance_scale": 4}
    assert distance(await picture(engine, **settings), reference_picture(expected, "a red fox", 7, **settings)) <= 1
    single = load(make_checkpoint(folder, tmp_path / "model.safetensors"), folder)
    assert single.info.details == engine.info.details
    assert distance(await picture(single), ours) == 0


async def test_samplers_and_clip_skip(engines, pipelines):
    expected, shortened = reference(pipelines["sd1"]), reference(pipelines["sd1"])
    del shortened.text_encoder.encoder.layers[-1]
    skipping = await picture(engines["sd1"], clip_skip=2)
    assert distance(skipping, reference_picture(shortened, "a red fox", 7)) <= 1
    assert distance(skipping, await picture(engines["sd1"])) > 1
    config = dict(expected.scheduler.config)
    for name, (kind, settings) in SAMPLERS.items():
        expected.scheduler = getattr(diffusers, kind).from_config(config, **settings, clip_sample=False)
        found = await picture(engines["sd1"], sampler=name)
        assert distance(found, reference_picture(expected, "a red fox", 7)) <= 1, name


async def test_a_checkpoint_with_a_marker_and_older_names(load, pipelines, tmp_path):
    path = make_checkpoint(pipelines["sd1"], tmp_path / "v.safetensors", v_pred=torch.zeros(0))
    save_file(
        {name.replace("text_model.", ""): each.clone() for name, each in load_file(path).items()},
        path := tmp_path / "old.safetensors",
    )
    assert load(path, pipelines["sd1"]).info.details["prediction"] == "v_prediction"
    with pytest.raises(ModelError, match="checkpoint is Stable Diffusion 1, but its config is of SDXL"):
        load(path, pipelines["sdxl"])
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ModelError, match="Download it again"):
        load(path, pipelines["sd1"])


async def test_of_a_hub_repository_only_what_is_needed_is_fetched(engines, load, pipelines, tmp_path, monkeypatch):
    folder, fetched = shutil.copytree(pipelines["sd1"], tmp_path / "repository"), []
    make_checkpoint(folder, folder / "whole.safetensors")
    for name in ("bin", "fp16.safetensors", "non_ema.safetensors"):
        (folder / f"unet/diffusion_pytorch_model.{name}").touch()
    names = [SimpleNamespace(rfilename=path.relative_to(folder).as_posix()) for path in folder.rglob("*.*")]
    monkeypatch.setattr(hub.HfApi, "model_info", lambda *_, **__: SimpleNamespace(sha="0" * 40, siblings=names))
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, name, **__: fetched.append(name) or folder / name)

    def snapshot(_, allow_patterns, local_files_only=False, **__):
        if local_files_only:
            raise FileNotFoundError
        fetched.extend(allow_patterns)
        return folder

    monkeypatch.setattr(hub, "snapshot_download", snapshot)
    expected = await picture(engines["sd1"])
    assert distance(await picture(load("made/up/whole.safetensors", "made/up")), expected) == 0
    assert {name for name in fetched if not name.endswith(".json")} == {"whole.safetensors"}
    fetched.clear()
    assert distance(await picture(load("made/up")), expected) == 0
    weights = {f"{part}/diffusion_pytorch_model.safetensors" for part in ("unet", "vae")}
    assert {name for name in fetched if not name.endswith(".json")} == {*weights, "text_encoder/model.safetensors"}


async def test_the_end_of_a_long_prompt_counts(engines):
    for engine in (engines["sd1"], engines["sdxl"]):
        assert distance(await picture(engine, "a" * 80 + " fox"), await picture(engine, "a" * 80 + " owl")) > 0
        with pytest.raises(InvalidRequest, match="601 tokens; the limit is 600"):
            await picture(engine, "a" * 601)


async def test_a_lora_in_diffusers_format(engines, database, pipelines, tmp_path):
    engine, expected = engines["sd1"], reference(pipelines["sd1"])
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "to_out.0", "conv1"], init_lora_weights=False)
    expected.unet.add_adapter(config)
    layers = peft.get_peft_model_state_dict(expected.unet)
    expected.save_lora_weights(tmp_path, layers, unet_lora_adapter_metadata=config.to_dict())
    base = await picture(engine)
    await attach(engine, database, pipelines["sd1"], tmp_path / "pytorch_lora_weights.safetensors")
    changed = await picture(engine, adapter="lora")
    assert distance(changed, reference_picture(expected, "a red fox", 7)) <= 1 < 20 < distance(changed, base)
    assert distance(await picture(engine, adapter="lora", lora_strength=0), base) == 0

    steps, stopped = [], asyncio.Event()
    request, loop = Draw("a red fox", steps=500, adapter="lora"), asyncio.get_running_loop()

    def count(*_):
        steps.append(1)
        if len(steps) == 2:
            asyncio.run_coroutine_threadsafe(cancel(), loop).result()

    async def cancel():
        drawing.cancel()
        stopped.set()

    with engine._parts.unet.register_forward_hook(count):
        drawing = asyncio.ensure_future(anext(engine.run(request)))
        await stopped.wait()
        assert distance(await picture(engine), base) == 0  # so the cancelled request has taken its LoRA off
    assert len(steps) == 2 + 3
    with pytest.raises(InvalidRequest, match="at most 16384 pixels"):
        await anext(engine.run(replace(request, width=512, height=512)))


_LAYER = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q"


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"lora_down.weight": torch.ones(2, 32)}, "only half"),
        ({"lora_down.weight": torch.ones(2, 31), "lora_up.weight": torch.ones(32, 2)}, "another kind of model"),
        ({"lora_down.weight": torch.ones(2, 32) / 0, "lora_up.weight": torch.ones(32, 2)}, "NaN or infinity"),
        ({"hada_w1_a": torch.ones(2, 32)}, "LoHa and LoKr are not"),
        ({"x.lora_down.weight": torch.ones(2, 32)}, "has no layer"),
    ],
)
async def test_a_lora_that_does_not_fit_is_refused(tensors, cause, engines, database, pipelines, tmp_path):
    save_file({f"{_LAYER}.{name}": each for name, each in tensors.items()}, tmp_path / "bad.safetensors")
    with pytest.raises(ModelError, match=cause):
        await attach(engines["sd1"], database, pipelines["sd1"], tmp_path / "bad.safetensors")
