"""Real weights against `transformers`."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from benchmarks.quality import perplexity, prose
from roundhouse.runtime.batch import Chunk
from tests.checkpoints import REAL, SMALL, download, logits_of, open_runner, reference, reference_logits

QUESTIONS = ["Explain why the sky is blue.", "Write a Python function that reverses a string.", "Écris un haïku."]


@pytest.mark.parametrize(
    ("source", "questions"), [(SMALL, QUESTIONS[:1]), pytest.param(REAL, QUESTIONS, marks=pytest.mark.long)]
)
def test_fp32_gives_the_greedy_tokens_of_transformers(source, questions, cache):
    real = download(source)
    runner, model = open_runner(real, cache), reference(real)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real)
    for question in questions:
        tokens = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        tokens, done = tokens["input_ids"], 0
        expected = model.generate(torch.tensor([tokens]), max_new_tokens=48, do_sample=False)[0].tolist()
        while len(tokens) < len(expected):
            logits, done = runner.forward([Chunk(tokens[done:], done, range(10), 1)]), len(tokens)
            tokens = [*tokens, int(logits.argmax())]
        assert tokens == expected


@pytest.mark.parametrize(("source", "count"), [(SMALL, 1024), pytest.param(REAL, 4096, marks=pytest.mark.long)])
@pytest.mark.long
def test_int8_perplexity_is_within_one_percent_of_fp32(source, count, cache):
    real = download(source)
    tokens = tokenizers.Tokenizer.from_file(str(real / "tokenizer.json")).encode(prose()).ids[:count]
    assert len(tokens) == count
    exact, quantized = (perplexity(open_runner(real, cache, each), tokens, 0) for each in ("cpu fp32", "cpu fp32i8"))
    assert 2 < exact < 40
    assert abs(quantized / exact - 1) < 0.01


def test_logits_are_bit_identical_alone_batched_chunked_and_from_shared_blocks(small, cache):
    runner = open_runner(small, cache, "cpu fp32i8")
    tokens = np.random.default_rng(0).integers(0, 49152, 90).tolist()
    alone = logits_of(runner, tokens, 1)
    assert logits_of(runner, tokens, 37).tobytes() == alone.tobytes()
    batch = [Chunk(tokens[:7], 0, [20], 0), Chunk(tokens[48:], 48, [0, 1, 2, 30, 31, 32], 42), Chunk([5], 0, [21], 0)]
    assert runner.forward(batch).tobytes() == alone[48:].tobytes()


@pytest.mark.long
@pytest.mark.parametrize("name", ["granite-3.1-1b-a400m-instruct", "granite-4.0-350m"])
def test_granite_agrees_in_fp32_and_its_int8_perplexity_is_within_one_percent(name, cache):
    folder = download(f"ibm-granite/{name}")
    tokens = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(prose()).ids[:1024]
    exact = open_runner(folder, cache)
    np.testing.assert_allclose(
        logits_of(exact, tokens[:40]), reference_logits(reference(folder), tokens[:40]), atol=2e-3
    )
    quantized = open_runner(folder, cache, "cpu fp32i8")
    assert abs(perplexity(quantized, tokens, 0) / perplexity(exact, tokens, 0) - 1) < 0.01
