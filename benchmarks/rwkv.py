"""Output tokens a second on a generated RWKV-7 of 0.45B parameters, against the rwkv package: python -m benchmarks.rwkv

The package runs as RWKV-Runner runs it, one request after another, but is spared HTTP and sampling.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import load
from roundhouse.core.system import machine
from tests.rwkv_files import make_rwkv
from tests.servers import Server


class Package:
    def __init__(self, path: Path) -> None:
        os.environ.update(RWKV_V7_ON="1", RWKV_JIT_ON="1", RWKV_CUDA_ON="0")  # read at its import
        from rwkv.model import RWKV
        from rwkv.utils import PIPELINE

        self._model: Any = RWKV(str(path.with_suffix("")), "cpu fp32")
        self._encode = PIPELINE(self._model, "rwkv_vocab_v20230424").encode
        for _ in range(3):  # TorchScript optimises during the first calls
            self.rate(load.Workload(1, 1, 4, 4), 0)

    def rate(self, workload: load.Workload, seed: int) -> float:
        """Since requests wait for each other, the first two give the rate of all."""
        chats, began = load.chats(workload, seed)[:2], time.perf_counter()
        for [message] in chats:
            tokens, state = self._encode(f"User: {message['content']}\n\nAssistant:"), None
            for _ in range(workload.max_tokens):
                logits, state = self._model.forward(tokens, state)
                tokens = [int(logits.argmax())]
        return len(chats) * workload.max_tokens / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(machine.cores())
    with tempfile.TemporaryDirectory() as home:
        sizes = {"width": 1024, "layers": 24, "head": 64, "vocabulary": 65_536, "rank": 32}
        path = make_rwkv(Path(home, "model", "seven.pth"), 7, dtype=torch.bfloat16, **sizes)
        package = Package(path)
        with Server(Path(home), f"default={path}") as server:
            server.put("fp32", path, strategy="cpu fp32")
            for name in ("single", "crowd"):
                workload, ours, theirs = load.WORKLOADS[name], {"default": [], "fp32": []}, []
                for seed in range(options.rounds):
                    for model, rates in ours.items():
                        rates.append(load.rate(server.port, [model], workload, seed))
                    theirs.append(package.rate(workload, seed))
                for model, rates in ours.items():
                    ratios = load.spread(a / b for a, b in zip(rates, theirs, strict=True))
                    print(f"{name}, {model}: {median(rates):.1f} against {median(theirs):.1f}, {ratios}", flush=True)


if __name__ == "__main__":
    main()
