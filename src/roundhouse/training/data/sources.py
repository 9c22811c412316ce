"""From what names a dataset, a path or its id on Hugging Face, to its files."""

import os
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import DiskFull, InvalidRequest, is_full
from roundhouse.core.formats.sizes import show_size

DataFile = tuple[Path, str]  # with the name that its owner knows

_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".xls", ".ods", ".txt")
_HUB_ID = re.compile(
    r"(?:(?:hf://|(?:https://)?(?:hf|huggingface)\.co/)datasets/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?P<part>\w[^:@]*))?(?::(?P<split>\w+))?(?:@(?P<revision>[\w./-]+))?"
)
_SPLITS = {"train": "train|training", "test": "test|testing|eval", "validation": "validation|valid|val|dev"}


def anchored(source: str, folder: Path | None = None) -> str:
    """A file as an absolute path, so that it means the same to the server. An id stays as it is."""
    path = os.path.join(folder or "", os.path.expanduser(source))
    is_near = os.path.exists(path) or os.path.isdir(os.path.join(folder or "", source.partition("/")[0]))
    return source if _hub_id(source) and not is_near else os.path.abspath(path)


def files_of(sources: Sequence[str], splits: Sequence[str] = ("train",)) -> list[DataFile]:
    """Of a dataset that has several splits, the first of these that it has. It may download."""
    files = []
    for source in sources:
        found = not os.path.exists(source) and _hub_id(source)
        files += _download(found, splits) if found else [(Path(source), Path(source).name)]
    check_files(files)
    return files


def check_files(files: Sequence[DataFile]) -> None:
    for path, label in files:
        if not os.path.isfile(path):
            raise InvalidRequest(f"{label} is not a file: there is none at {path}.", "data")
    _check_sizes([path.stat().st_size for path, _ in files], "")


def _check_sizes(sizes: Sequence[int], way_out: str) -> None:
    if sum(sizes) > limits.DATASET_BYTES or len(sizes) > limits.DATASET_FILES:
        raise InvalidRequest(
            f"The data has {show_size(sum(sizes))} in {len(sizes)} files, and the limit is "
            f"{show_size(limits.DATASET_BYTES)} in {limits.DATASET_FILES}.{way_out}",
            "data",
        )


def _hub_id(source: str) -> re.Match[str] | None:
    found = _HUB_ID.fullmatch(source)
    return None if not found or _is_data(found["repository"]) else found


def _is_data(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(_SUFFIXES)


def _download(asked: re.Match[str], splits: Sequence[str]) -> list[DataFile]:
    from huggingface_hub import HfApi, constants, hf_hub_download

    repository = asked["repository"]
    try:
        info = HfApi().dataset_info(repository, revision=asked["revision"], files_metadata=True, timeout=60)
        sizes = {each.rfilename: each.size or 0 for each in info.siblings or () if _is_data(each.rfilename)}
        configs = (info.card_data and info.card_data.get("configs")) or []
        names = _chosen(repository, sizes, configs, asked["part"], [asked["split"]] if asked["split"] else splits)
        _check_sizes([sizes[name] for name in names], f" Name one file, such as {repository}/{names[0]}.")
        paths = [hf_hub_download(repository, name, repo_type="dataset", revision=info.sha) for name in names]
    except InvalidRequest:
        raise
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        if is_full(error):
            raise DiskFull.under(constants.HF_HUB_CACHE) from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InvalidRequest(
            f"{asked[0]} is not a file here, and could not be fetched as a dataset from Hugging Face: {cause} "
            "If it is private or gated, set HF_TOKEN.",
            "data",
        ) from error
    return [(Path(path), f"{repository}/{name}") for path, name in zip(paths, names, strict=True)]


def _chosen(
    repository: str, names: Collection[str], configs: Sequence[Any], part: str | None, splits: Sequence[str]
) -> list[str]:
    """`part` is a file, a folder, or one of the subsets that the dataset's card declares."""
    if part in names:
        return [str(part)]
    subsets = {each.get("config_name", "default"): each for each in configs}
    usual = next((name for name, each in subsets.items() if each.get("default") or len(subsets) == 1), "default")
    if subsets and not part and usual not in subsets:
        raise InvalidRequest(f"Name one of the subsets, as {repository}/SUBSET: {', '.join(subsets):.500}.", "data")
    subset = subsets.get(part or usual, {"data_dir": part})
    inside = sorted(name for name in names if name.startswith(f"{subset.get('data_dir') or ''}/".lstrip("/")))
    if declared := subset.get("data_files"):
        listed = (each if isinstance(each, dict) else {"split": "train", "path": each} for each in _listed(declared))
        found = dict[str, list[str]]()
        for each in listed:
            matches = [name for name in inside if any(fnmatchcase(name, path) for path in _listed(each["path"]))]
            found.setdefault(each["split"], []).extend(matches)
    else:
        inside = [name for name in inside if not re.search(r"(^|/)(dataset_infos?|config|state)\.json$", name)]
        words = {**{split: split for split in splits}, **_SPLITS}
        found = {
            split: matches
            for split, spellings in words.items()
            if (matches := [name for name in inside if re.search(rf"(?<![a-z])({spellings})(?![a-z])", name.lower())])
        } or {"train": inside}
    if not (chosen := next((found[split] for split in splits if found.get(split)), None)):
        there = f"Name one as {repository}:SPLIT, of: {', '.join(found):.500}" if inside else "It has no table or JSON"
        raise InvalidRequest(f"{repository} has no split {splits[0]!r}{f' in {part}' * bool(part)}. {there}.", "data")
    suffix = next(suffix for suffix in _SUFFIXES if any(suffix in name.lower() for name in chosen))
    return [name for name in chosen if suffix in name.lower()]  # the same rows may be there in several formats


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
