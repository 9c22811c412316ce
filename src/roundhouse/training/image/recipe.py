"""What an image job can be told, under kohya's names and with its defaults."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from reprlib import repr as brief
from typing import Any

from roundhouse.core import limits
from roundhouse.core.checks import check_flag, check_list, check_number, check_text, check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.diffusion import SAMPLERS
from roundhouse.training.image.keys import ADVICE, together
from roundhouse.training.options import Options

OPTIMIZERS = {
    "AdamW": "torch.optim:AdamW",
    "AdamW8bit": "bitsandbytes.optim:AdamW8bit",
    "PagedAdamW8bit": "bitsandbytes.optim:PagedAdamW8bit",
    "Lion": "bitsandbytes.optim:Lion",
    "Lion8bit": "bitsandbytes.optim:Lion8bit",
    "PagedLion8bit": "bitsandbytes.optim:PagedLion8bit",
    "SGDNesterov": "torch.optim:SGD",
    "Adafactor": "transformers.optimization:Adafactor",
    "Prodigy": "prodigyopt:Prodigy",
    **{f"DAdapt{each}": f"dadaptation:DAdapt{each}" for each in ("Adam", "AdaGrad", "Adan", "Lion", "SGD")},
    **{f"DAdapt{each}": f"dadaptation.experimental:DAdapt{each}" for each in ("AdamPreprint", "AdanIP")},
    "DAdaptation": "dadaptation.experimental:DAdaptAdamPreprint",
}
WITHOUT_WHEELS = {"dadaptation": "3.2"}  # so they are in no extra, and the first job that needs one installs it
_SCHEDULES = ("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial", "adafactor")
_MOST_STEPS, _RATE = 10**8, (0, 100)


def _whole(default: int | None, low: int, high: int = _MOST_STEPS) -> Any:
    return field(default=default, metadata={"whole": (low, high)})


def _number(default: float | None, low: float, high: float) -> Any:
    return field(default=default, metadata={"number": (low, high)})


def _choice(default: str | None, *others: str) -> Any:
    return field(default=default, metadata={"choices": [each for each in (default, *others) if each]})


@dataclass(frozen=True)
class Recipe:
    # Inputs
    pretrained_model_name_or_path: str = ""
    model_train_type: str | None = _choice(None, "sd-lora", "sdxl-lora")
    model_config: str | None = None
    vae: str | None = None
    v_parameterization: bool | None = None
    zero_terminal_snr: bool = False
    train_data_dir: str = ""
    reg_data_dir: str | None = None
    dataset_config: str | None = None
    in_json: str | None = None
    dataset_repeats: int = _whole(1, 1)
    prior_loss_weight: float = _number(1, 0, 100)
    network_weights: str | None = None
    resume: str | None = None
    # Pictures
    resolution: Sequence[int] | None = None
    enable_bucket: bool = False
    min_bucket_reso: int | None = _whole(None, 64, limits.PICTURE_SIDE)
    max_bucket_reso: int | None = _whole(None, 64, limits.PICTURE_SIDE)
    bucket_reso_steps: int = _whole(64, 8, 1024)
    bucket_no_upscale: bool = False
    cache_latents: bool = False
    flip_aug: bool = False
    color_aug: bool = False
    random_crop: bool = False
    # Captions
    caption_extension: str | None = None
    caption_separator: str = ","
    caption_prefix: str = ""
    caption_suffix: str = ""
    secondary_separator: str = ""
    enable_wildcard: bool = False
    weighted_captions: bool = False
    shuffle_caption: bool = False
    keep_tokens: int = _whole(0, 0, 1000)
    keep_tokens_separator: str = ""
    caption_dropout_rate: float = _number(0, 0, 1)
    caption_dropout_every_n_epochs: int = _whole(0, 0)
    caption_tag_dropout_rate: float = _number(0, 0, 1)
    max_token_length: int = _whole(75, 1, limits.PICTURE_TOKENS)
    clip_skip: int = _whole(1, 0, 32)
    # The network
    network_module: str = _choice("networks.lora")
    network_dim: int = _whole(4, 1, limits.ADAPTER_RANK)
    network_alpha: float = _number(1, 0, 1e4)
    network_dropout: float = _number(0, 0, 0.99)
    network_args: Mapping[str, Any] = field(default_factory=dict)
    network_train_unet_only: bool = False
    network_train_text_encoder_only: bool = False
    scale_weight_norms: float = _number(0, 0, 1e6)
    # The optimiser
    optimizer_type: str = _choice(*OPTIMIZERS)
    optimizer_args: Mapping[str, Any] = field(default_factory=dict)
    learning_rate: float = _number(2e-6, *_RATE)
    unet_lr: float | None = _number(None, *_RATE)
    text_encoder_lr: Sequence[float] = ()  # one for all, or one for each
    lr_scheduler: str = _choice(*_SCHEDULES)
    lr_warmup_steps: float = _number(0, 0, _MOST_STEPS)  # below 1, a share of the steps
    lr_scheduler_num_cycles: int = _whole(1, 1, 10_000)
    lr_scheduler_power: float = _number(1, 0, 100)
    max_grad_norm: float = _number(1, 0, 1e6)
    # The loss
    loss_type: str = _choice("l2", "l1", "huber", "smooth_l1")
    huber_schedule: str = _choice("snr", "exponential", "constant")
    huber_c: float = _number(0.1, 0, 100)
    huber_scale: float = _number(1, 0, 100)
    debiased_estimation_loss: bool = False
    noise_offset: float = _number(0, 0, 10)
    noise_offset_random_strength: bool = False
    adaptive_noise_scale: float = _number(0, -10, 10)
    ip_noise_gamma: float = _number(0, 0, 10)
    ip_noise_gamma_random_strength: bool = False
    multires_noise_iterations: int = _whole(0, 0, 64)
    multires_noise_discount: float = _number(0.3, 0, 1)
    min_snr_gamma: float = _number(0, 0, 1000)
    scale_v_pred_loss_like_noise_pred: bool = False
    min_timestep: int = _whole(0, 0, 999)
    max_timestep: int = _whole(1000, 1, 1000)
    # The loop
    max_train_steps: int = _whole(1600, 0)
    max_train_epochs: int = _whole(0, 0)
    train_batch_size: int = _whole(1, 1, 1024)
    gradient_accumulation_steps: int = _whole(1, 1, 4096)
    gradient_checkpointing: bool = False
    mixed_precision: str = _choice("no", "fp16", "bf16")
    seed: int | None = _whole(None, 0, 2**63 - 1)
    # Saving
    name: str | None = None
    output_dir: str | None = None
    output_name: str = "last"
    save_model_as: str = _choice("safetensors")
    save_precision: str = _choice("float", "fp16", "bf16")
    save_every_n_epochs: int = _whole(0, 0)
    save_every_n_steps: int = _whole(0, 0)
    save_n_epoch_ratio: int = _whole(0, 0)
    save_last_n_epochs: int = _whole(0, 0)
    save_last_n_steps: int = _whole(0, 0)
    save_last_n_epochs_state: int = _whole(0, 0)
    save_last_n_steps_state: int = _whole(0, 0)
    logging_dir: str | None = None
    log_prefix: str = ""
    save_state: bool = False
    save_state_on_train_end: bool = False
    training_comment: str = ""
    no_metadata: bool = False
    checkpoint_seconds: float = _number(60, 0, 86400)
    # Samples
    sample_prompts: str | None = None
    sample_sampler: str = _choice("ddim", *SAMPLERS)
    sample_every_n_epochs: int = _whole(0, 0)
    sample_every_n_steps: int = _whole(0, 0)
    sample_at_first: bool = False
    # Launching
    gpu_ids: Sequence[int] | None = None
    processes: int | None = _whole(None, 1, 64)
    threads: int | None = _whole(None, 1, 1024)
    nodes: int = _whole(1, 1, 64)  # of a cluster; each has the `processes`
    labels: str | None = None

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "Recipe":
        """The values are all of `KEYS`. A form sends numbers as text, so they are taken that way too."""
        return cls(**read_values(values))

    def __post_init__(self) -> None:
        Options(gpu_ids=self.gpu_ids, processes=self.processes, labels=self.labels)
        if self.network_train_unet_only and self.network_train_text_encoder_only:
            raise InvalidRequest("Set only one of network_train_unet_only and network_train_text_encoder_only.")
        if not (self.max_train_steps or self.max_train_epochs):
            raise InvalidRequest("max_train_steps and max_train_epochs are both 0.", "max_train_steps")
        if self.min_timestep >= self.max_timestep:
            raise InvalidRequest("min_timestep must be below max_timestep.", "min_timestep")
        if self.bucket_reso_steps % 8:
            raise InvalidRequest("bucket_reso_steps must be a multiple of 8.", "bucket_reso_steps")
        if self.lr_warmup_steps and (self.lr_scheduler == "constant" or self.sets_own_rate):
            raise InvalidRequest("lr_warmup_steps needs a schedule that warms up, such as constant_with_warmup.")
        if self.lr_scheduler == "adafactor" and not self.sets_own_rate:
            raise InvalidRequest("The lr_scheduler adafactor is for Adafactor with relative_step.", "lr_scheduler")
        if self.loss_type in ("huber", "smooth_l1") and not (self.huber_c and self.huber_scale):
            raise InvalidRequest(
                f"The loss_type {self.loss_type} needs a huber_c and a huber_scale above 0.", "huber_c"
            )
        check_output_name(self.output_name)

    @property
    def alpha(self) -> float:
        return self.network_alpha or self.network_dim

    @property
    def step_batches(self) -> int:
        return self.nodes * (self.processes or 1) * self.gradient_accumulation_steps

    @property
    def sets_own_rate(self) -> bool:
        return self.optimizer_type == "Adafactor" and bool(self.optimizer_args.get("relative_step", True))

    @property
    def optimizer_package(self) -> str:
        return re.split("[.:]", OPTIMIZERS[self.optimizer_type])[0]

    @property
    def caches_latents(self) -> bool:
        return self.cache_latents and not (self.random_crop or self.color_aug)

    def rates(self, parts: Sequence[str]) -> dict[str, float]:
        """Of the parts that are trained. The UNet is the first."""
        texts = self.text_encoder_lr or [self.learning_rate]
        unet = self.learning_rate if self.unet_lr is None else self.unet_lr
        rates = [0 if self.network_train_text_encoder_only else unet]
        rates += [0, 0] if self.network_train_unet_only else [texts[0], texts[-1]]
        return {part: rate for part, rate in zip(parts, rates, strict=False) if rate}


_FIELDS = {each.name: each for each in fields(Recipe)}
KEYS = tuple(_FIELDS)
_NETWORK_ARGS: dict[str, dict[str, Any]] = {
    "conv_dim": {"whole": (0, limits.ADAPTER_RANK)},
    "conv_alpha": {"number": (0, 1e4)},
    "rank_dropout": {"number": (0, 0.99)},
    "module_dropout": {"number": (0, 0.99)},
    "loraplus_lr_ratio": {"number": (1e-3, 1000)},
}


def check_output_name(name: str) -> None:
    if not re.fullmatch(r'[^\x00-\x1f/\\:*?"<>|.][^\x00-\x1f/\\:*?"<>|]*', name) or len(name.encode()) > 150:
        raise InvalidRequest(f"output_name must be a file's name of up to 150 bytes, not {brief(name)}.", "output_name")


def read_values(values: Mapping[str, Any]) -> dict[str, Any]:
    keys = [key for key, value in values.items() if value is not None]
    return dict(zip(keys, together(partial(_read, key, values[key]) for key in keys), strict=True))


def read_gpu_ids(value: Any) -> list[int]:
    check_list("gpu_ids", value, 0, 64)
    return [_bounded("gpu_ids", each, {"whole": (0, 255)}) for each in value]


def _read(key: str, value: Any) -> Any:
    rules = _FIELDS[key].metadata
    if key == "resolution":
        return _resolution(value)
    if key == "gpu_ids":
        return read_gpu_ids(value)
    if key == "text_encoder_lr":
        check_list(key, rates := value if isinstance(value, list | tuple) else [value], 0, 2)
        return [_bounded(key, each, {"number": _RATE}) for each in rates]
    if key.endswith("_args"):
        return _arguments(key, value)
    if "whole" in rules or "number" in rules:
        return _bounded(key, value, rules)
    if _FIELDS[key].type in (bool, bool | None):
        check_flag(key, value, required=True)
        return value
    value = str(value) if key == "output_name" and type(value) is int else value
    check_text(key, value)
    if len(value) > limits.PICTURE_CHARACTERS or "\0" in value:
        raise InvalidRequest(f"{key} must have at most {limits.PICTURE_CHARACTERS} characters, and no NUL.", key)
    if "choices" not in rules:
        return value
    choices = {each.lower(): each for each in rules["choices"]}
    if not (chosen := choices.get(value.strip().lower().removeprefix("k_"))):  # k_euler is euler
        raise InvalidRequest(
            f"{key} = {brief(value)} is not implemented; there are: {', '.join(choices.values())}. {ADVICE}.", key
        )
    return chosen


def _bounded(key: str, value: Any, rules: Mapping[str, Any]) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = int(value) if value.strip().isdecimal() else float(value)
    if "number" in rules:
        check_number(key, value, *rules["number"], required=True)
        return value
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    check_whole(key, value, *rules["whole"], required=True)
    return value


def _resolution(value: Any) -> list[int]:
    sides = re.split("[,x\uff0c]", value) if isinstance(value, str) else value if isinstance(value, list) else [value]
    check_list("resolution", sides, 1, 2)
    width, height = (_bounded("resolution", sides[at], {"whole": (64, limits.PICTURE_SIDE)}) for at in (0, -1))
    if width % 8 or height % 8:
        raise InvalidRequest("Each side of resolution must be a multiple of 8.", "resolution")
    return [width, height]


def _literal(text: str) -> Any:
    """A flag, a number or several, as Python spells them. For why not with `ast`, see `store/resolving/scripts.py`."""
    if "," in text:
        return tuple(_literal(each.strip()) for each in text.strip("()[]").split(",") if each.strip())
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _arguments(key: str, value: Any) -> dict[str, Any]:
    """From a list of `name=value`, or from the table that this makes of one."""
    arguments = dict(value) if isinstance(value, dict) else {}
    check_list(key, pairs := [] if isinstance(value, dict) else value, 0, 64)
    for pair in pairs:
        check_text(key, pair)
        name, _, text = (each.strip() for each in pair.partition("="))
        try:
            arguments[name] = _literal(text[:200])
        except ValueError:
            arguments[name] = text
    if key == "network_args" and (unknown := [name for name in arguments if name not in _NETWORK_ARGS]):
        known = ", ".join(_NETWORK_ARGS)
        raise InvalidRequest(
            f"{', '.join(unknown):.300} in {key} is not implemented; there are: {known}. {ADVICE}.", key
        )
    for name, given in arguments.items():
        if key == "network_args":
            arguments[name] = _bounded(f"{name} in {key}", given, _NETWORK_ARGS[name])
        elif not isinstance(given, bool):
            for number in given if isinstance(given, list | tuple) else [given]:
                check_number(f"{name:.100} in {key}", number, -1e12, 1e12, required=True)
    return arguments
