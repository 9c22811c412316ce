"""The optimiser, its schedule, and all the state from which a run can go on."""

import pkgutil
from pathlib import Path
from typing import Any

import torch
from diffusers.optimization import get_scheduler

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system.files import replacing
from roundhouse.training.image.recipe import OPTIMIZERS, Recipe
from roundhouse.training.image.trainer.network import Network

_FORMAT = 1


class Descent:
    def __init__(self, network: Network, recipe: Recipe, steps: int, device: torch.device) -> None:
        self._network, self._recipe, groups = network, recipe, list(network.groups())
        self.parameters: list[torch.Tensor] = list(network.weights.values())
        if recipe.optimizer_type.startswith("DAdapt"):  # which refuses several rates
            groups = [group | {"lr": groups[0]["lr"]} for group in groups]
        self._rates = [group["lr"] for group in groups]
        usual: dict[str, Any] = {"momentum": 0.9, "nesterov": True} if recipe.optimizer_type == "SGDNesterov" else {}
        if recipe.sets_own_rate:
            groups = [{"params": group["params"]} for group in groups]
        else:
            usual["lr"] = self._rates[0]
        given = {key: tuple(each) if isinstance(each, list) else each for key, each in recipe.optimizer_args.items()}
        try:
            self._optimizer = pkgutil.resolve_name(OPTIMIZERS[recipe.optimizer_type])(groups, **usual | given)
        except (TypeError, ValueError, IndexError) as error:
            raise InvalidRequest(f"{recipe.optimizer_type} refuses its optimizer_args: {error!s:.200}") from None
        self._factor = schedule(recipe, steps, self._rates[0])
        self.scaler = torch.GradScaler(device.type, enabled=recipe.mixed_precision == "fp16")
        self.scaler.scale(torch.zeros((), device=device))  # which sets it up, also on a process that gets no batch
        for each in self.parameters:  # so that a layer which the loss never reaches fares alike on one process and two
            each.grad = torch.zeros_like(each)

    def take(self, step: int) -> None:
        """Use up the gradients. In fp16, a step whose gradients overflowed is skipped, and the scale is lowered."""
        self.scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, self._recipe.max_grad_norm or 1e30)
        if not norm.isfinite() and self.scaler.get_scale() <= 1:
            raise FloatingPointError(f"the gradient is not finite at step {step}; try a lower learning rate, or bf16")
        if not self._recipe.sets_own_rate:
            for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
                group["lr"] = rate * self._factor(step - 1)
        self.scaler.step(self._optimizer)
        self.scaler.update()
        self._optimizer.zero_grad(set_to_none=False)
        if self._recipe.scale_weight_norms:
            self._network.limit_norms(self._recipe.scale_weight_norms)

    def rates(self) -> dict[str, float]:
        """Of the last step, by part. An optimiser that finds its own step size has that in `d`."""
        groups = self._optimizer.param_groups[::2]
        return {
            part: float((each["lr"] or 0) * each.get("d", 1))
            for part, each in zip(self._network.rates, groups, strict=True)
        }

    def save(self, path: Path, step: int) -> None:
        weights = {name: each.detach() for name, each in self._network.weights.items()}
        state = {"weights": weights, "optimizer": self._optimizer.state_dict(), "scaler": self.scaler.state_dict()}
        with replacing(path) as file:
            torch.save({"format": _FORMAT, "step": step, "type": self._recipe.optimizer_type, **state}, file)

    @torch.no_grad()
    def restore(self, path: Path) -> int:
        """Returns its step."""
        try:
            state = dict(torch.load(path, "cpu", weights_only=True))
        except Exception:  # a damaged archive fails in many ways
            raise InvalidRequest("The state to resume from is damaged.") from None
        if state.get("format") != _FORMAT:
            raise InvalidRequest("The state to resume from was written by another version of Roundhouse.")
        ours, theirs = ({k: v.shape for k, v in each.items()} for each in (self._network.weights, state["weights"]))
        if ours != theirs or state["type"] != self._recipe.optimizer_type:
            raise InvalidRequest("The state to resume from has other layers, ranks or another optimizer_type.")
        for name, each in self._network.weights.items():
            each.copy_(state["weights"][name])
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        return int(state["step"])


def schedule(recipe: Recipe, steps: int, rate: float) -> Any:
    """The factor of the learning rates, as a function of the steps that are done."""
    warm_up = recipe.lr_warmup_steps * steps if recipe.lr_warmup_steps < 1 else recipe.lr_warmup_steps
    name = "constant" if recipe.sets_own_rate else recipe.lr_scheduler
    shape = {"num_cycles": recipe.lr_scheduler_num_cycles, "power": recipe.lr_scheduler_power}
    stand_in = torch.optim.SGD([torch.zeros(())], rate)
    return get_scheduler(name, stand_in, num_warmup_steps=int(warm_up), num_training_steps=steps, **shape).lr_lambdas[0]
