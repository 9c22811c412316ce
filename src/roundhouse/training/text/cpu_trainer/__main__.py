"""The process of the `cpu` trainer."""

import json
import math
import os
import time
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from roundhouse.core.errors import RoundhouseError
from roundhouse.generation.inputs.training_labels import Segment
from roundhouse.models.registry import MULTIMODAL, load_architecture
from roundhouse.runtime.cpu.isa import choose
from roundhouse.runtime.cpu.training.backprop import Backprop
from roundhouse.runtime.cpu.training.trained_adapter import TrainedAdapter, trainable
from roundhouse.store.resolving.model_files import ADAPTER_CONFIG
from roundhouse.training.processes.checkpoints import last_checkpoint
from roundhouse.training.processes.task import Task, read_task
from roundhouse.training.text import loop
from roundhouse.training.text.backends import earlier_adapter
from roundhouse.training.text.cpu_trainer import sizing
from roundhouse.training.text.job_files import base_of
from roundhouse.training.text.objectives import Objective, Values
from roundhouse.training.text.packing import Pack, length_of, sampled_batches, units_of
from roundhouse.weights.json_config import Config

_STATE, _FORMAT = "optimizer.npz", 1
_TRIAL_SECONDS, _TRIAL_SHARE = 2, 0.03  # of the job, that is tried out to say how long it will take
_TRIAL_PACKS = 3  # or else so many, if they take up to twice those seconds


class CpuTrainer:
    padded, share = False, slice(None)

    def __init__(self, task: Task, segments: Sequence[Segment]) -> None:
        self._job, self._threads = job, threads = task.job, int(os.environ["OMP_NUM_THREADS"])
        paths = (host := sizing.host_in(task.home, threads)).locate(task.files)
        self._model, checkpoint = load_architecture(paths, task.files)
        lengths = sorted(map(length_of, units_of(segments)))[-job["batch_size"] :]
        plan, weights = sizing.plan_of(
            self._model, checkpoint, job["strategy"], max(lengths[-1], min(job["pack_tokens"], sum(lengths)))
        )
        weights.open(host)
        self._adapter = TrainedAdapter(trainable(self._model), job["rank"], job["alpha"])
        self._backprop = Backprop(plan, weights, self._adapter, plan.rows, job["recomputed"])
        self._backprop.open(host)
        kind = Config.load(paths, "config.json").get("model_type")
        self._wrapper = ("text_model." if kind in ("idefics3", "smolvlm") else "language_model.") * (kind in MULTIMODAL)
        self.how = f"as '{job['strategy']}' with {choose().name}"
        if not last_checkpoint(task.folder):
            seconds = self._try_out(segments)
            task.report(message=f"It will take about {_spoken(seconds)}.", estimated_seconds=seconds)
        self._adapter.begin(job["seed"], earlier_adapter(task.folder, self._model, checkpoint))

    def _try_out(self, segments: Sequence[Segment]) -> float:
        """Times a few packs while the adapter is still all zeros, which they leave it."""
        job, batches = self._job, sampled_batches(segments, self._job)
        steps, some = job["epochs"] * math.ceil(len(units_of(segments)) / job["batch_size"]), [*chain(*batches)]
        whole = sizing.work_of(self._model, job["recomputed"], some) * steps / len(batches)
        rates, began = [], time.monotonic()
        # The first has to find its memory. It is the largest, so that no later one has to.
        for count, pack in enumerate([max(some, key=lambda each: len(each.tokens)), *some]):
            start = time.monotonic()
            self._backprop.backward(self._backprop.forward(pack))
            rates.append((time.monotonic() - start) / sizing.work_of(self._model, job["recomputed"], [pack]))
            spent = time.monotonic() - began
            if spent > 2 * _TRIAL_SECONDS or (
                count >= _TRIAL_PACKS and spent > min(_TRIAL_SECONDS, _TRIAL_SHARE * whole * min(rates))
            ):
                break
        for _ in range(2):  # the first time, as for the first pack, memory has to be found
            began = time.monotonic()
            self._adapter.step(1, 0, self._threads)
        scoring = 0.5 / job["epochs"] if job.get("method") == "dpo" else 0
        return float(whole * np.median(rates[1:] or rates) * (1 + scoring) + steps * (time.monotonic() - began))

    def log_probabilities(self, pack: Pack) -> Values:
        return self._backprop.forward(pack, for_backward=False)

    def accumulate(self, pack: Pack, objective: Objective) -> float:
        loss, slopes = objective(pack, self._backprop.forward(pack))
        self._backprop.backward(slopes)
        return loss

    def update(self, step: int, rate: float, loss: float) -> tuple[float, float]:
        return loss, self._adapter.step(step, rate, self._threads)

    def save_adapter(self, folder: Path) -> None:
        """As PEFT would have."""
        tensors, names, (base, revision) = {}, [], base_of(self._job)
        for own, (down, up) in self._adapter.factors.items():
            names.append(name := own.replace("model.", f"model.{self._wrapper}", 1))
            for letter, values in (("A", down.values), ("B", up.values.T)):
                tensors[f"base_model.model.{name}.lora_{letter}.weight"] = np.ascontiguousarray(values)
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        is_plain = not self._wrapper and self._model.experts == (1, 1)  # where a name's end matches nothing else
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "revision": revision,
            "r": self._job["rank"],
            "lora_alpha": self._job["alpha"],
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": True,
            "target_modules": sorted({name.rpartition(".")[2] for name in names}) if is_plain else names,
        }
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))

    def save_optimizer(self, folder: Path) -> None:
        np.savez(folder / _STATE, allow_pickle=False, format=_FORMAT, **self._adapter.saved())

    def restore(self, checkpoint: Path) -> None:
        with np.load(checkpoint / _STATE) as saved:
            if saved["format"] != _FORMAT:
                raise RoundhouseError(f"The checkpoint has the format {saved['format']}, which is a later release's.")
            self._adapter.restore(saved)


def _spoken(seconds: float) -> str:
    if seconds < 300:  # whole minutes would be up to a fifth off
        return f"{max(2, round(seconds))} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"


if __name__ == "__main__":
    with (given := read_task()).reporting_errors():
        examples = loop.segments_in(given)
        loop.train(given, CpuTrainer(given, examples), examples)
