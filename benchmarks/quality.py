"""Perplexity of each CPU strategy on real prose: python -m benchmarks.quality [SOURCE]"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pydoc_data.topics import topics

import numpy as np

from roundhouse.core import machine
from roundhouse.core.engine import Host
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.text.batch import PAGE, Chunk
from roundhouse.engines.text.layout import Layout
from roundhouse.engines.text.runner import Runner
from roundhouse.engines.text.tokenizer import Tokenizer
from roundhouse.store import blobs, sources
from roundhouse.store.database import Database
from roundhouse.store.home import Home

WINDOW, STEP = 1024, 128


def prose() -> str:
    """The running text of Python's language reference, which ships with Python, without its grammar and code."""
    paragraphs = (each for name in sorted(topics) for each in topics[name].split("\n\n"))
    return "\n\n".join(
        dict.fromkeys(" ".join(each.split()) for each in paragraphs if each[:1].isalpha() and len(each) > 200)
    )


def perplexity(runner: Runner, tokens: Sequence[int]) -> float:
    losses = []
    for first in range(0, len(tokens), WINDOW):
        window = tokens[first : first + WINDOW]
        for start in range(0, len(window) - 1, STEP):
            targets = window[start + 1 : start + STEP + 1]
            logits = runner.forward(
                [Chunk(window[start : start + len(targets)], start, range(WINDOW // PAGE), len(targets))]
            )
            logits = logits - logits.max(axis=1, keepdims=True)
            losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[range(len(targets)), targets])
    return float(np.exp(np.concatenate(losses).mean(dtype=np.float64)))


def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    home = Home.find()
    files = sources.resolve(Database(home), source, None, lambda _: None).files
    budget, cores = {"ram": machine.memory()}, machine.cores()
    host = Host(partial(blobs.locate, home), home.cache, budget, lambda _: None, lambda: cores, None, nullcontext)
    tokens = Tokenizer(host.locate(files)).encode(prose())[: 10 * WINDOW]
    for strategy in ("cpu fp32", "cpu fp32i8"):
        runner = Runner(Layout(ModelSpec("text", files, strategy), host), host)
        print(f"{strategy}: perplexity {perplexity(runner, tokens):.4f} on {len(tokens)} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
