"""Sorts the keys of a kohya config: those that are implemented, those that change no weights, and the refused rest."""

from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from reprlib import repr as brief
from typing import Any

from roundhouse.core.errors import InvalidRequest

MARKS = (
    "pretrained_model_name_or_path",
    "train_data_dir",
    "model_train_type",
    "dataset_config",
    "enable_bucket",
)  # which no text job has
ADVICE = "To use kohya's own script, register it under [trainers] in the server's config"

# They choose how kohya's trainer spends memory and time, or where it logs; or they tune a
# feature whose own key is refused. The model's files say what `v2` would.
_NO_EFFECT = frozenset(
    """v2 sdxl xformers sdpa mem_eff_attn lowram highvram no_half_vae vae_batch_size cache_latents_to_disk cache_info
    cache_text_encoder_outputs cache_text_encoder_outputs_to_disk text_encoder_batch_size skip_cache_check
    persistent_data_loader_workers max_data_loader_n_workers disable_mmap_load_safetensors tokenizer_cache_dir
    torch_compile dynamo_backend ddp_timeout ddp_gradient_as_bucket_view ddp_static_graph num_cpu_threads_per_process
    full_fp16 full_bf16 log_with log_tracker_name log_tracker_config log_config wandb_api_key wandb_run_name
    console_log_level console_log_file console_log_simple skip_until_initial_step lr_restart_cycles epoch
    noise_offset_type token_warmup_min randomly_choice_prompt
    metadata_title metadata_author metadata_description metadata_license
    metadata_tags""".split()  # noqa: SIM905
)


def flatten(document: Mapping[str, Any]) -> dict[str, Any]:
    """Sections mean nothing. An empty text or a null is a key that is not set."""
    values: dict[str, Any] = {}
    for section, content in document.items():
        if section == "metadata" and "data" in document:  # which describes a preset of lora-scripts'
            continue
        for key, value in content.items() if isinstance(content, dict) else [(section, content)]:
            if value is None or value == "":
                continue
            if key in values and values[key] != value:
                raise InvalidRequest(f"{key:.100} is set twice: to {brief(values[key])}, and to {brief(value)}.", key)
            values[key] = value
    return values


def together(checks: Iterable[Callable[[], Any]]) -> list[Any]:
    """Their results; or all of their refusals as one, so that a config need not be tried once for each."""
    results, refusals = [], []
    for check in checks:
        try:
            results.append(check())
        except InvalidRequest as error:
            refusals.append(error)
    if len(refusals) > 1:
        told = " ".join(dict.fromkeys(each.message for each in refusals))
        *first, last = told.split(f" {ADVICE}.")
        advice = f" {ADVICE}." if first and ADVICE not in "".join([*first, last]) else ""
        raise InvalidRequest(f"{''.join([*first, last]):.4000}{advice}", refusals[0].field)
    if refusals:
        raise refusals[0]
    return results


def sort_keys(values: Mapping[str, Any], implemented: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """The implemented values, and the keys that are set in vain. A feature that is switched off is not asked for."""
    asked = [key for key, value in values.items() if key not in implemented and value]
    if refused := [key for key in asked if key not in _NO_EFFECT]:
        nearest = get_close_matches(refused[0][:100].lower(), implemented, 1, 0.85)
        raise InvalidRequest(
            f"Not implemented: {', '.join(refused):.500}. {f'Did you mean {nearest[0]}? ' if nearest else ''}"
            f"{ADVICE}, and name it in the key trainer.",
            refused[0][:100],
        )
    return {key: value for key, value in values.items() if key in implemented}, asked
