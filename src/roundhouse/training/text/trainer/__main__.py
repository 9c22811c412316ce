"""The training loop for a text model's adapter."""

import json
import math
import shutil
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from roundhouse.core.system.files import new_folder
from roundhouse.generation.inputs.training_labels import Segment
from roundhouse.store.files import trees
from roundhouse.training.processes.checkpoints import Checkpoints, last_checkpoint
from roundhouse.training.processes.ranks import Pace, Rank, run_rank, sum_across_processes
from roundhouse.training.text.trainer.model import choose_dtype, is_recurrent, load_model, summed_loss
from roundhouse.training.text.trainer.packing import batches, packs
from roundhouse.training.text.trainer.saving import restore, save_adapter, save_optimizer

_WARM_UP = 0.05  # of the steps; the rate then falls linearly


def train(rank: Rank) -> None:
    folder, accelerator = rank.folder, rank.accelerator
    places = ("train_file", "output_dir", "start_dir")
    job: dict[str, Any] = rank.job | {key: str(folder / rank.job[key]) for key in places if key in rank.job}
    job["model_dir"] = str(trees.folder_of(rank.home, rank.files))
    with open(job["train_file"], "rb") as lines:
        segments = [Segment(**json.loads(line)) for line in lines]
    dtype = choose_dtype(job.get("precision"), accelerator.device)
    model = load_model(job, accelerator.device, dtype)
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0, fused=True)
    first = restore(model, optimizer, last) if (last := last_checkpoint(folder)) else 0
    total = job["epochs"] * math.ceil(len(segments) / job["batch_size"])
    rank.report_start(first, dtype)

    pace, checkpoints = Pace(rank, first, total), Checkpoints(folder, job["checkpoint_seconds"], total)
    remaining = islice(batches(segments, job["batch_size"], job["epochs"], job["seed"]), first, None)
    for step, batch in enumerate(remaining, first + 1):
        labels, loss = sum(len(each.labels) for each in batch), torch.zeros((), device=accelerator.device)
        own = batch[accelerator.process_index :: accelerator.num_processes]
        for pack in packs(own, job["pack_tokens"], padded=is_recurrent(model)):
            part = summed_loss(model, pack, dtype) / labels
            torch.autograd.backward(part)
            loss += part.detach()
        if accelerator.num_processes > 1:
            loss = sum_across_processes(accelerator, parameters, loss)
        if not torch.isfinite(torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)):
            raise FloatingPointError(f"the gradient is not finite at step {step}; try a lower learning rate")
        rate = job["learning_rate"] * min(
            step / math.ceil(_WARM_UP * total), (total + 1 - step) / (total * (1 - _WARM_UP)), 1
        )
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()

        pace.report(step, len(batch), loss=loss.item())
        if accelerator.is_main_process and checkpoints.due(step):
            with checkpoints.writing(step) as draft:
                save_adapter(model, job, draft)
                save_optimizer(optimizer, draft)
    if accelerator.is_main_process:
        shutil.rmtree(output := Path(job["output_dir"]), ignore_errors=True)  # of a run that was killed at its end
        with new_folder(output, output.with_suffix(".part")) as draft:
            save_adapter(model, job, draft)


if __name__ == "__main__":
    run_rank(train)
