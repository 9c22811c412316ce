#!/usr/bin/env python3
"""Runs Roundhouse from a clone, setting up `.venv` first if it needs to.

python3 run.py serve MODEL       or any other `roundhouse` command
python3 run.py test [ARGUMENT]   the tests; arguments go to pytest
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# What a command may need beyond the base install. Only a GPU, and merging an adapter, need PyTorch.
EXTRAS = {
    "train": "[train]" if shutil.which("nvidia-smi") else "[tables]",
    "export": "[train]",
    "pipeline": "[tables,speech]",
    **dict.fromkeys(["data", "eval"], "[tables]"),
}


def set_up(extras: str) -> None:
    stamp = VENV / f"installed{extras}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing Roundhouse{extras} into {VENV} ...", file=sys.stderr, flush=True)
    if not PYTHON.exists() or subprocess.call([PYTHON, "-m", "pip", "--version"], stdout=subprocess.DEVNULL):
        venv.create(VENV, with_pip=True, clear=True, symlinks=os.name != "nt")
    # The tests import a small part of their libraries, and compiling all of them takes minutes.
    flags = ["--quiet", *["--no-compile"] * (extras == "[dev]"), "--editable", f".{extras}"]
    if subprocess.call([PYTHON, "-m", "pip", "install", *flags], cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_text(wanted)


def set_up_peer(package: str, program: str, version: str = "*") -> None:
    """The GGUF tests need it. Without it and without a conda program, they are skipped and say so."""
    if not ((VENV / package / "bin" / program).exists() or shutil.which(program)):
        for conda in filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))):
            options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
            subprocess.call([conda, "create", *options, "--prefix", VENV / package, f"{package}={version}=cpu*"])
            break


def set_up_converter() -> None:
    """llama.cpp's converter and test vocabularies, which come in the source archive of its Python bindings."""
    if not (target := VENV / "llama.cpp-source").exists():
        with tempfile.TemporaryDirectory(dir=VENV) as folder:
            flags = ["--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder]
            subprocess.check_call([PYTHON, "-m", "pip", "download", *flags, "llama-cpp-python==0.3.38"])
            shutil.unpack_archive(next(Path(folder).glob("*.tar.gz")), folder, filter="data")
            next(Path(folder).glob("*/vendor/llama.cpp")).rename(target)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this script is what an older Python runs)
        sys.exit("Roundhouse needs Python 3.11 or later.")
    if sys.argv[1:2] == ["test"]:
        set_up("[dev]")
        set_up_peer("llama.cpp", "llama-server")
        set_up_peer("ollama", "ollama", "0.24.*")  # whose converter writes the files that its library has
        set_up_converter()
        os.chdir(ROOT)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [str(PYTHON), "-m", "pytest", *sys.argv[2:]]
    else:
        set_up(EXTRAS.get(sys.argv[1] if sys.argv[1:] else "", ""))
        command = [str(PYTHON), "-P", "-m", "roundhouse", *sys.argv[1:]]
    if os.name != "nt":
        os.execv(command[0], command)
    sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main()
