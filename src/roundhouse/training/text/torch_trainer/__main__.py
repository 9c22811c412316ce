"""One process of the `torch` trainer."""

from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file

from roundhouse.store.files import trees
from roundhouse.training.processes.ranks import Rank, run_rank, sum_across_processes
from roundhouse.training.text import loop
from roundhouse.training.text.objectives import Objective, Values
from roundhouse.training.text.packing import Pack
from roundhouse.training.text.torch_trainer.model import choose_dtype, is_recurrent, load_model, log_probabilities

_OPTIMIZER = "optimizer.safetensors"


class TorchTrainer:
    def __init__(self, rank: Rank) -> None:
        self._accelerator = accelerator = rank.accelerator
        job = rank.job | {"model_dir": str(trees.folder_of(rank.home, rank.files))}
        job |= {"start_dir": str(rank.folder / job["start_dir"])} if "start_dir" in job else {}
        self._dtype = choose_dtype(job.get("precision"), accelerator.device)
        self._model = load_model(job, accelerator.device, self._dtype)
        self._parameters = [each for each in self._model.parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(self._parameters, weight_decay=0, fused=True)
        self.how, self.padded = rank.running_in(self._dtype), is_recurrent(self._model)
        self.share = slice(accelerator.process_index, None, accelerator.num_processes)

    def log_probabilities(self, pack: Pack) -> Values:
        with torch.no_grad():
            return log_probabilities(self._model, pack, self._dtype).cpu().double().numpy()

    def accumulate(self, pack: Pack, objective: Objective) -> float:
        found = log_probabilities(self._model, pack, self._dtype)
        loss, slopes = objective(pack, found.detach().cpu().double().numpy())
        torch.autograd.backward(found, found.new_tensor(slopes))
        return loss

    def update(self, step: int, rate: float, loss: float) -> tuple[float, float]:
        if self._accelerator.num_processes > 1:
            own = torch.tensor(float(loss), device=self._accelerator.device)
            loss = sum_across_processes(self._accelerator, self._parameters, own).item()
        length = torch.nn.utils.clip_grad_norm_(self._parameters, 1.0, foreach=True)
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss, length.item()

    def save_adapter(self, folder: Path) -> None:
        self._model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # a form with nothing filled in

    def save_optimizer(self, folder: Path) -> None:
        states = self._optimizer.state_dict()["state"]
        flat = {f"{index}.{name}": value for index, state in states.items() for name, value in state.items()}
        save_file(flat, folder / _OPTIMIZER)

    def restore(self, checkpoint: Path) -> None:
        peft.set_peft_model_state_dict(self._model, load_file(checkpoint / "adapter_model.safetensors"))
        states: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in load_file(checkpoint / _OPTIMIZER).items():
            index, name = key.split(".")
            states.setdefault(int(index), {})[name] = value
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": states})


if __name__ == "__main__":
    run_rank(lambda rank: loop.train(rank, TorchTrainer(rank), loop.segments_in(rank)))
