"""The engine's loop, one step at a time."""

import random
import shutil

import pytest

from roundhouse.core.events import Delta, Finish, ToolCall, Usage
from roundhouse.core.requests import Generate, Sampling, Stops
from roundhouse.core.tools import Tool, Tools
from tests.checkpoints import some_tokens
from tests.steps import ENDLESS, Bench, answer


def test_no_cache_batch_or_preemption_changes_an_answer_or_a_count(tiny, cache):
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
        bench = Bench(tiny, cache)
        _, events = bench.add(request)
        bench.finish()
        alone.append(answer(events))

    for kv_cache in (None, 16 * 16 * 384):  # ample, and 16 blocks: room for one long sequence
        bench, streams = Bench(tiny, cache, kv_cache=kv_cache), []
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
    assert scheduler.blocks.available == scheduler.blocks.total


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


def test_an_answer_gets_room_after_a_cut_prompt_and_may_end_with_the_context(tiny, cache):
    bench = Bench(tiny, cache, kv_cache=4 * 16 * 384)  # a context of 64
    _, cut = bench.add(Generate(prompts=[some_tokens(99)], truncate_prompt_tokens=-1, stops=ENDLESS))
    _, fitted = bench.add(Generate(prompts=[some_tokens(50)], max_tokens=9000, fits_answer=True, stops=ENDLESS))
    bench.finish()
    assert [(each[-1].prompt_tokens, each[-1].completion_tokens) for each in (cut, fitted)] == [(48, 16), (50, 14)]


def test_tools_are_taught_to_a_template_with_no_system_role(tiny, cache, tmp_path):
    template = (
        "{% for m in messages %}{{ raise_exception('No system') if m.role == 'system' else m.content }}{% endfor %}"
    )
    (shutil.copytree(tiny, tmp_path / "m") / "chat_template.jinja").write_text(template)
    tools = Tools([Tool("clock")], only="clock")
    bench = Bench(tmp_path / "m", cache)
    _, events = bench.add(Generate(messages=[{"role": "user", "content": "Time?"}], tools=tools))
    bench.finish()
    assert [(each.name, each.arguments) for each in events if isinstance(each, ToolCall)] == [("clock", "{}")]
