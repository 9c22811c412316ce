"""Sentences a second for 32 clients, against Infinity and against sentence-transformers behind LitServe.

python -m benchmarks.embeddings --infinity PROGRAM --litserve PYTHON
"""

import argparse
import asyncio
import json
import re
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from benchmarks import peers
from tests.samples import MINI, sentences
from tests.servers import Server, free_port

CLIENTS = 32


async def embed_all(port: int, model: str, texts: list[str], size: int) -> tuple[float, np.ndarray]:
    """The client shares the cores, so it does little: answers are parsed only afterwards."""
    starts, answers = iter(range(0, len(texts), size)), {}

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for start in starts:
            # The peers cut a long text without being asked.
            body = json.dumps({"model": model, "input": texts[start : start + size], "truncate": True}).encode()
            head = "POST /v1/embeddings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            header = await reader.readuntil(b"\r\n\r\n")
            answers[start] = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", header)[1]))
            assert header.startswith(b"HTTP/1.1 200"), (header, answers[start])
        writer.close()

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    rate = len(texts) / (time.perf_counter() - began)
    return rate, np.array(
        [each["embedding"] for _, text in sorted(answers.items()) for each in json.loads(text)["data"]]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--infinity", help="its infinity_emb program")
    parser.add_argument("--litserve", help="a Python that has litserve and sentence-transformers")
    parser.add_argument("--rounds", type=int, default=3)
    options, texts = parser.parse_args(), sentences(1024)
    expected = SentenceTransformer(MINI).encode(texts, batch_size=8)
    with ExitStack() as stack:
        server = stack.enter_context(Server(Path(stack.enter_context(tempfile.TemporaryDirectory())), f"fp32={MINI}"))
        server.put("fp32i8", MINI, strategy="cpu fp32i8")
        targets = {f"Roundhouse {name}": (server.port, name) for name in ("fp32", "fp32i8")}

        def start(name: str, *command: object) -> None:
            targets[name] = port, _ = free_port(), "m"
            stack.enter_context(peers.serving([*command, port], port, "/health", {"DO_NOT_TRACK": "1"}))

        if options.infinity:
            common = [
                "v2",
                "--served-model-name",
                "m",
                "--host",
                "127.0.0.1",
                "--url-prefix",
                "/v1",
                "--no-model-warmup",
            ]
            common += ["--log-level", "warning", "--batch-size", 8]
            start("Infinity, torch", options.infinity, *common, "--model-id", MINI, "--port")
            folder = stack.enter_context(tempfile.TemporaryDirectory())  # it finds one only in its working folder
            for name in ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"):
                shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), Path(folder, Path(name).name))
            onnx = [
                "--engine",
                "optimum",
                "--onnx-do-not-prefer-quantized",
                "--pooling-method",
                "mean",
                "--model-id",
                ".",
            ]
            start("Infinity, ONNX", "env", "-C", folder, options.infinity, *common, *onnx, "--port")
        if options.litserve:
            start("LitServe", options.litserve, Path(__file__).with_name("litserve_embedder.py"), MINI)
        for size in (1, 16):
            rates, cosines = {name: [] for name in targets}, {}
            for target in targets.values():
                asyncio.run(embed_all(*target, texts[:64], size))
            for _ in range(options.rounds):
                for name, target in targets.items():
                    rate, vectors = asyncio.run(embed_all(*target, texts, size))
                    rates[name].append(rate)
                    cosines[name] = ((vectors * expected).sum(1) / np.linalg.norm(vectors, axis=1)).min()
            best = max((median(each) for name, each in rates.items() if "Roundhouse" not in name), default=np.nan)
            for name, each in rates.items():
                print(
                    f"{size} to a request, {name}: {median(each):.0f} ({min(each):.0f} to {max(each):.0f}), "
                    f"{median(each) / best:.2f} of the best peer, lowest cosine {cosines[name]:.6f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
