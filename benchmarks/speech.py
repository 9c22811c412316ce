"""Whisper against faster-whisper, in 8 bits, greedy and in English. A Piper voice reads Python's own documentation.

python -m benchmarks.speech [MODEL [MINUTES [BATCH_SIZE ...]]]
"""

import difflib
import io
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ctranslate2
import faster_whisper
import numpy as np
import psutil
from huggingface_hub import snapshot_download

from tests.api.test_speech import recording, samples_of, say
from tests.samples import VOICE, sentences
from tests.servers import Server

CORES, CLIENTS = 2, 16


def words_of(text: str) -> list[str]:
    return re.findall(r"[a-z0-9']+", text.lower())


def error_rate(said: str, heard: str) -> float:
    expected, found = words_of(said), words_of(heard)
    row = list(range(len(found) + 1))
    for word in expected:
        above, row = row, [row[0] + 1]
        for index, other in enumerate(found):
            row.append(min(row[-1] + 1, above[index + 1] + 1, above[index] + (word != other)))
    return round(100 * row[-1] / len(expected), 2)


def timed(name: str, said: str, work: Callable[[], str]) -> None:
    began, heard = time.perf_counter(), work()
    print(json.dumps({name: round(time.perf_counter() - began, 1), "word_errors": error_rate(said, heard)}), flush=True)


def main(server: Server, model: str = "openai/whisper-small", minutes: str = "10", *sizes: str) -> None:
    texts, clips = list[str](), list[Any]()
    prose = (each for each in sentences(900) if re.fullmatch(r"[A-Za-z ,.']{30,140}", each))
    while sum(map(len, clips)) < float(minutes) * 60 * 16_000:
        texts.append(next(prose))
        clips.append(np.pad(samples_of(say(server, texts[-1])), (0, 8000)))
    whole, files = recording(np.concatenate(clips)), list(map(recording, clips[:CLIENTS]))
    source = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    converter = ctranslate2.converters.TransformersConverter(source, copy_files=["tokenizer.json"])
    folder = converter.convert(str(server.home / "peer"), quantization="int8")
    peer = faster_whisper.WhisperModel(folder, compute_type="int8", cpu_threads=CORES)
    batched, settings = faster_whisper.BatchedInferencePipeline(peer), {"language": "en", "beam_size": 1}
    server.put("ears", model)

    def own(data: bytes, **more: Any) -> Any:
        return server.client.audio.transcriptions.create(model="ears", file=data, language="en", timeout=900, **more)

    def other(by: Any, data: bytes, **more: Any) -> str:
        return "".join(
            each.text for each in by.transcribe(io.BytesIO(data), **settings, without_timestamps=True, **more)[0]
        )

    own(files[0]), other(peer, files[0])
    timed("long, own", " ".join(texts), lambda: own(whole).text)
    for size in sizes or ("4", "8", "16"):
        timed(
            f"long, batches of {size}", " ".join(texts), lambda size=size: other(batched, whole, batch_size=int(size))
        )
    side_by_side = faster_whisper.WhisperModel(folder, compute_type="int8", cpu_threads=1, num_workers=CORES)
    with ThreadPoolExecutor(CLIENTS) as pool:
        for name, hear in {
            "clips, own": lambda data: own(data).text,
            "clips, one worker": lambda data: other(peer, data),
            "clips, a worker for each core": lambda data: other(side_by_side, data),
        }.items():
            timed(name, " ".join(texts[:CLIENTS]), lambda hear=hear: " ".join(pool.map(hear, files)))
    memory = psutil.Process((shown := server.model("ears"))["pids"][0]).memory_info()
    print(json.dumps({"MiB": (memory.rss - memory.shared) >> 20, "charged": shown["memory"]["ram"] >> 20}))
    minute = recording(np.concatenate(clips)[: 60 * 16_000])
    ours = own(minute, response_format="verbose_json", timestamp_granularities=["word"]).words
    theirs = [
        word
        for each in batched.transcribe(io.BytesIO(minute), **settings, word_timestamps=True)[0]
        for word in each.words
    ]
    same = difflib.SequenceMatcher(None, *([each.word.strip() for each in side] for side in (ours, theirs)), False)
    pairs = [(ours[a + n], theirs[b + n]) for a, b, count in same.get_matching_blocks() for n in range(count)]
    apart = [abs(getattr(a, edge) - getattr(b, edge)) for a, b in pairs for edge in ("start", "end")]
    print(
        json.dumps({"words": len(pairs), "median and 90th percentile apart": np.percentile(apart, [50, 90]).tolist()})
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, Server(Path(home), VOICE) as running:
        main(running, *sys.argv[1:])
