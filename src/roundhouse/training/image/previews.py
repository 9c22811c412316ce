"""The sample pictures that a job asks for: one prompt a line, with kohya's flags; or lora-scripts' form."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.tasks import Draw
from roundhouse.training.image.folders import read_lines
from roundhouse.training.image.paths import existing_path

_FLAGS: dict[str, tuple[str, Any]] = {
    "n": ("negative_prompt", str),
    "w": ("width", int),
    "h": ("height", int),
    "l": ("guidance_scale", float),
    "s": ("steps", int),
    "d": ("seed", int),
    "ss": ("sampler", lambda name: name.removeprefix("k_")),
}
_FORM = {
    "negative_prompts": "n",
    "sample_width": "w",
    "sample_height": "h",
    "sample_cfg": "l",
    "sample_steps": "s",
    "sample_seed": "d",
}


def without_form(values: Mapping[str, Any]) -> dict[str, Any]:
    """lora-scripts' own keys for samples, as kohya's `sample_prompts`."""
    rest = dict(values)
    enabled, file, prompt = (rest.pop(key, None) for key in ("enable_preview", "prompt_file", "positive_prompts"))
    flags = [f"--{flag} {rest.pop(key)}" for key, flag in _FORM.items() if key in rest]
    if enabled is False:
        rest.pop("sample_prompts", None)
    elif file or prompt:
        rest["sample_prompts"] = file or " ".join(" ".join([str(prompt), *flags]).split())
    return rest


def prompt_lines(given: str, root: Path) -> list[str]:
    """`sample_prompts` is a file, or the lines themselves."""
    if given.lower().endswith((".toml", ".json")):
        raise InvalidRequest("sample_prompts in TOML or JSON are not implemented. Use a .txt file.", "sample_prompts")
    if given.lower().endswith(".txt") or os.path.isfile(root / given):
        lines = read_lines(existing_path("sample_prompts", given, root, folder=False), "The file of sample_prompts")
    else:
        lines = [line.strip() for line in given.splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


def read_previews(lines: list[str]) -> list[dict[str, Any]]:
    """The arguments of a `Draw` for each."""
    if len(lines) > limits.SAMPLE_PROMPTS:
        raise InvalidRequest(f"There are {len(lines)} sample_prompts; the limit is {limits.SAMPLE_PROMPTS}.")
    previews = []
    for number, line in enumerate(lines, 1):
        try:
            previews.append(_preview(line))
        except InvalidRequest as error:
            raise InvalidRequest(f"Prompt {number} of sample_prompts: {error}", "sample_prompts") from None
    return previews


def _preview(line: str) -> dict[str, Any]:
    prompt, *rest = re.split(r"(?<!\S)--([a-zA-Z]+)(?!\S)", line)
    preview: dict[str, Any] = {"prompt": prompt.strip()}
    for flag, text in zip(rest[::2], rest[1::2], strict=True):
        if flag.lower() not in _FLAGS:
            raise InvalidRequest(f"--{flag:.20} is not implemented; there are: --{', --'.join(_FLAGS)}.")
        name, convert = _FLAGS[flag.lower()]
        try:
            preview[name] = convert(text.strip())
        except ValueError:
            raise InvalidRequest(f"--{flag} needs a number, not {text.strip()!r:.40}.") from None
    preview |= {side: preview[side] // 8 * 8 for side in ("width", "height") if side in preview}
    Draw(**preview)
    return preview
