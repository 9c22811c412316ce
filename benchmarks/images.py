"""Image LoRAs, on models with random weights.

python -m benchmarks.images learning    the loss on fixed noise, before and after a job
python -m benchmarks.images pictures    peak memory with 100 pictures and with 1,000
python -m benchmarks.images full        at the size of Stable Diffusion 1.5: memory against its estimate, and speed
"""

import contextlib
import json
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import diffusers
import psutil
import torch
import transformers

from tests.diffusion_files import (
    PUBLISHED_UNETS,
    distance,
    drawn,
    fixed_loss,
    make_pictures,
    make_pipeline,
    reference,
    reference_picture,
)
from tests.servers import Server

KEYS = {"caption_extension": ".txt", "cache_latents": True, "seed": 1, "output_name": "tuned"}
PROCESSES = {"check": "-m roundhouse.training.image.prepare", "trainer": "-m roundhouse.training.image.trainer"}


def private(process: psutil.Process) -> int:
    """In MiB, without the files that it has mapped, which the system can take back."""
    memory = process.memory_info()
    return int(memory.rss - memory.shared) // 2**20


def run(server: Server, base: Path, data: Path, **keys: Any) -> tuple[dict[str, Any], dict[str, int]]:
    """The finished job, and each process's peak private MiB, sampled every 20 ms."""
    config = KEYS | {"pretrained_model_name_or_path": str(base), "train_data_dir": str(data)} | keys
    job, peaks = server.ok("POST", "/admin/jobs", {"config": config}), Counter[str]()
    while (job := server.ok("GET", f"/admin/jobs/{job['id']}?after={10**9}"))["phase"]:
        watched = {psutil.Process(server.process.pid): "server"}
        with contextlib.suppress(psutil.Error):
            for each in map(psutil.Process, server.workers()):
                watched.update((each, role) for role, mark in PROCESSES.items() if mark in " ".join(each.cmdline()))
            for _ in range(25):
                for each, role in watched.items():
                    peaks[role] = max(peaks[role], private(each))
                time.sleep(0.02)
    assert job["status"] == "succeeded", job["error"]
    return job, dict(peaks)


def learning(server: Server, scratch: Path) -> None:
    base, data = make_pipeline(scratch / "base"), make_pictures(scratch / "data")
    job, _ = run(server, base, data, max_train_steps=300, learning_rate=5e-3, network_alpha=2)
    before, after = reference(base), reference(base, Path(job["folder"], "outputs", "tuned.safetensors"))
    ours = drawn(server, "tuned", "sks, red", 5)
    distances = [int(distance(ours, reference_picture(each, "sks, red", 5))) for each in (before, after)]
    print(json.dumps({"loss": [fixed_loss(each, data) for each in (before, after)], "from diffusers": distances}))


def pictures(server: Server, scratch: Path) -> None:
    """The same steps for both. In 250 steps of 4, each of the 1,000 is seen once."""
    base = make_pipeline(scratch / "base")
    for count in (100, 1000):
        data = make_pictures(scratch / str(count), count, 512)
        (data / "3_sks").rename(data / "1_sks")
        _, peaks = run(server, base, data, resolution=256, train_batch_size=4, max_train_steps=250)
        print(json.dumps({"pictures": count, **peaks}), flush=True)


def full(server: Server, scratch: Path) -> None:
    pipeline = reference(make_pipeline(scratch / "small"))
    text = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    blocks = {key: pipeline.vae.config[key] for key in ("down_block_types", "up_block_types")}
    pipeline.register_modules(
        unet=diffusers.UNet2DConditionModel(**PUBLISHED_UNETS["sd1"]),
        vae=diffusers.AutoencoderKL(
            **blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2, sample_size=512
        ),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text)),
    )
    pipeline.save_pretrained(base := scratch / "base")
    del pipeline
    data = make_pictures(scratch / "data", 1, 512)
    for recomputing in (False, True):
        job, peaks = run(server, base, data, max_train_steps=2, network_dim=32, gradient_checkpointing=recomputing)
        facts = {"estimate": job["summary"]["memory"]["ram"] // 2**20, "peak": peaks["trainer"]}
        print(json.dumps({"gradient_checkpointing": recomputing, **facts}), flush=True)
        server.ok("POST", "/admin/unload", {"name": "tuned"})
    drawing(server, base, Path(job["folder"], "outputs", "tuned.safetensors"))


def drawing(server: Server, base: Path, lora: Path) -> None:
    """One thread's processor time for a picture of two steps, in turns."""
    server.client, pipeline = server.client.with_options(timeout=1800), reference(base, lora)
    drawn(server, "tuned", "a fox", 1, "64x64")
    worker = psutil.Process(server.model("tuned")["pids"][0])
    for _ in range(2):
        began, peak = sum(worker.cpu_times()[:2]), 0
        with ThreadPoolExecutor(1) as pool:
            ours = pool.submit(drawn, server, "tuned", "a fox", 1, steps=2)
            while not wait([ours], 0.02).done:
                peak = max(peak, private(worker))
        facts = {"seconds": round(sum(worker.cpu_times()[:2]) - began), "peak": peak}
        facts["charged"], began = server.model("tuned")["memory"]["ram"] // 2**20, time.process_time()
        facts["distance"] = int(distance(ours.result(), reference_picture(pipeline, "a fox", 1, steps=2)))
        print(json.dumps(facts | {"diffusers' seconds": round(time.process_time() - began)}), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        (home := Path(folder, "home")).mkdir()
        with Server(home, "--threads", 1, "--hang-timeout", 1800) as running:
            {"learning": learning, "pictures": pictures, "full": full}[sys.argv[1]](running, Path(folder))
