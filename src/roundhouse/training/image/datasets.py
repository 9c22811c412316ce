"""kohya's `dataset_config`: datasets, each with subsets, which take what they do not set from above."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from roundhouse.core.checks import check_flag, check_text
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.text import read_text
from roundhouse.core.formats.tomlfile import reading
from roundhouse.training.image.keys import sort_keys, together
from roundhouse.training.image.paths import existing_path, local_path
from roundhouse.training.image.recipe import Recipe, read_values

_OWN = ("image_dir", "metadata_file", "class_tokens", "is_reg")
_RENAMED = {"batch_size": "train_batch_size", "num_repeats": "dataset_repeats"}
_OF_RECIPE = """resolution enable_bucket min_bucket_reso max_bucket_reso bucket_reso_steps bucket_no_upscale flip_aug
    color_aug random_crop caption_extension caption_separator caption_prefix caption_suffix secondary_separator
    enable_wildcard shuffle_caption keep_tokens keep_tokens_separator caption_dropout_rate caption_tag_dropout_rate
    caption_dropout_every_n_epochs""".split()  # noqa: SIM905
_SUBSETS = 1000


@dataclass(frozen=True)
class Subset:
    dataset: int
    folder: Path | None
    metadata: Path | None
    class_tokens: str
    regularising: bool
    keys: Mapping[str, Any]  # of a `Recipe`, in place of the job's


def read_subsets(recipe: Recipe, root: Path) -> list[Subset]:
    """Empty if the job has only numbered folders."""
    if not recipe.dataset_config:
        given = {"image_dir": recipe.train_data_dir, "metadata_file": recipe.in_json}
        return [_subset(0, given, root, root)] if recipe.in_json else []
    path = existing_path("dataset_config", recipe.dataset_config, root, folder=False)
    try:
        document = _document(path)
        sort_keys(document, ["general", "datasets"])
        general, found = _tables("general", [document.get("general", {})])[0], []
        for index, dataset in enumerate(_tables("datasets", document.get("datasets"))):
            shared = general | {key: value for key, value in dataset.items() if key != "subsets"}
            found += [(index, shared | each) for each in _tables("subsets", dataset.get("subsets"))]
        if len(found) > _SUBSETS:
            raise InvalidRequest(f"It has more than {_SUBSETS} subsets.")
        return together(partial(_subset, index, values, root, path.parent) for index, values in found)
    except InvalidRequest as error:
        named = error.message if error.message.startswith(str(path)) else f"{path.name}: {error}"
        raise InvalidRequest(named, "dataset_config") from None


def _document(path: Path) -> dict[str, Any]:
    if path.suffix.lower() != ".json":
        with reading(path, pasted_paths=True) as (document, _):
            return document
    try:
        return _tables("It", [json.loads(read_text(path))])[0]
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidRequest(f"It is not valid JSON: {error}.") from None


def _tables(key: str, value: Any) -> list[dict[str, Any]]:
    value = [value] if isinstance(value, dict) else value  # written with one pair of brackets
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        raise InvalidRequest(f"{key} must be one or more tables of keys.")
    return [{name: each for name, each in table.items() if each not in (None, "")} for table in value]


def _subset(dataset: int, given: Mapping[str, Any], root: Path, beside: Path) -> Subset:
    """A relative path starts at the job's folder, as in kohya's trainer; or else at the config's own."""
    values = {key: value for key, value in given.items() if value and (key, value) != ("network_multiplier", 1)}
    own = {_RENAMED.get(key, key): value for key, value in given.items() if key in (*_RENAMED, *_OF_RECIPE)}

    def path(key: str, *, folder: bool) -> Path | None:
        check_text(key, text := values.get(key, ""))
        start = beside if text and not os.path.exists(local_path(key, text, root)) else root
        return existing_path(key, text, start, folder=folder) if text else None

    _, keys, folder, metadata, *_ = together(
        [
            partial(sort_keys, values, [*_OWN, *_RENAMED, *_OF_RECIPE]),
            partial(read_values, own),
            partial(path, "image_dir", folder=True),
            partial(path, "metadata_file", folder=False),
            partial(check_text, "class_tokens", values.get("class_tokens", "")),
            partial(check_flag, "is_reg", values.get("is_reg")),
        ]
    )
    if not (folder or metadata):
        raise InvalidRequest("A subset needs an image_dir or a metadata_file.")
    return Subset(dataset, folder, metadata, values.get("class_tokens", ""), bool(values.get("is_reg")), keys)
