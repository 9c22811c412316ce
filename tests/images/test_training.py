"""Real jobs on small generated pipelines. Further runs of their folders are made in this process."""

import base64
import io
import json
import re
import shutil
import tomllib
import urllib.request
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
import torch
from accelerate import Accelerator
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from tensorboardX.proto.event_pb2 import Event

from roundhouse.core.errors import RoundhouseError
from roundhouse.store.database import Database
from roundhouse.store.files.holds import Hold
from roundhouse.store.home import Home
from roundhouse.store.resolving import sources
from roundhouse.training.image.inputs import Inputs
from roundhouse.training.image.prepare import prepare
from roundhouse.training.image.recipe import OPTIMIZERS, Recipe
from roundhouse.training.image.trainer.loop import train
from roundhouse.training.processes.ranks import Rank
from tests.diffusion_files import (
    distance,
    drawn,
    fixed_loss,
    make_checkpoint,
    make_pictures,
    reference,
    reference_picture,
)
from tests.servers import Server, command, is_gone, wait_for

KEYS = {
    "caption_extension": ".txt",
    "resolution": "64,64",
    "enable_bucket": True,
    "cache_latents": True,
    "shuffle_caption": True,
    "keep_tokens": 1,
    "network_alpha": 2,
    "learning_rate": "5e-3",
    "seed": 1,
}
SCRIPT = """
import json, pathlib, sys, time, tomllib
assert sys.argv[1] == "--config_file"
config = tomllib.loads(pathlib.Path(sys.argv[2]).read_text())
pathlib.Path(config["output_dir"], "seen.json").write_text(json.dumps(config))
if config["guidance_scale"]:
    raise MemoryError("the real cause")
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_pictures(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def server(new_home, pipelines):
    home = new_home()
    (home / "flux.py").write_text(SCRIPT)
    (home / "roundhouse.toml").write_text('[trainers]\nflux-lora = { script = "flux.py" }\n')
    with Server(home, f"base={pipelines['sd1']}") as server:
        yield server


@pytest.fixture(scope="module")
def run_here(new_home, tmp_path_factory, pipelines, data):
    home = Home(new_home())

    def run(family="sd1", **keys):
        """The job's folder."""
        folder, given = tmp_path_factory.mktemp("job"), KEYS | {"train_data_dir": str(data)} | keys
        files = sources.resolve(Hold(Database(home)), str(pipelines[family]), None, lambda _: None).files
        order = {"files": files, "model_options": {}, "options": given, "notes": [], "base_name": family}
        Inputs.find(Recipe.read(given), folder).copy_into(order, folder)
        prepare(home, folder)
        train(Rank(tomllib.loads((folder / "job.toml").read_text()), folder, home, files, Accelerator(cpu=True)))
        return folder

    return run


def submit(server, **keys):
    answer = server.ok("POST", "/api/run", KEYS | {"pretrained_model_name_or_path": "base"} | keys)
    assert (answer["status"], answer["data"]) == ("success", None), answer
    return re.search(r"ID: ([0-9a-f-]{36})$", answer["message"])[1]


def task(server, identity):
    return next(each for each in server.ok("GET", "/api/tasks")["data"]["tasks"] if each["id"] == identity)


def ended(server, identity):
    return wait_for(lambda: (found := task(server, identity))["status"] not in ("CREATED", "RUNNING") and found, 400)


def gap(one, other):
    one, other = (load_file(each if each.is_file() else each / "outputs/last.safetensors") for each in (one, other))
    assert one.keys() == other.keys()
    return max((one[name] - other[name]).abs().max().item() for name in one)


@pytest.mark.long
def test_a_killed_job_resumes_learns_and_is_served(server, data, pipelines, run_here, tmp_path):
    before, files = drawn(server, "base", "sks, red", 5), sorted(data.rglob("*"))
    keys = {"max_train_epochs": 4, "network_dropout": 0.1, "flip_aug": True, "lr_scheduler": "cosine"}
    previews = {"positive_prompts": "<b>sks</b>", "sample_steps": 3, "sample_seed": 5, "sample_every_n_epochs": 2}
    saving = {"output_dir": str(tmp_path), "output_name": "my fox", "save_every_n_epochs": 2, "checkpoint_seconds": 0}
    identity = submit(server, train_data_dir=str(data), xformers=True, **keys, **previews, **saving)
    folder = server.home / "jobs" / identity
    wait_for(lambda: list(folder.glob("checkpoints/*[0-9]/state.pt")) or task(server, identity)["error"], 240)
    [trainer] = [each for each in map(psutil.Process, server.workers()) if is_rank(each)]
    trainer.kill()
    assert [ended(server, identity)[key] for key in ("error", "status", "served_as")] == [None, "FINISHED", "my-fox"]
    job = server.ok("GET", f"/admin/jobs/{identity}")
    messages = " ".join(each["message"] for each in job["events"])
    assert "Resuming after step" in messages and "no effect here: xformers" in messages
    assert [each["metrics"]["step"] for each in job["events"] if each["metrics"]] == list(range(1, 49))
    lora = tmp_path / "my fox.safetensors"
    assert gap(lora, run_here(**keys)) == 0
    assert sorted(data.rglob("*")) == files and not (folder / "pictures").exists()

    expected = reference(pipelines["sd1"], lora)
    assert fixed_loss(expected, data) < 0.95 * fixed_loss(reference(pipelines["sd1"]), data)
    after = drawn(server, "my-fox", "sks, red", 5)
    assert distance(after, reference_picture(expected, "sks, red", 5)) <= 1 < 20 < distance(after, before)
    expected.set_adapters("tested", 0.5)
    half = drawn(server, "my-fox", "sks, red", 5, "64x96", lora_strength=0.5, negative_prompt="blur")
    assert distance(half, reference_picture(expected, "sks, red", 5, width=64, height=96, negative_prompt="blur")) <= 1
    assert distance(drawn(server, "base", "sks, red", 5), before) == 0
    assert server.model("my-fox")["pids"] == server.model("base")["pids"]

    assert (job["kind"], [(each["step"], each["prompt"]) for each in job["samples"]]) == (
        "image",
        [(24, "<b>sks</b>"), (48, "<b>sks</b>")],
    )
    url = f"http://127.0.0.1:{server.port}/admin/jobs/{identity}/samples/{job['samples'][1]['name']}"
    sample = np.asarray(Image.open(urllib.request.urlopen(url)), int)
    assert distance(sample, drawn(server, "my-fox", "<b>sks</b>", 5, sampler="ddim")) <= 1
    assert server.http("GET", f"/admin/jobs/{identity}/samples/..%2Fjob.toml")[0] == 404
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == [
        "my fox-000002.safetensors",
        "my fox.safetensors",
        "my fox_00000024_00.png",
        "my fox_00000048_00.png",
    ]
    with safe_open(lora, "pt") as file:
        metadata, names = file.metadata(), set(file.keys())
    assert {
        "lora_unet_down_blocks_0_attentions_0_proj_in.lora_down.weight",
        "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_out_0.lora_up.weight",
        "lora_te_text_model_encoder_layers_2_mlp_fc1.alpha",
    } <= names
    assert len(names) == 3 * (4 * 12 + 3 * 6)  # in four transformers of the UNet, and three layers of the encoder
    facts = {"ss_network_dim": "4", "ss_network_alpha": "2.0", "ss_base_model_version": "sd_v1", "ss_steps": "48"}
    assert facts.items() <= metadata.items()
    assert json.loads(metadata["ss_tag_frequency"]) == {"3_sks": {"sks": 4, "red": 4, "round": 4}}


def is_rank(process):
    return "-m roundhouse.training.image.trainer" in " ".join(process.cmdline())


@pytest.mark.long
def test_a_kohya_toml_on_two_processes_and_one_sdxl_file(server, data, pipelines, run_here, tmp_path):
    make_checkpoint(pipelines["sdxl"], tmp_path / "xl.safetensors")
    shutil.copytree(data, tmp_path / "train" / "new")
    keys = {"max_train_steps": 3, "train_batch_size": 5, "network_args": ["conv_dim=2", "conv_alpha=2"]}
    lines = [f"{key} = {json.dumps(value)}" for key, value in (KEYS | keys).items()]
    lines += [r'train_data_dir = ".\train\new"', "[model]", r"pretrained_model_name_or_path = '.\xl.safetensors'"]
    lines += [f"model_config = '{pipelines['sdxl']}'", "[saving]", 'output_dir = "./out"', 'reg_data_dir = ""']
    (tmp_path / "xl.toml").write_text("\r\n".join(lines), "utf-8-sig")
    flags = ["--name", "xl", "--set", "processes=2", "--port", server.port]
    assert "It is served as xl." in command(server.home, "train", tmp_path / "xl.toml", *flags, timeout=600).stdout
    lora = tmp_path / "out" / "last.safetensors"
    # An epoch has three batches, so in its second step one process has none.
    assert gap(lora, run_here("sdxl", **keys, gradient_accumulation_steps=2)) < 1e-5
    names = {name.partition(".")[0] for name in load_file(lora)}
    assert {"lora_unet_input_blocks_3_1_proj_in", "lora_unet_middle_block_0_in_layers_2"} <= names
    assert {f"lora_te{each}_text_model_encoder_layers_0_self_attn_q_proj" for each in "12"} <= names
    ours = drawn(server, "xl", "sks", 5)
    assert distance(ours, reference_picture(reference(pipelines["sdxl"], lora), "sks", 5)) <= 1
    assert distance(ours, reference_picture(reference(pipelines["sdxl"]), "sks", 5)) > 10


@pytest.mark.long
def test_jobs_queue_fail_with_their_causes_and_stop(server, data, tmp_path):
    shutil.copytree(data, broken := tmp_path / "broken")
    (picture := broken / "3_sks" / "2.png").write_bytes(picture.read_bytes()[:-200])
    flux = {"model_train_type": "flux-lora", "train_data_dir": str(data), "output_dir": str(tmp_path), "gpu_ids": []}
    first = submit(server, train_data_dir=str(data), max_train_steps=10**6)
    second = submit(server, **flux, guidance_scale=1.5, positive_prompts="a fox", sample_steps=4)
    corrupt = ended(server, submit(server, train_data_dir=str(broken)))
    assert (corrupt["status"], corrupt["progress"]) == ("FAILED", None)
    assert "3_sks/2.png is a damaged picture" in corrupt["error"]
    assert [task(server, each)["status"] for each in (first, second)] == ["RUNNING", "CREATED"]
    kept = wait_for(lambda: [pid for pid in server.workers() if first in " ".join(psutil.Process(pid).cmdline())])
    assert server.ok("GET", f"/api/tasks/terminate/{first}")["status"] == "success"
    assert task(server, first)["status"] == "TERMINATED" and all(map(is_gone, kept))
    assert "MemoryError: the real cause" in ended(server, second)["error"]
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert Path(seen["sample_prompts"]).read_text() == "a fox --s 4" and "model_train_type" not in seen
    assert server.ok("GET", "/api/tasks/terminate/unknown")["status"] == "success"
    cards = server.ok("GET", "/api/graphic_cards")
    assert len(cards["data"]["cards"]) == torch.cuda.device_count()
    assert cards["status"] == ("success" if torch.cuda.is_available() else "pending")


@pytest.mark.long
def test_a_dataset_config_trains_with_its_logs_and_only_its_last_saves(server, tmp_path):
    for name in ("tandem", "others"):
        make_pictures(tmp_path / name, 2)
    (tmp_path / "dataset.toml").write_text(
        "[general]\ncolor_aug = true\n[[datasets]]\nresolution = 64\nbatch_size = 2\n"
        "[[datasets.subsets]]\nimage_dir = 'tandem/3_sks'\nnum_repeats = 2\n"
        "[[datasets.subsets]]\nimage_dir = 'others/3_sks'\nis_reg = true\n"
    )
    keys = {"pretrained_model_name_or_path": "base", "dataset_config": "dataset.toml", "max_resolution": "64,64"}
    keys |= {"optimizer": "DAdaptAdam", "learning_rate": "1", "epoch": 3, "lr_warmup": 10, "loss_type": "huber"}
    keys |= {"output_name": "bikes", "output_dir": "out", "logging_dir": "logs", "weighted_captions": True}
    keys |= {"save_every_n_epochs": 1, "save_last_n_epochs": 1, "full_bf16": True, "ip_noise_gamma": 0.1}
    (tmp_path / "saved.json").write_text(json.dumps(keys))
    done = server.run("train", tmp_path / "saved.json")
    assert "steps: 12" in done.stdout + done.stderr
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "bikes-000002.safetensors",
        "bikes.safetensors",
    ]
    steps = []
    for path in sorted(tmp_path.glob("logs/*/events.out.tfevents.*")):
        data = path.read_bytes()
        while data:  # a length, its checksum, an event, and its checksum
            event = Event.FromString(data[12 : (end := 12 + int.from_bytes(data[:8], "little"))])
            steps += [event.step for each in event.summary.value if each.tag == "loss/current" and each.simple_value]
            data = data[end + 4 :]
    assert steps == list(range(1, 13))


def test_bad_requests_name_their_causes(server, data, tiny):
    for keys, cause in [
        ({"model_train_type": "sd3-lora"}, r"not built in.*register it under \[trainers\]"),
        (
            {"masked_loss": True, "fp8_base": True, "loss_type": "l3", "network_args": ["a=1"], "dataset_config": "x"},
            "Not implemented: masked_loss, fp8_base.*'l3'.*a in network_args.*dataset_config: there is no file",
        ),
        ({"model_train_type": "flux-lora", "guidance_scale": float("nan")}, "must be JSON data"),
        ({"train_data_dir": "missing"}, "train_data_dir: there is no folder"),
        ({"train_data_dir": ""}, "no train_data_dir"),
        ({"pretrained_model_name_or_path": "./gone.safetensors"}, "there is no file or folder"),
        ({"pretrained_model_name_or_path": str(tiny)}, "runs on the text engine"),
        ({"output_name": "base"}, "base serves a model that is not an image LoRA"),
        ({"output_name": "../up"}, "output_name must be a file's name"),
        ({"output_dir": str(data / "3_sks/0.png/x")}, "not a folder that can be written"),
        ({"resume": str(data)}, "name its LoRA in network_weights"),
        ({"network_weights": str(data / "3_sks/0.png")}, "not a safetensors file"),
    ]:
        body = {"pretrained_model_name_or_path": "base", "train_data_dir": str(data)} | keys
        answer = server.ok("POST", "/api/run", body)
        assert answer["status"] == "fail" and re.search(cause, answer["message"]), answer
    for more, cause in [({"size": "65x64"}, "multiple of 8"), ({"lora_strength": 1}, "has none"), ({"n": 11}, "to 10")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            drawn(server, "base", "a fox", 1, **more)


def test_a_pipeline_draws(server, tmp_path):
    (tmp_path / "art.py").write_text(
        "from roundhouse.pipeline import ModelOp, Pipeline, ReadOp\nart = Pipeline('art', ModelOp('base', ReadOp()))"
    )
    server.put("art", tmp_path / "art.py")
    answer = server.ok("POST", "/pipelines/art", {"prompt": "a fox", "seed": 2, "steps": 3})
    found = np.asarray(Image.open(io.BytesIO(base64.b64decode(answer["image"]))), int)
    assert distance(found, drawn(server, "base", "a fox", 2)) == 0


def test_caching_and_recomputing_change_no_weight(run_here):
    keys = {"max_train_steps": 3, "train_batch_size": 6, "flip_aug": True, "clip_skip": 2, "network_dropout": 0.2}
    plain = run_here("sd2", **keys, cache_latents=False)
    assert gap(plain, run_here("sd2", **keys, gradient_checkpointing=True)) == 0


@pytest.mark.parametrize(
    "keys",
    [
        {
            "optimizer_type": "AdamW8bit",
            "network_dim": 32,
            "mixed_precision": "fp16",
            "optimizer_args": ["betas=.9,.99"],
        },
        {"optimizer_type": "Prodigy", "learning_rate": 1, "mixed_precision": "bf16", "min_snr_gamma": 5},
        {
            "optimizer_type": "AdaFactor",
            "network_args": ["rank_dropout=0.2", "module_dropout=0.2"],
            "random_crop": True,
        },
    ],
)
def test_a_saved_state_goes_on_to_the_same_weights(keys, run_here):
    whole = run_here(**keys, max_train_steps=4, save_every_n_steps=3, save_state=True) / "outputs"
    assert gap(whole / "last.safetensors", whole / "last-step00000003.safetensors") > 0
    resumed = run_here(**keys, max_train_steps=4, resume=str(whole / "last-step00000003-state"))
    assert gap(whole / "last.safetensors", resumed) == 0


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_moves_the_weights(optimizer, run_here):
    keys = {"optimizer_type": optimizer, "network_train_text_encoder_only": True, "loss_type": "l1"}
    tensors = load_file(run_here(**keys, max_train_steps=1) / "outputs/last.safetensors")
    ups = [each for name, each in tensors.items() if "lora_up" in name]
    assert len(ups) == 18 and all(each.isfinite().all() and each.any() for each in ups)


def test_network_weights_keep_their_effect_and_norms_are_limited(run_here):
    def changes(folder):
        tensors = load_file(folder / "outputs/last.safetensors")
        halves = [
            [tensors[name.replace("alpha", f"lora_{half}.weight")].flatten(1) for half in ("up", "down")] + [alpha]
            for name, alpha in tensors.items()
            if name.endswith("alpha")
        ]
        return [up @ down * alpha / len(down) for up, down, alpha in halves]

    first = run_here(max_train_steps=2, scale_weight_norms=0.01, network_train_unet_only=True)
    assert max(each.norm() for each in changes(first)) == pytest.approx(0.01, rel=1e-4) and len(changes(first)) == 48
    keys = {"network_weights": str(first / "outputs/last.safetensors"), "network_train_unet_only": True}
    second = run_here(**keys, max_train_steps=1, learning_rate=1e-12, network_alpha=8)
    torch.testing.assert_close(changes(second), changes(first), atol=1e-8, rtol=1e-4)
    with pytest.raises(RoundhouseError, match=r"has the rank 4 in lora_unet.*and the job 8"):
        run_here(**keys, network_dim=8)
