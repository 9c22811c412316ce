"""Finds the files that an image job names, and copies them into its folder, which then needs nothing else."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.diffusion import Header
from roundhouse.core.formats.sizes import show_size
from roundhouse.training.image.datasets import Subset, read_subsets
from roundhouse.training.image.folders import Listing, read_folders, read_listed
from roundhouse.training.image.paths import existing_path, local_path
from roundhouse.training.image.previews import prompt_lines, read_previews
from roundhouse.training.image.recipe import Recipe
from roundhouse.training.image.results import STATE


@dataclass(frozen=True)
class Inputs:
    listing: Listing
    files: dict[str, Path]  # by the keys that name them
    previews: list[dict[str, Any]]
    output_dir: Path | None
    subsets: Sequence[Subset] = ()

    @classmethod
    def find(cls, recipe: Recipe, root: Path) -> "Inputs":
        """Relative paths start at `root`."""
        subsets = read_subsets(recipe, root)
        listing = read_listed(subsets, recipe) if subsets else _numbered(recipe, root)
        given = {"vae": recipe.vae, "network_weights": recipe.network_weights}
        files = {key: existing_path(key, text, root, folder=False) for key, text in given.items() if text}
        for key, path in files.items():
            Header.read(path, f"{key} ({path.name})")
        if recipe.resume:
            files["resume"] = existing_path("resume", recipe.resume, root, folder=True) / STATE
            if not files["resume"].is_file():
                raise InvalidRequest(
                    f"resume has no {STATE}, so Roundhouse did not save it. To go on from a run of kohya's, name its "
                    "LoRA in network_weights.",
                    "resume",
                )
        output_dir = local_path("output_dir", recipe.output_dir, root) if recipe.output_dir else None
        if output_dir:
            nearest = next(each for each in (output_dir, *output_dir.parents) if os.path.exists(each))
            if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
                raise InvalidRequest(f"output_dir: {nearest} is not a folder that can be written.", "output_dir")
        previews = read_previews(prompt_lines(recipe.sample_prompts, root) if recipe.sample_prompts else [])
        return cls(listing, files, previews, output_dir, subsets)

    def copy_into(self, order: Mapping[str, Any], folder: Path) -> None:
        if self.listing.size > (free := shutil.disk_usage(folder).free):
            sizes = show_size(self.listing.size), show_size(free)
            raise InvalidRequest("A job copies its pictures, {}, but the home has {} free.".format(*sizes))
        targets = {f"pictures/{index}": path for index, path in enumerate(self.listing.paths)}
        for name in ("pictures", "inputs"):
            (folder / name).mkdir()
        for name, path in (targets | {f"inputs/{key}": path for key, path in self.files.items()}).items():
            try:
                shutil.copyfile(path, folder / name)
            except OSError as error:
                raise InvalidRequest(f"{path} cannot be copied into the job: {error.strerror}.") from None
        with (folder / "pictures.jsonl").open("w") as lines:
            lines.writelines(json.dumps(asdict(item)) + "\n" for item in self.listing.items)
        more = {"previews": self.previews, "subsets": [each.keys for each in self.subsets]}
        (folder / "order.json").write_text(json.dumps({"format": 1, **order, **more}))


def _numbered(recipe: Recipe, root: Path) -> Listing:
    training = existing_path("train_data_dir", recipe.train_data_dir, root, folder=True)
    others = existing_path("reg_data_dir", recipe.reg_data_dir, root, folder=True) if recipe.reg_data_dir else None
    return read_folders(training, others, recipe.caption_extension, recipe.enable_wildcard)
