"""The engine's loop, one step at a time."""

import random
import shutil

import pytest

from roundhouse.core.events import Delta, Finish, ToolCall, Usage
from roundhouse.core.messages import Message
from roundhouse.core.requests import Generate, Sampling, Stops
from roundhouse.core.tools import Tool, Tools
from tests.checkpoints import GEMMA, make_model, some_tokens
from tests.families import make_family
from tests.hybrid import make_hybrid
from tests.steps import ENDLESS, Bench, answer


@pytest.fixture(params=["transformer", "windows", "hybrid", "qwen3.5-moe"])
def model(request, tiny, tmp_path, monkeypatch):
    """A folder, and a `kv_cache` that has room for one long sequence."""
    if request.param == "hybrid":
        return make_hybrid(tmp_path, monkeypatch), 95_000
    if request.param == "qwen3.5-moe":
        return make_family(tmp_path, request.param), 150_000
    return (
        (tiny, 16 * 16 * 432)
        if request.param == "transformer"
        else (make_model(tmp_path, "gemma3_text", **GEMMA), 180_000)
    )


def test_no_cache_batch_or_preemption_changes_an_answer_or_a_count(model, cache):
    rng, stem = random.Random(0), some_tokens(150)
    requests = [
        Generate(
            prompts=[stem[: rng.randint(1, 150)] + some_tokens(rng.randint(0, 9), seed)],
            max_tokens=rng.randint(1, 60),
            n=rng.randint(1, 3),
            sampling=Sampling(temperature=rng.choice([0, 1]), top_p=0.9, frequency_penalty=0.3, seed=seed),
            stops=Stops(["e"], encounters=[2]),
            top_logprobs=2,
            echo=seed % 5 == 0,
            bulk=seed % 3 == 0,
        )
        for seed in range(24)
    ]
    alone = []
    for request in requests:
        bench = Bench(model[0], cache)
        _, events = bench.add(request)
        bench.finish()
        alone.append(answer(events))

    for kv_cache in (None, model[1]):
        bench, streams = Bench(model[0], cache, kv_cache=kv_cache), []
        for request in requests * 2:
            streams.append(bench.add(request)[1])
            for _ in range(rng.randrange(3)):
                bench.core.step()
        bench.finish()
        assert [answer(events) for events in streams] == alone * 2
        assert sum(events[-1].cached_tokens for events in streams) > 0


@pytest.mark.parametrize("steps", [0, 1, 5], ids=["queued", "in its prompt", "decoding"])
def test_a_cancelled_request_is_gone_within_a_step(steps, tiny, cache):
    bench = Bench(tiny, cache)
    generation, events = bench.add(Generate(prompts=[some_tokens(300)], n=2, stops=ENDLESS))
    for _ in range(steps):
        bench.core.step()
    generation.cancelled, before = True, len(events)
    bench.core.step()
    scheduler = bench.core.scheduler
    assert (scheduler.running, scheduler.waiting, len(events)) == ([], [], before)
    assert scheduler.caches.available == bench.runner.allowance.sizes


def test_a_deadline_ends_running_and_queued_requests(tiny, cache):
    bench = Bench(tiny, cache)
    (running, talk), (_, queued) = (
        bench.add(Generate(prompts=["a"], stops=Stops(max_time=t, ignore_eos=True))) for t in (999, 0)
    )
    for _ in range(30):
        bench.core.step()
    running.deadline = 0
    bench.finish()
    assert queued == [Finish(0, "deadline"), Usage(1, 0, 0, 0)]
    assert isinstance(talk[0], Delta) and talk[-2:] == [Finish(0, "deadline"), Usage(1, 30, 0, 0)]


def test_a_failed_step_ends_its_requests_and_poisons_no_later_one(tiny, cache, monkeypatch):
    request, healthy, bench = Generate(prompts=[some_tokens(50)], max_tokens=9), Bench(tiny, cache), Bench(tiny, cache)
    _, expected = healthy.add(request)
    healthy.finish()
    _, failed = bench.add(request)
    with monkeypatch.context() as patch:
        patch.setattr(bench.runner, "forward", lambda _: 1 / 0)
        bench.finish()
    _, later = bench.add(request)
    bench.finish()
    assert isinstance(failed[0], ZeroDivisionError) and later == expected


@pytest.mark.parametrize("where", ["its prompt", "its 4th token", "its sampler", "its output"])
def test_one_requests_exception_fails_only_that_request(where, model, cache, monkeypatch):
    requests = [
        Generate(prompts=[some_tokens(40) + [seed] * 9], max_tokens=12, stops=ENDLESS, top_logprobs=1)
        for seed in range(3)
    ]
    healthy, bench = Bench(model[0], cache), Bench(model[0], cache)
    expected = [healthy.add(request)[1] for request in requests]
    healthy.finish()
    (_, before), (victim, failed), (_, after) = map(bench.add, requests)
    [choice], forward = victim.choices, bench.runner.forward

    def poisoned(chunks):
        logits, length = forward(chunks), 49 if where == "its prompt" else 52
        if any(chunk.end == length and chunk.tokens == choice.tokens[chunk.start :] for chunk in chunks):
            raise ZeroDivisionError
        return logits

    if where == "its sampler":
        monkeypatch.setattr(choice._sampler, "pick", lambda *_: 1 / 0)
    elif where == "its output":
        monkeypatch.setattr(choice.output, "finish", lambda *_: 1 / 0)
    else:
        monkeypatch.setattr(bench.runner, "forward", poisoned)
    bench.finish()
    assert isinstance(failed[-1], ZeroDivisionError)
    assert (answer(before), answer(after)) == (answer(expected[0]), answer(expected[2]))


def test_a_step_that_is_too_much_only_together_fails_its_last_request(tiny, cache, monkeypatch):
    bench = Bench(tiny, cache)
    streams, forward = (
        [bench.add(Generate(prompts=[[seed]], max_tokens=5))[1] for seed in range(3)],
        bench.runner.forward,
    )
    monkeypatch.setattr(bench.runner, "forward", lambda chunks: forward(chunks) if len(chunks) < 3 else 1 / 0)
    bench.finish()
    assert [type(each[-1]) for each in streams] == [Usage, Usage, ZeroDivisionError]


def test_layers_with_a_window_keep_only_that(tmp_path, cache):
    """So a cache that would hold 160 tokens of every layer holds a prompt of 400."""
    folder = make_model(tmp_path, "mistral", sliding_window=9)
    request = Generate(prompts=[some_tokens(400)], max_tokens=20, stops=ENDLESS, top_logprobs=1)
    ample, small = Bench(folder, cache), Bench(folder, cache, kv_cache=160 * 432)
    streams = [bench.add(request)[1] for bench in (ample, small)]
    ample.finish(), small.finish()
    assert small.runner.plan.cache_sizes == (0, 10, 0) and streams[0] == streams[1]


THINKING = (  # as Qwen's does, it opens an answer with reasoning, and leaves that out of earlier turns
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ 'Let me think about it. ' * 3 }}{% endif %}"
)


def test_a_hybrid_computes_only_what_is_new_in_an_agents_turns(tmp_path, cache):
    (make_family(tmp_path, "qwen3.5", max_position_embeddings=2048) / "chat_template.jinja").write_text(THINKING)
    bench, system = Bench(tmp_path, cache), Message("system", ["Use the tools. " * 40])

    def cached(**question):
        request = Generate(**question, max_tokens=21, stops=ENDLESS, top_logprobs=1)
        (generation, events), (_, expected) = bench.add(request), (cold := Bench(tmp_path, cache)).add(request)
        bench.finish(), cold.finish()
        assert answer(events) == answer(expected)
        return events[-1].cached_tokens, generation.choices[0].tokens

    history = [system, Message("user", ["What is in this folder? " * 4])]
    _, first = cached(messages=history)
    end_of_system, end_of_turn = (index + 1 for index, token in enumerate(first[:-21]) if token == 1)
    assert cached(messages=[system, Message("user", ["Another task."])])[0] == end_of_system // 16 * 16
    dropped, second = cached(messages=[*history, Message("assistant", ["Files."]), Message("user", ["Which?"])])
    assert dropped == end_of_turn // 16 * 16
    assert cached(prompts=[[*second, 5, 6, 7]])[0] == len(second) - 1 and (len(second) - 1) % 16


def test_an_answer_gets_room_after_a_cut_prompt_and_may_end_with_the_context(tiny, cache):
    bench = Bench(tiny, cache, kv_cache=4 * 16 * 432)  # a context of 64
    _, cut = bench.add(Generate(prompts=[some_tokens(99)], truncate_prompt_tokens=-1, stops=ENDLESS))
    _, fitted = bench.add(Generate(prompts=[some_tokens(50)], max_tokens=9000, stops=ENDLESS))
    bench.finish()
    assert [(each[-1].prompt_tokens, each[-1].completion_tokens) for each in (cut, fitted)] == [(48, 16), (50, 14)]


def test_tools_are_taught_to_a_template_with_no_system_role(tiny, cache, tmp_path):
    template = (
        "{% for m in messages %}{{ raise_exception('No system') if m.role == 'system' else m.content }}{% endfor %}"
    )
    (shutil.copytree(tiny, tmp_path / "m") / "chat_template.jinja").write_text(template)
    tools = Tools([Tool("clock")], only="clock")
    bench = Bench(tmp_path / "m", cache)
    _, events = bench.add(Generate(messages=[Message("user", ["Time?"])], tools=tools))
    bench.finish()
    assert [(each.name, each.arguments) for each in events if isinstance(each, ToolCall)] == [("clock", "{}")]
