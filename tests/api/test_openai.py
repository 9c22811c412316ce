"""The stock client against a real model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers

from tests.checkpoints import REAL, reference, reference_logits
from tests.servers import Server, wait_for

COUNTING = "one two three four five six seven eight nine ten. one two"


@pytest.fixture(scope="module")
def server(new_home):
    with Server(new_home(), REAL) as server:
        yield server


def chat(server, text, **options):
    return server.client.chat.completions.create(model=REAL, messages=[{"role": "user", "content": text}], **options)


def complete(server, prompt, **options):
    return server.client.completions.create(model=REAL, prompt=prompt, **options)


def test_it_streams_a_right_answer_on_the_int8_path(server):
    *chunks, last = chat(server, "What is the capital of France?", stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant" and len(chunks) > 4
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capital of France is Paris."
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 37, 8)
    assert server.model(REAL)["strategy"] == "cpu fp32i8"


def test_models_and_the_version_header(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve(REAL).id] == [REAL]
    raw = server.client.completions.with_raw_response.create(model=REAL, prompt="Hi", max_tokens=1)
    assert raw.headers["X-Roundhouse-Version"] == server.model(REAL)["version"] == raw.parse().system_fingerprint
    with pytest.raises(openai.NotFoundError, match="gpt-4") as missing:
        server.client.completions.create(model="gpt-4", prompt="Hi")
    assert (missing.value.code, missing.value.param) == ("model_not_found", "model")


def test_parts_and_a_replayed_answer(server):
    first = chat(
        server, [{"type": "text", "text": "My name is Ada."}, {"type": "text", "text": "Say hi."}], max_tokens=20
    )
    assert (
        first.choices[0].message.content
        == chat(server, "My name is Ada.\nSay hi.", max_tokens=20).choices[0].message.content
    )
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "My name is Ada."},
        first.choices[0].message.model_dump(),
        {"role": "user", "content": "What is my name?"},
    ]
    answer = server.client.chat.completions.create(model=REAL, messages=messages, max_completion_tokens=20)
    assert "Ada" in answer.choices[0].message.content


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "four five"}, " three ", "stop"),
        ({"stop": ["four fifty"], "max_tokens": 4}, " three four five six", "length"),
        ({"stop": ["four five"], "max_tokens": 2}, " three four", "length"),
        ({"stop": ["one two"], "max_tokens": 3}, " three four five", "length"),  # the prompt's matches do not count
        ({"stop": [" f"], "extra_body": {"encounters": [2]}}, " three four", "stop"),
    ],
)
def test_stops_streamed_and_not(server, options, text, reason):
    whole, chunks = (
        complete(server, COUNTING, **options).choices[0],
        list(complete(server, COUNTING, stream=True, **options)),
    )
    assert (whole.text, whole.finish_reason) == (text, reason)
    assert ("".join(chunk.choices[0].text for chunk in chunks), chunks[-1].choices[0].finish_reason) == (text, reason)


def test_token_stops_and_the_deadline(server, real):
    five, six = transformers.AutoTokenizer.from_pretrained(real).encode(" five six")
    for stop in ({"stop_token_ids": [five]}, {"stop_token_sequences": [[five, six]]}):
        assert complete(server, COUNTING, extra_body=stop).choices[0].text == " three four"
    late = complete(server, COUNTING, max_tokens=8000, extra_body={"max_time": 0.3, "ignore_eos": True}).choices[0]
    assert (late.finish_reason, late.stop_reason) == ("length", "deadline")


@pytest.mark.parametrize("max_tokens", [7, 8, 9])
def test_characters_that_span_tokens(server, max_tokens):
    prompt = "🦒🦓" * 8
    whole = complete(server, prompt, max_tokens=max_tokens, logprobs=0).choices[0]
    chunks = [chunk.choices[0].text for chunk in complete(server, prompt, max_tokens=max_tokens, stream=True)]
    assert whole.logprobs.tokens[0].startswith("bytes:")
    assert "".join(chunks) == whole.text and "🦒" in whole.text and "\ufffd" not in whole.text


def test_an_overlong_prompt_is_refused_or_cut_as_asked(server):
    with pytest.raises(openai.BadRequestError, match=r"9000 tokens.*8192") as refusal:
        complete(server, [100] * 9000, stream=True)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")
    cut = {"max_tokens": 2, "extra_body": {"truncate_prompt_tokens": 20}}
    for usage in (
        complete(server, [100] * 9000, **cut).usage,
        list(complete(server, [100] * 9000, stream=True, **cut))[-1].usage,
    ):
        assert (usage.prompt_tokens, usage.prompt_tokens_details.truncated_tokens) == (20, 8980)


def test_a_seeded_answer_is_the_same_cold_warm_and_in_traffic(server):
    def ask(seed=7):
        return chat(
            server, "Invent a name for a small boat, and explain it. " * 3, seed=seed, temperature=1, n=2, max_tokens=24
        )

    cold, warm = ask(), ask()
    with ThreadPoolExecutor(6) as pool:
        busy, *others = pool.map(ask, [7, 1, 2, 3, 4, 5])
    assert cold.choices == warm.choices == busy.choices != others[0].choices
    assert cold.choices[0].message != cold.choices[1].message
    assert cold.usage.prompt_tokens == warm.usage.prompt_tokens
    cached = [each.usage.prompt_tokens_details.cached_tokens for each in (cold, warm)]
    assert cached[0] < cached[1] == (warm.usage.prompt_tokens - 1) // 16 * 16


def test_logprobs_streamed_and_not(server):
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 12, "n": 2, "seed": 1}
    whole, streamed = chat(server, "Say something nice.", **options), [[], []]
    for chunk in chat(server, "Say something nice.", stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].logprobs.content if chunk.choices[0].logprobs else []
    for choice in whole.choices:
        assert choice.logprobs.content == streamed[choice.index]
        assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == choice.message.content
        assert all(
            len(each.top_logprobs) == 3 and each.logprob <= each.top_logprobs[0].logprob
            for each in choice.logprobs.content
        )


def test_echo_scores_several_prompts_as_transformers_does(server, real):
    prompts, model = ["The cat sat on the mat.", "Paris is in France"], reference(real)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real)
    server.put("exact", REAL, strategy="cpu fp32")
    answer = server.client.completions.create(model="exact", prompt=prompts, echo=True, logprobs=1, max_tokens=0)
    server.ok("DELETE", "/admin/models/exact")
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        tokens, scores = tokenizer.encode(prompt), choice.logprobs
        expected = torch.tensor(reference_logits(model, tokens)).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
        assert choice.text == prompt and scores.token_logprobs[0] is None
        assert all(prompt[at:].startswith(token) for at, token in zip(scores.text_offset, scores.tokens, strict=True))
        np.testing.assert_allclose(scores.token_logprobs[1:], expected, atol=1e-3)


def test_logit_bias(server, real):
    [token] = transformers.AutoTokenizer.from_pretrained(real).encode(" banana")
    assert complete(server, "Hi", max_tokens=2, logit_bias={str(token): 100}).choices[0].text == " banana banana"


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_frees_the_request(server, stream):
    before = server.metric("requests_total", outcome="cancelled")
    body = {"model": REAL, "prompt": "Hi", "max_tokens": 8000, "n": 20, "ignore_eos": True, "stream": stream}
    connection = server.send("POST", "/v1/completions", body)
    wait_for(lambda: server.model(REAL)["requests"] == 1)
    connection.close()
    wait_for(lambda: server.model(REAL)["requests"] == 0)
    assert server.metric("requests_total", outcome="cancelled") == before + 1
