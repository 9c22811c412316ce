"""Downloads from Hugging Face, into its usual cache, which other tools share."""

import io
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    hf_hub_download,
    scan_cache_dir,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from roundhouse.core.engine import Report
from roundhouse.core.errors import DiskFull, ModelError, RoundhouseError, is_full
from roundhouse.core.events import Progress
from roundhouse.core.formats.diffusion import INDEX
from roundhouse.core.system.files import replacing
from roundhouse.store.database import Database
from roundhouse.store.files import blobs
from roundhouse.store.files.holds import Hold
from roundhouse.store.resolving.kinds import engine_for
from roundhouse.store.resolving.model_files import (
    WEIGHTS,
    all_files,
    chosen_files,
    diffusion_configs,
)


def pull(
    hold: Hold, repository: str, file: str | None, revision: str | None, report: Report
) -> tuple[dict[str, str], str]:
    """Store a repository's model, or the `file` that a path or a tag names. Gives the files and their commit."""
    with _lock(hold.database, _folder_name(repository)):
        paths, commit = _download(hold.database, repository, file, revision, report)
        files = {}
        for name, path in paths.items():
            digest = blobs.add_from_hub(hold, path, report) or blobs.add_from_hub(
                hold, _fetch(repository, commit, report, name, again=True), report
            )
            if not digest:
                raise ModelError(f"{name} of {repository} was downloaded, but does not have its SHA-256.")
            files[name] = digest
            hold.database.query("UPDATE downloads SET digest = ? WHERE path = ?", digest, os.path.abspath(path))
        return files, commit


def _download(
    database: Database, repository: str, file: str | None, revision: str | None, report: Report
) -> tuple[dict[str, Path], str]:
    try:
        info = HfApi().model_info(repository, revision=revision, timeout=60)
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        if isinstance(error, errors.RevisionNotFoundError) or not (cached := _cached(repository, file, revision)):
            raise _explain(repository, error) from error
        return cached

    def is_there(name: str) -> bool:
        return isinstance(try_to_load_from_cache(repository, name, revision=info.sha), str)

    def fetch(name: str) -> Path:
        was_there = is_there(name)
        path = _fetch(repository, info.sha, report, name)
        if not was_there:
            database.query("REPLACE INTO downloads VALUES (?, NULL)", os.path.abspath(path))
        return path

    names = chosen_files(repository, file, {sibling.rfilename for sibling in info.siblings or ()}, fetch)
    awaited = any(name.endswith((".safetensors", ".gguf")) and not is_there(name) for name in names)
    is_text = awaited and (
        names[0].endswith(".gguf") or ("config.json" in names and engine_for(repository, names, fetch) == "text")
    )
    with _compiling(database.home.cache) if is_text else nullcontext():
        paths = {name: fetch(name) for name in names}
    _note_revision(repository, revision or "main", info.sha or "")
    return paths, info.sha or ""


def _note_revision(repository: str, revision: str, commit: str) -> None:
    """Offline, libraries look for this, which a download by its commit leaves out."""
    folder = Path(constants.HF_HUB_CACHE, _folder_name(repository))
    if revision != commit and ".." not in revision and (folder / "snapshots" / commit).is_dir():
        with suppress(OSError), replacing(folder / "refs" / revision.lstrip("/")) as file:  # it may be read-only
            file.write(commit.encode())


def _folder_name(repository: str) -> str:
    return repo_folder_name(repo_id=repository, repo_type="model")


@contextmanager
def _compiling(cache: Path) -> Iterator[None]:
    """Kernels that are not done by the end are left to the model's load, which also reports any failure."""
    command, quiet = (
        [sys.executable, "-P", "-m", "roundhouse.runtime.cpu.compile_ahead", str(cache)],
        subprocess.DEVNULL,
    )
    with subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet) as process:
        try:
            yield
        finally:
            process.kill()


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


def forget(database: Database, is_needless: Callable[[str | None], bool]) -> int:
    """Remove the needless files that Roundhouse downloaded, and no others. Returns the bytes freed."""
    by_repository: dict[Path, list[str]] = {}
    for (stored,) in database.query("SELECT path FROM downloads"):
        path = Path(os.path.abspath(constants.HF_HUB_CACHE), stored)
        folder = next(each for each in path.parents if each.name.startswith("models--"))
        by_repository.setdefault(folder, []).append(stored)
    freed = 0
    for folder, paths in by_repository.items():
        with ExitStack() as stack:
            try:
                stack.enter_context(_lock(database, folder.name).acquire(blocking=False))
            except Timeout:  # it is being pulled
                continue
            digests = dict(database.query("SELECT path, digest FROM downloads"))
            if needless := [path for path in paths if path in digests and is_needless(digests[path])]:
                freed += _delete(folder, {folder.parent / path for path in needless})
            for stored in needless:
                database.query("DELETE FROM downloads WHERE path = ?", stored)
    return freed


def _delete(repository: Path, paths: set[Path]) -> int:
    if not repository.is_dir():
        return 0
    cache = scan_cache_dir(repository.parent)
    paths = {path.parent.resolve() / path.name for path in paths}  # as the scan spells them
    files = (file for each in cache.repos for revision in each.revisions for file in revision.files)
    removal = cache.delete_files(*(file for file in files if file.file_path in paths))
    removal.execute()
    for reference in [each for each in repository.glob("refs/**/*") if each.is_file()]:
        if not any(each.is_file() for each in (repository / "snapshots" / reference.read_text()).rglob("*")):
            reference.unlink()
    if not any(path.is_file() or path.is_symlink() for path in repository.rglob("*")):
        for folder, _, _ in os.walk(repository, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)
    return removal.expected_freed_size


def _lock(database: Database, repository: str) -> BaseFileLock:
    """Keeps `forget` from a repository's files between their download and their link."""
    return FileLock(database.home.path / "run" / f"{repository}.lock")


def _cached(repository: str, file: str | None, revision: str | None) -> tuple[dict[str, Path], str] | None:
    """What another tool has downloaded, for a machine that is offline."""
    try:
        wanted = [file if file and file.endswith(WEIGHTS) else "config.json"]
        folder = Path(snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=wanted))
        present = set(all_files(folder))
        paths = {name: folder / name for name in chosen_files(repository, file, present, folder.joinpath)}
        return paths, folder.name
    except (OSError, ValueError, ModelError):
        return None


def _fetch(repository: str, commit: str | None, report: Report, name: str, *, again: bool = False) -> Path:
    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options |= {"file": io.StringIO(), "disable": False, "name": None}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        def display(self, *_: Any, **__: Any) -> None:
            if self.total:
                report(Progress(f"Downloading {name}", int(self.n), int(self.total)))

    try:
        return Path(hf_hub_download(repository, name, revision=commit, tqdm_class=Bar, force_download=again))
    except Exception as error:
        raise _explain(repository, error) from error


def _explain(repository: str, error: Exception) -> RoundhouseError:
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repository} is gated. Accept its terms on huggingface.co, then set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repository} has no such revision.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return ModelError(
            f"{repository} is neither a folder nor a model on Hugging Face. If it is private, set HF_TOKEN."
        )
    if is_full(error):
        return DiskFull.under(constants.HF_HUB_CACHE)
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return ModelError(f"{repository} is not a folder here, and could not be fetched from Hugging Face: {cause}")
