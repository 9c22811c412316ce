"""Downloads from Hugging Face, into its usual cache, which other tools share."""

import io
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download, scan_cache_dir, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from roundhouse.core.diffusion import INDEX
from roundhouse.core.engine import Report
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Progress
from roundhouse.core.files import replacing
from roundhouse.store.layout import WEIGHTS, all_files, diffusion_configs, model_files, single_file


@dataclass(frozen=True)
class Download:
    paths: dict[str, Path]
    commit: str
    ours: bool  # no other tool had downloaded weights of this revision


def download(repository: str, file: str | None, revision: str | None, report: Report) -> Download:
    """A repository's model, or one `file` of it."""
    try:
        info = HfApi().model_info(repository, revision=revision, timeout=60)
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        if isinstance(error, errors.RevisionNotFoundError) or not (cached := _cached(repository, file, revision)):
            raise _explain(repository, error) from error
        return cached
    fetch = partial(_fetch, repository, info.sha, report)
    present = {sibling.rfilename for sibling in info.siblings or ()}
    names = _choose(repository, file, present, fetch)
    weights = (name for name in present if name.endswith((*WEIGHTS, ".bin", ".pth")))
    had = any(isinstance(try_to_load_from_cache(repository, name, revision=info.sha), str) for name in weights)
    return Download({name: fetch(name) for name in names}, info.sha or "", not had)


def configs(repository: str, revision: str | None, report: Report) -> dict[str, Path]:
    """A diffusers model without its weights. Once they are in the cache, they need no network."""
    with suppress(OSError, ValueError, ModelError):
        folder = Path(snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=[INDEX]))
        return {name: folder / name for name in diffusion_configs(repository, all_files(folder), folder.joinpath)}
    try:
        info = HfApi().model_info(repository, revision=revision, timeout=60)
    except Exception as error:
        raise _explain(repository, error) from error
    fetch = partial(_fetch, repository, info.sha, report)
    names = diffusion_configs(repository, {sibling.rfilename for sibling in info.siblings or ()}, fetch)
    try:  # unlike fetching each by its commit, this records which commit the revision is
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=names))
    except Exception as error:
        raise _explain(repository, error) from error
    return {name: folder / name for name in names}


def _choose(repository: str, file: str | None, present: set[str], fetch: Callable[[str], Path]) -> list[str]:
    return single_file(f"{repository}/{file}", file, present) if file else model_files(repository, present, fetch)


def forget(commits: list[str], blobs: Path) -> int:
    """Remove these revisions from the cache, and return the bytes freed."""
    try:
        removal = scan_cache_dir().delete_revisions(*commits)
    except errors.CacheNotFound:
        return 0
    doomed = [path.resolve() for path in (*removal.blobs, *removal.repos)]
    for link in blobs.iterdir():  # another model may share a file with these, through a link
        if link.is_symlink() and link.exists() and any(map(link.resolve().is_relative_to, doomed)):
            with link.open("rb") as source, replacing(link) as copy:
                shutil.copyfileobj(source, copy)
    removal.execute()
    return removal.expected_freed_size


def _cached(repository: str, file: str | None, revision: str | None) -> Download | None:
    """What another tool has downloaded, for a machine that is offline."""
    try:
        folder = Path(
            snapshot_download(
                repository, revision=revision, local_files_only=True, allow_patterns=[file or "config.json"]
            )
        )
        present = set(all_files(folder))
        paths = {name: folder / name for name in _choose(repository, file, present, folder.joinpath)}
        return Download(paths, folder.name, ours=False)
    except (OSError, ValueError, ModelError):
        return None


def _fetch(repository: str, commit: str | None, report: Report, name: str) -> Path:
    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options |= {"file": io.StringIO(), "disable": False, "name": None}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        def display(self, *_: Any, **__: Any) -> None:
            if self.total:
                report(Progress(f"Downloading {name}", int(self.n), int(self.total)))

    try:
        return Path(hf_hub_download(repository, name, revision=commit, tqdm_class=Bar))
    except Exception as error:
        raise _explain(repository, error) from error


def _explain(repository: str, error: Exception) -> ModelError:
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repository} is gated. Accept its terms on huggingface.co, then set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repository} has no such revision.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return ModelError(
            f"{repository} is neither a folder nor a model on Hugging Face. If it is private, set HF_TOKEN."
        )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return ModelError(f"{repository} is not a folder here, and could not be fetched from Hugging Face: {cause}")
