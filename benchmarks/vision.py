"""SmolVLM-256M against llama-server, both in 8 bits: a question about a new picture, and then another about it.

python -m benchmarks.vision [ROUNDS]
"""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import snapshot_download

from benchmarks import load
from tests.gguf_files import LLAMA_SERVER, convert_all
from tests.samples import data_uri, file_of, photo
from tests.servers import Server, free_port, wait_for

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_STRIP = (0, 130, 640, 290)  # four tiles and the whole; the peer takes minutes over all thirteen of the photograph


def ask(port: int, model: str, turn: int, question: str) -> tuple[float, int]:
    """The seconds to its first token, and the prompt's tokens."""
    picture = {
        "type": "image_url",
        "image_url": {"url": data_uri(file_of(photo().rotate(turn).crop(_STRIP), "JPEG"), "image/jpeg")},
    }
    began, chat = time.perf_counter(), [{"role": "user", "content": [picture, {"type": "text", "text": question}]}]
    *_, last = load.stream(port, model, chat, 1)
    return time.perf_counter() - began, last["usage"]["prompt_tokens"]


def is_up(port: int) -> bool:
    with suppress(OSError):
        return bool(urllib.request.urlopen(f"http://127.0.0.1:{port}/health"))
    return False


def mebibytes(*pids: int) -> int:
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids) // 2**20


def gaps_beside_a_picture(server: Server, turn: int) -> dict[str, Any]:
    with ThreadPoolExecutor(1) as pool:
        picture, times = pool.submit(ask, server.port, "own", turn, "What is this?"), []
        for _ in load.stream(server.port, "own", "Tell a story.", 4000):
            times.append(time.perf_counter())
            if picture.done():
                break
    gaps = sorted(b - a for a, b in pairwise(times))
    return {"picture_seconds": picture.result()[0], "median_gap": gaps[len(gaps) // 2], "longest_gap": gaps[-1]}


def main(folder: Path, rounds: int) -> None:
    source, model, projector = (
        snapshot_download(VLM, ignore_patterns=["*/*"]),
        folder / "m.gguf",
        folder / "mmproj.gguf",
    )
    convert_all([source, model, "--outtype", "q8_0"], [source, projector, "--outtype", "q8_0", "--mmproj"])
    command = [LLAMA_SERVER, "-m", model, "--mmproj", projector, "--port", port := free_port(), "-c", 8192, "-np", 1]
    (home := folder / "home").mkdir()
    with (
        Server(home, f"own={VLM}") as server,
        subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as peer,
    ):
        try:
            wait_for(lambda: is_up(port))
            found: dict[str, list[Any]] = {}
            for turn in range(rounds + 1):
                if turn == rounds:
                    print(
                        json.dumps(
                            {"mib": mebibytes(server.process.pid, *server.workers()), "peer": mebibytes(peer.pid)}
                        )
                    )
                    print(json.dumps(gaps_beside_a_picture(server, 90)))
                    server.put("file", model)
                for name, at in [("file", server.port)] if turn == rounds else [("own", server.port), ("peer", port)]:
                    answers = [ask(at, name, turn, each) for each in ("What is this?", "Which colour has it?")]
                    found.setdefault(name, []).append([round(answers[0][0], 3), round(answers[1][0], 3), answers[0][1]])
            print(json.dumps({"first, second, tokens": found}))
        finally:
            peer.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 3)
