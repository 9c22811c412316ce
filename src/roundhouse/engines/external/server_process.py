"""A server that this worker starts on loopback. Neither outlives the other."""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from roundhouse.core.engine import Report
from roundhouse.core.errors import ModelError, Unavailable
from roundhouse.core.events import Progress
from roundhouse.core.system import machine
from roundhouse.core.system.supervise import keeping
from roundhouse.engines.external.upstream import Upstream

_START_SECONDS = 1800


class Managed:
    def __init__(self, command: Sequence[str], key: str | None, environment: Mapping[str, str], *, quiet: bool) -> None:
        """`{port}` in the command stands for the port that it must listen on."""
        if not shutil.which(command[0]):
            raise ModelError(f"The program {command[0]!r} is not installed, or not on the server's PATH.")
        port = machine.free_port()
        self._name, self._quiet, self._ready = os.path.basename(command[0]), quiet, False
        self._last: deque[str] = deque(maxlen=30)
        self._process = subprocess.Popen(
            keeping([word.replace("{port}", str(port)) for word in command]),
            env={**os.environ, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        self.upstream = Upstream(f"http://127.0.0.1:{port}/v1", key, local=True)

    def wait(self, report: Report) -> list[dict[str, Any]]:
        """Its models, once it serves them."""
        began = time.monotonic()
        while self._watcher.is_alive():
            if (waited := time.monotonic() - began) > _START_SECONDS:
                raise ModelError(f"{self._name} did not answer within {_START_SECONDS} seconds.")
            report(Progress(f"Starting {self._name}", int(waited) + 1, _START_SECONDS))
            try:
                models = self.upstream.models()
            except Unavailable:
                time.sleep(0.05)
            else:
                self._ready = True
                return models
        errors = [line for line in self._last if "error" in line.lower()][:3] or list(self._last)[-3:]
        raise ModelError(f"{self._name} ended with status {self._process.returncode}: {' '.join(errors):.600}")

    def _watch(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            self._last.append(text := line.decode(errors="replace").strip())
            if not self._quiet:
                print(text, file=sys.stderr, flush=True)
        status = self._process.wait()
        if self._ready:  # the pool restarts a worker that has ended
            asserts = [line for line in self._last if "GGML_ASSERT" in line]  # its other lines may quote a request
            print(f"{self._name} ended with status {status}.", *asserts, file=sys.stderr, flush=True)
            os._exit(status or 1)
