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

_NO_END = {"logit_bias": {"2": -100}}  # SmolLM2's end token: no answer stops early, so that token counts match


@dataclass(frozen=True)
class Contestant:
    name: str
    flags: str  # what was chosen for it, for the report
    command: Sequence[object]  # in which, as in `env`, PORT stands for its port
    ready: str = "/health"
    env: Mapping[str, str] = field(default_factory=dict)
    prepare: Sequence[object] = ()

    def run(self, *workloads: load.Workload, seed: int) -> list[dict[str, float]]:
        port = free_port()
        env = {name: value.replace("PORT", str(port)) for name, value in self.env.items()}
        with peers.serving([port if each == "PORT" else each for each in self.command], port, self.ready, env) as root:
            if self.prepare:
                subprocess.run(self.prepare, env=os.environ | env, check=True, capture_output=True)
            list(load.stream(port, "m", "Hello", 4))
            runs = [load.run(port, ["m"], each, seed, **_NO_END) for each in workloads]
            status = [Path(f"/proc/{each.pid}/status").read_text() for each in (root, *root.children(recursive=True))]
        peak = sum(int(size) for each in status for size in re.findall(r"VmHWM:\s+(\d+)", each)) / 1024
        return [
            {"rate": each.rate, "tokens": each.tokens, "gap": float(np.percentile(each.gaps, 99)), "memory": peak}
            for each in runs
        ]


def roundhouse(source: str, strategy: str | None, scratch: Path, *, speculates: bool) -> Contestant:
    model = {"source": str(Path(source).absolute()) if Path(source).exists() else source}
    model |= ({"strategy": strategy} if strategy else {}) | ({} if speculates else {"options": {"speculate": False}})
    (config := scratch / "roundhouse.toml").write_text(tomli_w.dumps({"models": {"m": model}}))
    return Contestant("Roundhouse", strategy or "", [*COMMAND, "serve", "--config", config, "--port", "PORT"], "/ready")


def _context(workload: load.Workload) -> int:
    """For one request: no more than it needs, since the peers take all of it at once."""
    return -(-(int(1.3 * (workload.words + workload.shared)) + 70 + workload.max_tokens) // 256) * 256


def llama_server(folder: Path, gguf: Path, workload: load.Workload, settings: Mapping[str, Any]) -> Contestant:
    flags = [str(word) for each in {"-t": machine.cores(), **settings}.items() for word in each]
    flags += ["-c", str(settings["-np"] * _context(workload))]
    command = [folder / "llama-server", "-m", gguf, "--port", "PORT", *flags]
    return Contestant(f"llama-server {gguf.stem.rpartition('-')[2]}", " ".join(flags), command)


def llama_choices(workload: load.Workload, *, speculates: bool) -> Iterator[dict[str, Any]]:
    """Changes to its settings. Each is kept if it beats the best so far."""
    yield {"-np": workload.clients, "-fa": "on"}
    if workload.shared:  # a slot that has read the prefix keeps it, but every other slot must read it too
        yield from ({"-np": slots} for slots in (1, 2))
    yield {"-fa": "off"}
    if speculates and workload.max_tokens > 16:
        yield {"--spec-type": "ngram-simple"}
    if speculates and workload.clients == 1 and workload.max_tokens > 16:
        yield {"--spec-type": "ngram-simple", "--spec-ngram-simple-size-n": 3, "--spec-ngram-simple-size-m": 16}


def ollama(program: Path, gguf: Path, workload: load.Workload, slots: int, scratch: Path) -> Contestant:
    (scratch / "Modelfile").write_text(f"FROM {gguf.absolute()}\nPARAMETER num_thread {machine.cores()}\n")
    chosen = {"OLLAMA_NUM_PARALLEL": str(slots), "OLLAMA_CONTEXT_LENGTH": str(_context(workload))}
    env = chosen | {"OLLAMA_HOST": "127.0.0.1:PORT", "OLLAMA_MODELS": str(scratch / "ollama"), "OLLAMA_NO_CLOUD": "1"}
    flags, create = " ".join(map("=".join, chosen.items())), [program, "create", "m", "-f", scratch / "Modelfile"]
    return Contestant(f"Ollama {gguf.stem.rpartition('-')[2]}", flags, [program, "serve"], "/", env, create)


def vllm(python: Path, source: str) -> Contestant:
    """In float32, since without AVX-512 its bfloat16 is several times slower."""
    flags = ["--dtype", "float32", "--max-model-len", "4096", "--enforce-eager"]
    address = ["--served-model-name", "m", "--host", "127.0.0.1", "--port", "PORT"]
    env = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": f"0-{machine.cores() - 1}", "DO_NOT_TRACK": "1"}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", source, *address, *flags]
    return Contestant("vLLM", " ".join(flags), command, env=env)
