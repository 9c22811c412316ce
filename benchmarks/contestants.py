"""The chat servers that `speed.py` compares, each started afresh for one run."""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from benchmarks import load, peers
from roundhouse.core.system import machine
from tests.servers import COMMAND, free_port

MAINLINE, FORK = "llama.cpp", "ik_llama.cpp"


@dataclass(frozen=True)
class Contestant:
    name: str
    flags: str  # what was chosen for it, for the report
    command: Sequence[object]  # in which, as in `env`, PORT stands for its port
    ready: str = "/health"
    env: Mapping[str, str] = field(default_factory=dict)
    prepare: Sequence[object] = ()

    def run(self, workload: load.Workload, seed: int, at_least: float = 0) -> dict[str, float]:
        """With `at_least`, it goes on with new prompts for so many seconds, and the best run counts."""
        port = free_port()
        env = {name: value.replace("PORT", str(port)) for name, value in self.env.items()}
        with peers.serving([port if each == "PORT" else each for each in self.command], port, self.ready, env) as root:
            if self.prepare:
                subprocess.run(self.prepare, env=os.environ | env, check=True, capture_output=True)
            list(load.stream(port, "m", "Hello", 4))
            runs = [load.run(port, ["m"], workload, seed)]
            while sum(each.seconds for each in runs) < at_least:
                runs.append(load.run(port, ["m"], workload, seed - len(runs)))
            status = [Path(f"/proc/{each.pid}/status").read_text() for each in (root, *root.children(recursive=True))]
        peak = sum(int(size) for each in status for size in re.findall(r"VmHWM:\s+(\d+)", each)) / 1024
        run = max(runs, key=lambda each: each.rate)
        counts = {"tokens": run.tokens, "prompt": run.prompt_tokens, "cached": run.cached_tokens}
        return {"rate": run.rate, **counts, "gap": float(np.percentile(run.gaps or [0], 99)), "memory": peak}


def roundhouse(source: str, strategy: str | None, scratch: Path, *, speculates: bool) -> Contestant:
    model = {"source": str(Path(source).absolute()) if Path(source).exists() else source}
    model |= ({"strategy": strategy} if strategy else {}) | ({} if speculates else {"options": {"speculate": False}})
    (config := scratch / "roundhouse.toml").write_text(tomli_w.dumps({"models": {"m": model}}))
    return Contestant("Roundhouse", strategy or "", [*COMMAND, "serve", "--config", config, "--port", "PORT"], "/ready")


def _context(workload: load.Workload) -> int:
    """For one request: no more than it needs, since the peers take all of it at once."""
    turns = workload.requests if workload.tools else 1
    words = workload.shared + 80 * workload.tools + turns * (workload.words + 20)
    return -(-(int(1.3 * words) + 70 + turns * workload.max_tokens) // 256) * 256


def llama_server(
    name: str, folder: Path, gguf: Path, workload: load.Workload, settings: Mapping[str, Any]
) -> Contestant:
    flags = [str(word) for each in {"-t": machine.cores(), **settings}.items() for word in each if word != ""]
    flags += ["-c", str(settings["-np"] * _context(workload))]
    command = [folder / "llama-server", "-m", gguf, "--port", "PORT", "--jinja", *flags]
    return Contestant(name, " ".join([gguf.stem.rpartition("-")[2], *flags]), command)


def llama_choices(name: str, workload: load.Workload, *, speculates: bool) -> Iterator[dict[str, Any]]:
    """Changes to its settings. Each is kept if it beats the best so far."""
    yield {"-np": workload.clients, "-fa": "on"} | ({"-rtr": ""} if name == FORK else {})
    if workload.shared and workload.clients > 1:  # a slot that has read the prefix keeps it, but no other has it
        yield from ({"-np": slots} for slots in (1, 2))
    if name == MAINLINE:
        yield from ({"-fa": "off"}, {"--no-repack": ""})
    elif workload.words > 1000:  # the fork then multiplies queries and keys as integers
        yield from ({"-ctk": "q8_0"}, {"-ctk": "q8_0", "-ctv": "q8_0"})
    if speculates and workload.clients == 1 and workload.max_tokens > 32:
        yield {"--spec-type": "ngram-simple"}
        if name == MAINLINE:
            yield {"--spec-type": "ngram-simple", "--spec-ngram-simple-size-n": 3, "--spec-ngram-simple-size-m": 16}
        else:
            yield {"--spec-type": "ngram-simple:n_max=16,ngram_size_n=3,ngram_size_m=16"}


def ollama(program: Path, gguf: Path, workload: load.Workload, scratch: Path) -> Contestant:
    (scratch / "Modelfile").write_text(f"FROM {gguf.absolute()}\nPARAMETER num_thread {machine.cores()}\n")
    chosen = {"OLLAMA_NUM_PARALLEL": str(workload.clients), "OLLAMA_CONTEXT_LENGTH": str(_context(workload))}
    env = chosen | {"OLLAMA_HOST": "127.0.0.1:PORT", "OLLAMA_MODELS": str(scratch / "ollama"), "OLLAMA_NO_CLOUD": "1"}
    flags, create = " ".join(map("=".join, chosen.items())), [program, "create", "m", "-f", scratch / "Modelfile"]
    return Contestant("Ollama", flags, [program, "serve"], "/", env, create)


def vllm(python: Path, source: str) -> Contestant:
    """In float32, since without AVX-512 its bfloat16 is several times slower."""
    flags = ["--dtype", "float32", "--max-model-len", "8192", "--enforce-eager"]
    address = ["--served-model-name", "m", "--host", "127.0.0.1", "--port", "PORT"]
    env = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": f"0-{machine.cores() - 1}", "DO_NOT_TRACK": "1"}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", source, *address, *flags]
    return Contestant("vLLM", " ".join(flags), command, env=env)
