"""The packages that users' code asks for: installed by uv, once for each resolved list, in front of the server's."""

import contextlib
import hashlib
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from roundhouse.core import limits
from roundhouse.core.engine import Report
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Progress
from roundhouse.core.system.files import make_folder, new_folder

LOCK = ".requirements.lock"  # the resolved list, among a version's files


def of_version(folder: Path, cache: Path, report: Report, beside: Path | None = None) -> Path | None:
    return installed(folder / LOCK, cache, beside or folder, report) if (folder / LOCK).is_file() else None


def installed(lock: Path, cache: Path, beside: Path, report: Report) -> Path:
    """The folder of these packages, which goes when no version has the list. Its paths are relative to `beside`."""
    listed = lock.read_bytes()
    home = cache / "derived" / hashlib.sha256(listed).hexdigest()
    packages = home / f"packages-{sys.implementation.cache_tag}-{sysconfig.get_platform()}"
    if packages.is_dir():
        return packages
    total = max(1, len(re.findall(rb"(?m)^[^-\s]", listed)))

    def tell(output: str) -> None:
        """uv tells only of large downloads, and of builds."""
        done = len(re.findall(r"(?m)^ *(?:Downloaded|Built) ", output))
        report(Progress("Installing its packages", min(done, total - 1), total))

    make_folder(home)
    with _alone(home / "packages.lock", lambda: tell("")):
        if not packages.is_dir():
            with new_folder(packages) as draft:
                downloads = draft / ".downloads"  # not uv's own cache, which nothing would prune
                arguments = ["install", "--no-deps", "-r", "-", "--target", str(draft), "--cache-dir", str(downloads)]
                with lock.open("rb") as given:  # of a file, uv would read paths as relative to that
                    uv(arguments, beside, tell, "installed", given)
                shutil.rmtree(downloads)
    report(Progress("Installing its packages", total, total))
    return packages


def activate(packages: Path | None) -> None:
    """From now on, what is there is imported from there, even if this process has the server's version already."""
    if packages is None or str(packages) in sys.path:
        return
    before = list(sys.path)
    site.addsitedir(str(packages))
    sys.path[:] = [each for each in sys.path if each not in before] + before
    os.environ["PATH"] = os.pathsep.join([str(packages / "bin"), os.environ.get("PATH", "")])
    theirs = {path.name.partition(".")[0] for path in packages.iterdir()} - {"roundhouse", *sys.stdlib_module_names}
    for name in [name for name in sys.modules if name.partition(".")[0] in theirs]:
        del sys.modules[name]


def uv(
    arguments: list[str], folder: Path, tell: Callable[[str], None], done: str, given: BinaryIO | None = None
) -> None:
    """Run `uv pip`. `tell` is given all of its output so far, several times a second, and may raise to end it."""
    from uv import find_uv_bin

    command = [find_uv_bin(), "pip", *arguments, "--python", sys.executable, "--color", "never"]
    give_up = time.monotonic() + limits.INSTALL_SECONDS
    with tempfile.TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("wb") as output:
        process = subprocess.Popen(
            command, cwd=folder, stdin=given or subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=output
        )
        try:
            while process.returncode is None:
                tell(log.read_text("utf-8", "replace"))
                if time.monotonic() > give_up:
                    raise ModelError(f"Its packages were not {done} within {limits.INSTALL_SECONDS} seconds.")
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
        finally:
            process.kill()
            process.wait()
        if process.returncode:
            raise ModelError(
                f"Its packages cannot be {done}. {' '.join(log.read_text('utf-8', 'replace').split())[-1500:]}"
            )


@contextlib.contextmanager
def _alone(path: Path, waiting: Callable[[], None]) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            waiting()
    try:
        yield
    finally:
        lock.release()
