"""RWKV-Runner's interface, on generated weights with the World tokenizer."""

import copy
import json
import string
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import numpy as np
import openai
import pytest
import torch
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

from roundhouse.api.rwkv_runner.schema import DEFAULTS, RunnerChat
from roundhouse.core.requests import Sampling
from roundhouse.generation.sampling.rwkv_runner import Marks, RunnerSampler, as_trained
from roundhouse.generation.sampling.sampler import Sampler, candidates
from tests.rwkv_files import make_rwkv, rwkv_reference
from tests.servers import Server, command, free_port, wait_for

WIDE = "\uff0c\uff1a\uff1f\uff01"
GREEDY = {"top_k": 1, "frequency_penalty": 0, "max_tokens": 6}
HELLO = [{"role": "user", "content": "Tell me a long story about a train that goes over the mountains at night."}]


@pytest.fixture(scope="module")
def world():
    return TRIE_TOKENIZER(str(files("rwkv") / "rwkv_vocab_v20230424.txt"))


@pytest.fixture(scope="module")
def seven(tmp_path_factory):
    return make_rwkv(tmp_path_factory.mktemp("rwkv") / "seven.pth", 7, vocabulary=65_536, dtype=torch.bfloat16)


def with_runner(server, port):
    (runner := copy.copy(server)).port, runner.main = port, server
    runner.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}", api_key="none", max_retries=0)
    return runner


@pytest.fixture(scope="module")
def idle(new_home):
    with Server(new_home(), "--rwkv-port", port := free_port()) as server:
        yield with_runner(server, port)


def switch(runner, model, strategy="cpu fp32", **more):
    return runner.http("POST", "/switch-model", {"model": str(model), "strategy": strategy, **more})[:2]


@pytest.fixture
def runner(idle, seven):
    assert switch(idle, seven) == (200, "success")
    return idle


def greedy(reference, world, prompt, count=6):
    (logits, state), tokens = reference.forward(world.encode(prompt), None), []
    for _ in range(count):
        tokens.append(int(logits.argmax()))
        logits, state = reference.forward(tokens[-1:], state)
    return world.decodeBytes(tokens).decode(errors="replace")


def complete(runner, **fields):
    return runner.ok("POST", "/v1/completions", {"prompt": "Once upon a time"} | GREEDY | fields)["choices"][0]["text"]


def test_with_no_model(idle):
    assert switch(idle, "") == (200, "success")
    assert idle.ok("GET", "/") == {"Hello": "World!"}
    assert idle.ok("GET", "/status") == {"status": 0, "pid": idle.process.pid, "device_name": "CPU"}
    assert idle.http("POST", "/chat/completions", {"messages": HELLO})[:2] == (400, {"detail": "model not loaded"})
    assert [each.id for each in idle.client.models.list()] == ["rwkv", "gpt-3.5-turbo", "text-davinci-003"]
    assert idle.http("GET", "/v1/models/other")[0] == 404
    assert idle.ok("GET", "/dashboard/billing/credit_grants")["total_available"] == 10_000
    assert (
        idle.http("POST", "/switch-model", {"model": "a"})[0]
        == idle.http("POST", "/update-config", {"top_k": 101})[0]
        == 422
    )


def test_answers_are_the_packages_in_its_prompt_format(runner, seven, world):
    reference, question = rwkv_reference(seven, 7), HELLO[0]["content"]
    assert complete(runner, prompt=["Once upon a time", "ignored"]) == greedy(reference, world, "Once upon a time")
    for messages, fields, prompt in [
        (HELLO, {}, f"User: {question}\n\nAssistant:"),
        ([{"role": "system", "content": "S"}, *HELLO], {"user_name": "Q"}, f"System: S\n\nQ: {question}\n\nAssistant:"),
        ([*HELLO, {"role": "assistant", "content": "It", "prefix": True}], {}, f"User: {question}\n\nAssistant: It"),
    ]:
        chunks = runner.client.chat.completions.create(
            model="any", messages=messages, stream=True, extra_body=GREEDY | fields
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == greedy(reference, world, prompt)
    main = runner.main.client.chat.completions.create(model="rwkv-runner", messages=HELLO, max_tokens=6)
    assert main.choices[0].message.content == greedy(reference, world, f"User: {question}\n\nAssistant:").removeprefix(
        " "
    )
    expected = reference.forward(world.encode("Hi there"), None)[1][-11].flatten()
    for path in ("/embeddings", "/v1/engines/text-embedding-ada-002/embeddings"):
        [_, item] = runner.ok("POST", path, {"input": ["Other", "Hi there"]})["data"]
        np.testing.assert_allclose(item["embedding"], expected / expected.norm(), atol=1e-5)
    assert runner.http("POST", "/chat/completions", {})[1] == {"detail": "messages not found"}
    assert runner.http("POST", "/embeddings", {})[1] == {"detail": "input not found"}
    assert runner.client.models.list().data[0].id == "seven"


def test_its_default_stops_and_ours(runner, world):
    forced = {"guided_choice": [" Yes.\n\nAnd more"], "messages": HELLO}
    assert runner.ok("POST", "/chat/completions", forced)["choices"][0]["message"]["content"] == " Yes."
    assert (
        runner.ok("POST", "/chat/completions", forced | {"stop": "x"})["choices"][0]["message"]["content"]
        == " Yes.\n\nAnd more"
    )


def test_the_state_cache(runner):
    def cached(messages=HELLO):
        return runner.ok("POST", "/v1/chat/completions", {"messages": messages} | GREEDY)["usage"][
            "prompt_tokens_details"
        ]["cached_tokens"]

    assert runner.ok("POST", "/reset-state") == "success"
    first, again = cached(), cached()
    assert (first, again > 16) == (0, True)
    assert cached([*HELLO, {"role": "assistant", "content": "No."}, *HELLO]) >= again
    runner.ok("POST", "/disable-state-cache")
    assert cached() == cached() == 0
    assert runner.http("POST", "/reset-state")[:2] == (400, {"detail": "trie not loaded"})
    runner.ok("POST", "/enable-state-cache")
    assert (cached(), cached()) == (0, again)


def test_config_merges_and_a_state_comes_and_goes(runner, seven, tmp_path):
    for fields in ({"max_tokens": 3, "top_k": 1}, {"max_tokens": None, "top_p": 1}):
        runner.ok("POST", "/update-config", fields)
    assert runner.ok("POST", "/completions", {"prompt": ""})["usage"]["completion_tokens"] == 3
    body = {"messages": HELLO, "max_completion_tokens": 5}
    assert runner.ok("POST", "/chat/completions", body)["usage"]["completion_tokens"] == 5
    runner.ok("POST", "/update-config", {"max_tokens": 500, "top_k": 0})
    plain, vectors = complete(runner), runner.ok("POST", "/embeddings", {"input": "Hi"})["data"]
    torch.save({f"blocks.{index}.att.time_state": torch.randn(2, 32, 32) * 3 for index in range(4)}, tmp_path / "s.pth")
    runner.ok("POST", "/update-config", {"state": str(tmp_path / "s.pth")})
    assert (tuned := complete(runner)) != plain
    assert runner.ok("POST", "/embeddings", {"input": "Hi"})["data"] != vectors
    assert switch(runner, seven, "cpu fp32 *1 -> cpu fp32")[0] == 200 and complete(runner) == tuned
    assert runner.http("POST", "/update-config", {"state": str(tmp_path / "absent.pth")})[0] == 400
    runner.ok("POST", "/update-config", {"state": ""})
    assert complete(runner) == plain


def test_its_sampling():
    sampler, logits = (
        Sampler(
            Sampling(0, presence_penalty=0.5, frequency_penalty=1, penalty_decay=0.5, global_penalty=True), [1, 2, 1], 0
        ),
        np.zeros(4, np.float32),
    )
    assert sampler.adjust(logits).tolist() == [0, -1.75, -1, 0]
    assert [sampler.pick(logits + np.float32([9, 0, 0, 0])) for _ in range(200)] == [0] * 200
    np.testing.assert_allclose(sampler.adjust(logits), [-2.5, -0.5, -0.5, 0], atol=1e-5)
    tokens, weights = candidates(np.log(np.float32([0.5, 0.3, 0.2])), Sampling(0.5, top_p=0.7, temperature_last=True))
    assert tokens.tolist() == [0, 1] and weights.tolist() == pytest.approx([1, 0.36])


def its_probabilities(logits, tokens, answered, encode, *, top_p=0.3, top_k=0, temperature=1, global_penalty=False):
    """RWKV-Runner's rules for the token after `tokens`, the last `answered` of which are the answer."""
    spared = {
        found[0]
        for mark in string.punctuation.replace("'", "") + string.digits + " \n" + WIDE
        if (found := encode(mark))
    }
    prompt, answer = tokens[: len(tokens) - answered], tokens[len(tokens) - answered :]
    counted = [each for each in prompt if each not in spared and global_penalty and answer] + answer
    logits = np.array(logits, np.float64)
    for age, token in enumerate(reversed(counted)):
        logits[token] -= 0.996**age
    if tokens[-1] in (encode(mark)[0] for mark in WIDE):
        logits[tokens[-1]] = -np.inf
    odds = np.exp(logits - logits.max())
    order = np.argsort(-odds, kind="stable")
    odds[odds < odds[order[np.searchsorted(odds[order].cumsum() / odds.sum(), top_p)]]] = 0
    odds[order[top_k or len(odds) :]] = 0
    return odds ** (1 / temperature) / (odds ** (1 / temperature)).sum()


@pytest.mark.parametrize("more", [{}, {"top_k": 5, "top_p": 0.9, "temperature": 0.5}, {"global_penalty": True}])
def test_the_next_tokens_probabilities_are_its_own(seven, world, more):
    tokens = world.encode(f"One, two, 2, 2, two and two{WIDE[0]}")
    settings = Sampling(
        **{key: value for key, value in (DEFAULTS | more).items() if key != "max_tokens"}, temperature_last=True
    )
    sampler, reference = RunnerSampler(settings, list(tokens), 0, Marks.of(world.encode)), rwkv_reference(seven, 7)
    for answered, taken in enumerate(world.encode(f" two{WIDE[3]} two two")):
        logits = reference.forward(tokens, None)[0].float().numpy().copy()
        logits[tokens] = logits.max() + 3  # so that the rules about them matter
        logits[tokens] += np.linspace(0, 1, len(tokens))
        kept, weights = sampler.candidates(sampler.adjust(logits))
        found = np.bincount(kept, weights / weights.sum(), len(logits))
        np.testing.assert_allclose(found, its_probabilities(logits, tokens, answered, world.encode, **more), atol=1e-5)
        tokens.append(sampler.take(taken))


def test_its_rules_apply_on_its_routes_only(runner, world):
    body = {"prompt": "Hi", "logit_bias": {str(world.encode(WIDE[0])[0]): 100}, "max_tokens": 2}
    assert (text := complete(runner, **body))[0] == WIDE[0] != text[1]
    assert (
        runner.main.ok("POST", "/v1/completions", body | {"model": "rwkv-runner"})["choices"][0]["text"] == WIDE[0] * 2
    )
    assert [as_trained([1, 535], size) for size in (50_277, 65_536)] == [[1, 187, 187], [1, 535]]
    forced = {"guided_choice": [" Yes.\n\nStation two"], "messages": HELLO, "user_name": "Station master", "stop": "x"}
    assert runner.ok("POST", "/chat/completions", forced)["choices"][0]["message"]["content"] == " Yes."


def test_presystem_makes_a_system_message_the_assistants_own_words():
    def prompt(version, user, assistant):
        messages = [
            {"role": "system", "content": "You are a guard.\nYour train is late."},
            {"role": "user", "content": "a\n\nb"},
        ]
        details = {"rwkv": version, "speakers": {"user": user, "assistant": assistant, "system": "System"}}
        return RunnerChat(model="m", messages=messages, presystem=True).as_completion(details, ()).prompt

    assert (
        prompt(4, "User", "Assistant")
        == "User: hi\n\nAssistant: Hi. I am a guard. My train is late.\n\nUser: a\nb\n\nAssistant:"
    )
    assert prompt(4, "Bob", "Alice").endswith("Bob. Alice is a guard. Alice's train is late.\n\nBob: a\nb\n\nAlice:")
    assert prompt(7, "User", "Assistant").endswith(
        "anything.\n\nSystem: You are a guard.\nYour train is late.\n\nUser: a\n\nb\n\nAssistant:"
    )


def test_the_old_model_serves_through_a_switch_and_a_failed_one(runner, tiny):
    before, statuses = complete(runner), set()
    with ThreadPoolExecutor(1) as clients:
        switching = clients.submit(switch, runner, tiny, "cpu fp32i8", customCuda=True)
        wait_for(lambda: runner.ok("GET", "/status")["status"] == 2)
        statuses.add(switch(runner, tiny)[0])
        assert complete(runner) == before
    assert (statuses, switching.result(), runner.ok("GET", "/status")["status"]) == ({304}, (200, "success"), 3)
    assert "customCuda does not apply" in runner.output()
    assert runner.ok("POST", "/chat/completions", {"model": "gpt-4", "messages": HELLO} | GREEDY)["choices"]
    after = complete(runner)
    for model, strategy, cause in (
        ("absent.pth", "cpu fp32", "absent.pth"),
        (tiny, "cuda:9 fp16", "cuda:9"),
        (tiny, "fast", "strategy"),
    ):
        status, answer = switch(runner, model, strategy)
        assert status == 500 and answer["detail"].startswith("failed to load: ") and cause in answer["detail"]
    assert complete(runner) == after


def test_a_model_from_the_command_line_deploy_mode_and_exit(home, seven, tmp_path):
    small = make_rwkv(tmp_path / "small.pth", 4)
    with Server(home, seven, "--rwkv-port", port := free_port()) as server:
        runner = with_runner(server, port)
        assert runner.ok("GET", "/status")["status"] == 3 and complete(runner)
        assert runner.ok("POST", "/exit") == "success"
        assert server.process.wait(30) == 0
    with Server(home, "--rwkv-port", port) as server:
        runner = with_runner(server, port)
        assert switch(runner, small.with_suffix(""), tokenizer=str(tmp_path / "tokenizer.json"), deploy=True) == (
            200,
            "success",
        )
        assert [
            runner.http("POST", path, {})[0] for path in ("/switch-model", "/exit", "/reset-state", "/update-config")
        ] == [403, 403, 403, 200]


@pytest.mark.long
def test_train_tunes_an_rwkv_model(runner, seven):
    rows = [{"prompt": f"Ticket {index}", "completion": "Thanks"} for index in range(40)]
    (runner.home / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = ["--name", "polite", "--epochs", 3, "--learning-rate", 0.01, "--port", runner.main.port]
    command(runner.home, "train", seven, "rows.jsonl", *options)
    answer = runner.main.client.chat.completions.create(
        model="polite", messages=[{"role": "user", "content": "Ticket 77"}], max_tokens=9
    )
    assert (answer.choices[0].message.content.strip(), answer.choices[0].finish_reason) == ("Thanks", "stop")
