"""Perplexity of each CPU strategy on real prose: python -m benchmarks.quality [SOURCE]"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.engine import Host
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system import machine
from roundhouse.generation.memory_plan import MemoryPlan
from roundhouse.generation.model_runner import ModelRunner
from roundhouse.runtime.batch import INITIAL, Chunk
from roundhouse.runtime.cache import BLOCK_SIZE
from roundhouse.store.database import Database
from roundhouse.store.files import blobs
from roundhouse.store.files.holds import Hold
from roundhouse.store.home import Home
from roundhouse.store.resolving import sources

WINDOW, STEP = 1024, 128


def prose() -> str:
    """The running text of Python's language reference, which ships with Python, without its grammar and code."""
    paragraphs = (each for name in sorted(topics) for each in topics[name].split("\n\n"))
    return "\n\n".join(
        dict.fromkeys(" ".join(each.split()) for each in paragraphs if each[:1].isalpha() and len(each) > 200)
    )


def perplexity(runner: ModelRunner, tokens: Sequence[int], unscored: int = WINDOW // 2) -> float:
    """Of each window past its first tokens. `llama-perplexity` scores the second half."""
    losses = []
    for first in range(0, len(tokens), WINDOW):
        window = tokens[first : first + WINDOW]
        for start in range(0, WINDOW, STEP):
            targets = window[start + 1 : start + STEP + 1]
            scored = len(targets) * (start >= unscored)
            part, source = window[start : start + len(targets)], None if start else INITIAL
            logits = runner.forward([Chunk(part, start, range(WINDOW // BLOCK_SIZE), scored, state_source=source)])
            if scored:
                logits = logits - logits.max(axis=1, keepdims=True)
                losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[range(scored), targets])
    return float(np.exp(np.concatenate(losses).mean(dtype=np.float64)))


def open_runner(source: str, strategy: str | None, kv_cache: int | None = None) -> ModelRunner:
    home = Home.find()
    files = sources.resolve(Hold(Database(home)), source, None, lambda _: None).files
    budget, cores = {"ram": machine.memory()}, machine.cores()
    host = Host(partial(blobs.locate, home), home.cache, budget, lambda _: None, lambda: cores, None, nullcontext)
    return ModelRunner(MemoryPlan(ModelSpec("text", files, strategy, kv_cache), host), host)


def of_strategy(source: str, strategy: str | None, windows: int) -> float:
    runner = open_runner(source, strategy)
    return perplexity(runner, Tokenizer(runner.plan.paths).encode(prose())[: windows * WINDOW])


def of_gguf(program: Path, gguf: Path, windows: int) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        print(prose(), file=text, flush=True)
        command = [
            program,
            "-m",
            gguf,
            "-f",
            text.name,
            "-c",
            WINDOW,
            "-b",
            WINDOW,
            "--chunks",
            windows,
            "-t",
            machine.cores(),
        ]
        report = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return float(re.search(r"Final estimate: PPL.* = ([\d.]+)", report.stdout + report.stderr)[1])


def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    for strategy in ("cpu fp32", "cpu fp32i8", "cpu fp32i4"):
        print(f"{strategy}: {of_strategy(source, strategy, 10):.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
