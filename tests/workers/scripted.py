"""An engine that does what its prompt says. Workers find it through an entry point, like any other."""

import asyncio
import itertools
import os
import sys
import threading
from types import SimpleNamespace

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.events import Delta, Footprint, ModelInfo, Progress


def illegal_access(_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


class Scripted:
    footprint = Footprint({"ram": 1})
    info = ModelInfo("scripted", "", "", 0, False)

    def __init__(self, spec, host):
        self.host, self.produced, self.closed = host, 0, 0

    def load(self):
        self.host.report(Progress("Warming", 1, 1))
        return self

    def stick(self):
        with self.host.working():
            threading.Event().wait()

    async def run(self, request):
        print("stray output must not reach the pipe", flush=True)
        match request.prompts[0]:
            case "count":
                try:
                    for self.produced in itertools.count():
                        yield Delta(0, str(self.produced))
                finally:
                    self.closed += 1
            case "report":
                yield Delta(0, f"{self.produced} {self.closed} {self.host.threads()}")
            case "forward":
                async for event in self.host.call("other", request):
                    yield event
            case "refuse":
                raise InvalidRequest("No.", "prompt")
            case "break":
                raise KeyError("/secret/path")
            case "break the GPU":
                cuda = SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 1, memory_reserved=lambda _: 1)
                cuda.synchronize, sys.modules["torch"] = illegal_access, SimpleNamespace(cuda=cuda)
                illegal_access(0)
            case "exit":
                os._exit(3)
            case "stick":
                threading.Thread(target=self.stick, daemon=True).start()
                await asyncio.Event().wait()
