"""Damaged input to the parsers written here gives a result or a clear refusal. FUZZ_ROUNDS makes a run longer."""

import io
import json
import os
import random
import re
from contextlib import suppress
from dataclasses import fields

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from roundhouse.chat.formats import CALL_FORMATS
from roundhouse.cli.config import read_config
from roundhouse.compat.paddle.settings import read_settings
from roundhouse.core import strategy
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.formats.tomlfile import reading
from roundhouse.pool.settings import SETTING_KEYS
from roundhouse.training.data.examples import read_dataset
from roundhouse.training.image.keys import flatten, sort_keys
from roundhouse.training.image.recipe import KEYS, Recipe
from roundhouse.training.options import Options
from tests.chat.test_formats import VALUES as ARGUMENTS
from tests.chat.test_formats import F, split

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))
VALUES = [
    *(
        "0",
        "-1",
        "1.5",
        "1e999",
        "nan",
        "inf",
        "9" * 30,
        "9" * 5000,
        "true",
        "null",
        "[]",
        "{}",
        "[1]",
        "[[]]",
        '["a"]',
    ),
    *(
        '""',
        '" "',
        '"a"',
        '"\\u0000"',
        '"\\ud800"',
        '"²"',
        '"~nobody"',
        '"1,2"',
        '"a=b"',
        '"http://["',
        f'"{"x" * 5000}"',
    ),
    *("{ a = 1 }", '{"a": 1}', "2026-01-01", "12:00:00", "2026-13-45", "[" * 2000, "!!binary x", "&a [*a]", "? [a]"),
]
MARKS = [b"\0", b"\xff", b"\xef\xbb\xbf", b"\r", b"\n", b"\t", *(bytes([each]) for each in b"\"',;\\[]{}=:. ")]


def damaged(rng, data):
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 1, 1, 5, 40])
        words = list(re.finditer(rb'"[^"]*"|\[[^]\n]*]|{[^}\n]*}|[\w.]+', data))
        if words and rng.random() < 0.6:
            (start, end), new = rng.choice(words).span(), rng.choice(VALUES).encode()
        else:
            new = rng.choice([b"", rng.choice(MARKS), rng.randbytes(1), data[start:end] * 2])
        data = data[:start] + new + data[end:] * (rng.random() < 0.97)
    return data


def survives(read, path, samples):
    rng, outcomes = random.Random(0), set()
    for _ in range(ROUNDS):
        path.write_bytes(damaged(rng, samples(rng)))
        try:
            outcomes.add(read(path) is not None)
        except RoundhouseError as refusal:
            outcomes.add(False)
            assert 10 < len(refusal.message) < 3000, path.read_bytes()[:300]
    assert outcomes == {True, False}


def test_a_strategy_deals_every_slot_once():
    rng, placed = random.Random(0), 0
    parts = ["cpu fp32", "cpu fp32i8 *3", "cuda:1 fp16 *0+", "cuda bf16i8 *12", "cpu fp32 *2+", "mps fp16"]
    for _ in range(10 * ROUNDS):
        text = " -> ".join(rng.choices(parts, k=rng.randint(1, 4))).encode()
        with suppress(RoundhouseError):
            segments = strategy.parse((damaged(rng, text) if rng.random() < 0.5 else text).decode(errors="replace"))
            dealt = strategy.place(segments, slots := rng.randint(1, 30))
            assert [slot for _, share in dealt for slot in share] == list(range(slots))
            placed += 1
    assert placed > ROUNDS


@pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: form.signs[-1])
def test_tool_calls_are_valid_and_do_not_depend_on_the_split(form):
    rng, calls = random.Random(0), form.written([("f", ARGUMENTS), ("g", {})])
    for _ in range(ROUNDS):
        text = damaged(rng, rng.choice([calls, f"<think>a</think> So {calls} b", F]).encode()).decode(errors="replace")
        cut = rng.random() < 0.3
        assert (parts := split(form, text, rng, cut)) == split(form, text, rng, cut), text
        assert all(name in ("f", "g") and isinstance(json.loads(each.encode()), dict) for name, each in parts[2])
        assert split(form, text, rng, cut, streams=True) == split(form, text, rng, cut, streams=True), text


def _dataset(suffix):
    rows = [{"question": "Où?", "answer": 'Here, "now"\nor later'}, {"question": "2 + 2", "answer": "4"}]
    turns = [[{"role": "user", "content": "a"}, {"role": "assistant", "content": [{"type": "text", "text": "b"}]}]]
    file = io.BytesIO()
    if suffix == "xlsx":
        book = openpyxl.Workbook()
        for row in (rows[0].keys(), *(each.values() for each in rows)):
            book.active.append(list(row))
        book.save(file)
    elif suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
    shared = {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}
    return {
        "csv": b'question,answer\r\n"a, b","c\nd"\r\ne,f\r\n',
        "txt": "question\tanswer\r\na\tb\r\n".encode("utf-16"),
        "json": json.dumps(rows).encode(),
        "jsonl": "\n".join(map(json.dumps, [{"messages": turns[0]}, shared, *rows])).encode(),
    }.get(suffix) or file.getvalue()


@pytest.mark.parametrize("suffix", ["csv", "txt", "json", "jsonl", "xlsx", "parquet"])
def test_datasets(suffix, tmp_path):
    def read(path):
        dataset = read_dataset(path, Options())
        return json.dumps([dataset.examples, dataset.complaints()], ensure_ascii=False).encode()

    sample = _dataset(suffix)
    survives(read, tmp_path / f"data.{suffix}", lambda _: sample)


def test_the_servers_config(tmp_path):
    top = ["host", "port", "memory", "threads", "strategy", "idle_timeout", "allowed_origins", "ray", "instance"]
    model = ["source", "adapter", "engine", "options", "command", "sampling.seed", *SETTING_KEYS]
    whole = 'memory = { ram = "8GiB" }\n[models.a]\nsource = "b"\n[pipelines]\nc = "d.py"\n[trainers]\ne = "f.py"\n'
    (tmp_path / "f.py").touch()

    def sample(rng):
        one_key = [f"{rng.choice(top)} = 1", f'[models.a]\nsource = "b"\n{rng.choice(model)} = 1']
        return rng.choice([whole, *one_key]).encode()

    survives(lambda path: read_config({}, path), tmp_path / "roundhouse.toml", sample)


@pytest.mark.parametrize("kind", [Options, Recipe])
def test_a_jobs_config(kind, tmp_path):
    def read(path):
        with reading(path, pasted_paths=True) as (values, _):
            return kind.read(sort_keys(flatten(values), KEYS)[0] if kind is Recipe else values)

    keys = [each.name for each in fields(kind)]
    survives(read, tmp_path / "job.toml", lambda rng: f"{rng.choice(keys)} = {rng.choice([*VALUES[:20], 8])}".encode())


def test_a_paddle_config(tmp_path):
    sample = b"""http_port: 18080
worker_num: 2
dag: {retry: 1, is_thread_op: False, tracer: {interval_s: 10}}
op:
  det: {concurrency: 2, timeout: -1, local_service_conf: {model_config: det, devices: ""}}
"""
    survives(lambda path: read_settings(path, None), tmp_path / "config.yml", lambda _: sample)
