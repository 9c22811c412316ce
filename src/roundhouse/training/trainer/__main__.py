"""The training loop. It reads a job's TOML, and appends its progress to `progress.jsonl` beside it."""

import argparse
import json
import math
import time
import tomllib
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator

from roundhouse.engines.text.labels import Segment
from roundhouse.training.trainer import checkpoints
from roundhouse.training.trainer.model import choose_dtype, load_model, summed_loss
from roundhouse.training.trainer.packing import batches, packs

_WARM_UP = 0.05  # of the steps; the rate then falls linearly


def train(job: Mapping[str, Any], folder: Path, accelerator: Any, report: Callable[..., None]) -> None:
    with open(job["train_file"], "rb") as lines:
        segments = [Segment(**json.loads(line)) for line in lines]
    dtype = choose_dtype(job.get("precision"), accelerator.device)
    model = load_model(job, accelerator.device, dtype)
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0, fused=True)
    first = checkpoints.resume(model, optimizer, folder / "checkpoints")
    total = job["epochs"] * math.ceil(len(segments) / job["batch_size"])
    report(
        start=first,
        message=f"{'Resuming after step ' + str(first) if first else 'Training'}, in {dtype} on {accelerator.device}.",
    )

    began = saved = time.monotonic()
    examples = 0
    remaining = islice(batches(segments, job["batch_size"], job["epochs"], job["seed"]), first, None)
    for step, batch in enumerate(remaining, first + 1):
        labels, loss = sum(len(each.labels) for each in batch), torch.zeros((), device=accelerator.device)
        for pack in packs(batch[accelerator.process_index :: accelerator.num_processes], job["pack_tokens"]):
            part = summed_loss(model, pack, dtype) / labels
            torch.autograd.backward(part)
            loss += part.detach()
        if accelerator.num_processes > 1:
            loss = _sum_across_processes(accelerator, parameters, loss)
        if not torch.isfinite(torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)):
            raise FloatingPointError(f"the gradient is not finite at step {step}; try a lower learning rate")
        rate = job["learning_rate"] * min(
            step / math.ceil(_WARM_UP * total), (total + 1 - step) / (total * (1 - _WARM_UP)), 1
        )
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()

        examples, seconds = examples + len(batch), time.monotonic() - began
        left = seconds / (step - first) * (total - step)
        report(
            step=step, total_steps=total, loss=loss.item(), examples_per_second=examples / seconds, seconds_left=left
        )
        if accelerator.is_main_process and step < total and time.monotonic() - saved >= job["checkpoint_seconds"]:
            checkpoints.save_checkpoint(model, optimizer, job, folder / "checkpoints", step)
            saved = time.monotonic()
    if accelerator.is_main_process:
        checkpoints.save_adapter(model, job, Path(job["output_dir"]))


def _sum_across_processes(accelerator: Any, parameters: list[torch.Tensor], loss: torch.Tensor) -> torch.Tensor:
    """One exchange a step. Processes have different numbers of packs, which DistributedDataParallel cannot take."""
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    flat: torch.Tensor = accelerator.reduce(torch.cat([loss[None], *(each.flatten() for each in gradients)]), "sum")
    loss, *pieces = torch.split(flat, [1, *(each.numel() for each in parameters)])
    for parameter, piece in zip(parameters, pieces, strict=True):
        parameter.grad = piece.view_as(parameter)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True)
    config = parser.parse_args().config
    transformers.logging.disable_progress_bar()
    job = tomllib.loads(config.read_text("utf-8"))
    accelerator = Accelerator(cpu=not job["gpu_ids"])
    with config.with_name("progress.jsonl").open("a", buffering=1) as progress:

        def report(**facts: object) -> None:
            if accelerator.is_main_process or "error" in facts:
                progress.write(json.dumps(facts) + "\n")

        try:
            train(job, config.parent, accelerator, report)
        except Exception as error:
            report(error=f"{type(error).__name__}: {error}")
            raise
    accelerator.end_training()


if __name__ == "__main__":
    main()
