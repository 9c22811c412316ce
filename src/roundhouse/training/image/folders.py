"""Reads pictures and their captions, from kohya's `<repeats>_<concept>` folders or from subsets. It changes nothing."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.sizes import show_size
from roundhouse.core.formats.text import encoding_of
from roundhouse.training.image.datasets import Subset
from roundhouse.training.image.recipe import Recipe

_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
_OTHER_PICTURES = (".gif", ".tif", ".tiff", ".avif", ".jxl", ".heic", ".heif", ".jfif", ".psd")
_CAPTIONS = (".caption", ".txt")
_SUBSET = re.compile(r"([0-9]{1,9})_(.*)", re.DOTALL)
_LOOSE_REPEATS = ((10, 7), (50, 5), (100, 3))  # lora-scripts': for up to so many pictures, so many repeats
_LOOSE_CONCEPT = "zkz"
_TEXT_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class Item:
    label: str  # its path below the folder that was named
    caption: str
    repeats: int
    regularising: bool
    dataset: int = 0
    subset: int | None = None  # its place among the job's


@dataclass
class Listing:
    items: list[Item] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    size: int = 0
    alternatives: bool = False  # for what is read next: the lines of a caption are wildcards
    remarks: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # each with its files

    @property
    def notes(self) -> list[str]:
        return [f"{remark}: {listed(labels)}." for remark, labels in self.remarks.items()]


def listed(labels: list[str], separator: str = ", ") -> str:
    return separator.join(labels[:5]) + (f"{separator}and {len(labels) - 5} more" if len(labels) > 5 else "")


def read_folders(training: Path, regularising: Path | None, extension: str | None, wildcards: bool = False) -> Listing:
    listing, extensions = Listing(alternatives=wildcards), _extensions(extension)
    for key, root in (("train_data_dir", training), ("reg_data_dir", regularising)):
        before = len(listing.items)
        try:
            if root:
                _read_root(listing, root, extensions, key == "reg_data_dir")
        except OSError as error:
            raise InvalidRequest(f"{key}: {_shown(error.filename)} cannot be read: {error.strerror}.", key) from None
        if root and len(listing.items) == before:
            raise InvalidRequest(
                f"{key}: {_shown(root)} has no pictures ({', '.join(_PICTURES)}), in it or in folders named like "
                f"10_cat. {' '.join(listing.notes)}".strip(),
                key,
            )
    return listing


def read_listed(subsets: Sequence[Subset], recipe: Recipe) -> Listing:
    listing = Listing()
    for index, subset in enumerate(subsets):
        own, before, place = replace(recipe, **subset.keys), len(listing.items), subset.metadata or subset.folder
        usual = Item("", subset.class_tokens, own.dataset_repeats, subset.regularising, subset.dataset, index)
        listing.alternatives = own.enable_wildcard
        try:
            if subset.metadata:
                _read_metadata(listing, subset.metadata, subset.folder, usual)
            elif subset.folder:
                _read_subset(listing, subset.folder.parent, subset.folder, _extensions(own.caption_extension), usual)
        except OSError as error:
            raise InvalidRequest(f"{_shown(error.filename)} cannot be read: {error.strerror}.") from None
        if len(listing.items) == before:
            raise InvalidRequest(f"{_shown(place)} has no pictures ({', '.join(_PICTURES)}). {' '.join(listing.notes)}")
    if all(each.regularising for each in listing.items):
        raise InvalidRequest("Every subset has is_reg, so there is nothing to learn.", "dataset_config")
    return listing


def _extensions(given: str | None) -> Sequence[str]:
    return [f".{given.lstrip('.')}".lower()] if given else _CAPTIONS


def _read_metadata(listing: Listing, file: Path, folder: Path | None, usual: Item) -> None:
    """It maps a picture's path, or its name with or without the ending, to a `caption` and `tags`."""
    if file.stat().st_size > limits.DATASET_BYTES:
        raise InvalidRequest(f"{file.name} is over the limit of {show_size(limits.DATASET_BYTES)}.")
    try:
        entries = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{file.name} is not valid JSON: {error}.") from None
    if not (isinstance(entries, dict) and all(isinstance(each, dict) for each in entries.values())):
        raise InvalidRequest(f"{file.name} must map each picture to an object with its caption or tags.")
    folder, missing = folder or file.parent, []
    by_stem = {each.stem: each for each in _entries(folder) if each.suffix.lower() in _PICTURES}
    for key, entry in entries.items():
        name = key.replace("\\", "/")
        tried = (folder / f"{name}{end}" for end in ("", *_PICTURES))
        last = name.rpartition("/")[2]  # the file may have been written on another machine
        found = next(filter(os.path.isfile, tried), None) or by_stem.get(last) or by_stem.get(os.path.splitext(last)[0])
        texts = (each for part in ("caption", "tags") if (each := entry.get(part)))
        caption = ", ".join(", ".join(map(str, each)) if isinstance(each, list) else str(each) for each in texts)
        if not found:
            missing.append(_shown(key))
        else:
            caption = (
                _joined([*filter(str.strip, caption.splitlines())], key, listing.alternatives)
                if caption.strip()
                else ""
            )
            _add(
                listing,
                found,
                replace(usual, label=_shown(f"{folder.name}/{found.name}"), caption=caption or usual.caption),
            )
    if missing:
        raise InvalidRequest(f"{file.name} names pictures that are not in {_shown(folder)}: {listed(missing)}.")


def read_lines(path: Path, label: str) -> list[str]:
    """Those that are not blank."""
    try:
        with path.open("rb") as file:
            raw = file.read(_TEXT_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"{label} cannot be read: {error.strerror}.") from None
    if len(raw) > _TEXT_BYTES:
        raise InvalidRequest(f"{label} is over the limit of {show_size(_TEXT_BYTES)}.")
    try:
        text = raw.decode(encoding_of(raw))
    except UnicodeError:
        raise InvalidRequest(f"{label} is not UTF-8 text. Save it as UTF-8.") from None
    return [line.strip() for line in re.split(r"[\r\n]", text) if line.strip()]


def _read_root(listing: Listing, root: Path, extensions: Sequence[str], regularising: bool) -> None:
    entries = _entries(root)
    subsets = {each: found for each in entries if each.is_dir() and (found := _SUBSET.fullmatch(each.name))}
    loose = [each for each in entries if each.suffix.lower() in _PICTURES]
    for each in (each for each in entries if each not in subsets and each.is_dir()):
        listing.remarks["Left out, since they are not named like 10_cat"].append(_shown(each.name))
    if not subsets:
        repeats = 1 if regularising else next((times for most, times in _LOOSE_REPEATS if len(loose) <= most), 1)
        if loose:
            listing.remarks[f"Read as if it were named {repeats}_{_LOOSE_CONCEPT}"].append(_shown(root.name))
        _read_subset(listing, root, root, extensions, Item("", _LOOSE_CONCEPT, repeats, regularising))
    for each in loose if subsets else ():
        listing.remarks["Left out, since they lie beside the numbered folders"].append(_shown(each.name))
    for folder, found in subsets.items():
        if int(found[1]):
            _read_subset(listing, root, folder, extensions, Item("", _shown(found[2]), int(found[1]), regularising))
        else:
            listing.remarks["Left out, since they have 0 repeats"].append(_shown(folder.name))


def _read_subset(listing: Listing, root: Path, folder: Path, extensions: Sequence[str], usual: Item) -> None:
    entries = _entries(folder)
    by_name = {each.name: each for each in entries}
    by_any_case = {each.name.lower(): each for each in entries}

    def beside(picture: Path, wanted: Sequence[str]) -> Path | None:
        names = (picture.stem + each for each in wanted)
        return next(filter(None, (by_name.get(name) or by_any_case.get(name.lower()) for name in names)), None)

    for path in entries:
        label, caption = _shown(path.relative_to(root).as_posix()), usual.caption
        if folder != root and path.is_dir():
            listing.remarks["Left out, since they lie too deep"].append(label)
        elif path.suffix.lower() in _OTHER_PICTURES:
            listing.remarks["Left out, since their formats are not read"].append(label)
        elif path.suffix.lower() in _PICTURES and not path.is_dir():
            if file := beside(path, extensions):
                caption = _caption(file, _shown(file.relative_to(root).as_posix()), listing.alternatives)
            elif file := beside(path, _CAPTIONS):
                raise InvalidRequest(
                    f"{label} has a {file.suffix} caption, but caption_extension is {extensions[0]}. "
                    f"Set it to {file.suffix.lower()}, or leave it out.",
                    "caption_extension",
                )
            elif not usual.regularising:
                wanted = " or ".join(extensions)
                by = "their folders' names" if usual.subset is None else "their class_tokens" if caption else "nothing"
                listing.remarks[f"Captioned by {by}, for want of a {wanted} file"].append(label)
            _add(listing, path, replace(usual, label=label, caption=caption))


def _caption(file: Path, label: str, alternatives: bool) -> str:
    if not (lines := read_lines(file, label) if file.is_file() else []):
        raise InvalidRequest(f"The caption {label} is empty. Write one, or delete the file.")
    return _joined(lines, label, alternatives)


def _joined(lines: list[str], label: str, alternatives: bool) -> str:
    """The end of a line parts tags, as a comma does."""
    parted = (line if line[-1] in ",.;:!?" else f"{line}," for line in lines[:-1])
    caption = "\n".join(lines) if alternatives else " ".join([*parted, lines[-1]])
    if len(caption) > limits.PICTURE_CHARACTERS:
        raise InvalidRequest(f"The caption {label} is over the limit of {limits.PICTURE_CHARACTERS} characters.")
    return caption


def _add(listing: Listing, path: Path, item: Item) -> None:
    if (size := path.stat().st_size) > limits.PICTURE_BYTES or not path.is_file():
        raise InvalidRequest(f"{item.label} is not a file of at most {show_size(limits.PICTURE_BYTES)}.")
    if len(listing.items) == limits.TRAINING_PICTURES:
        raise InvalidRequest(f"There are more pictures than the limit of {limits.TRAINING_PICTURES}.")
    listing.items.append(item)
    listing.paths.append(path)
    listing.size += size


def _entries(folder: Path) -> list[Path]:
    """Without the hidden ones, such as the `._name.png` that macOS leaves beside each file."""
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]


def _shown(name: object) -> str:
    """A file's name need not be UTF-8."""
    return str(name).encode(errors="replace").decode()
