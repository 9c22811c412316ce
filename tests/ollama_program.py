"""The real `ollama`, with a home of its own."""

import os
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from tests.servers import free_port, wait_for

OLLAMA = shutil.which("ollama", path=Path(sys.prefix, "ollama", "bin")) or shutil.which("ollama")
needs_ollama = pytest.mark.skipif(not OLLAMA, reason="ollama is not installed")


def theirs(port, folder, *arguments):
    env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(folder)}
    result = subprocess.run(
        [OLLAMA, *arguments], env=env, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def create_in_ollama(folder, modelfiles, *flags):
    port = free_port()
    env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}

    def answers():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}"):
            return True

    with subprocess.Popen([OLLAMA, "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(answers)
            for name, text in modelfiles.items():
                (folder / "Modelfile").write_text(text)
                theirs(port, folder, "create", name, *flags)
        finally:
            process.terminate()
