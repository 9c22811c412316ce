"""The prefix cache on disk: each `Bench` is a new load of the model."""

import os
import shutil
from dataclasses import replace

import pytest

from roundhouse.core.errors import ModelError
from roundhouse.core.requests import Generate
from roundhouse.generation.spec_decode.proposer import Proposer
from tests.checkpoints import GEMMA, LONGROPE, edit, make_model, some_tokens
from tests.families import make_family
from tests.steps import ENDLESS, Bench, answer

REQUEST = Generate(prompts=[some_tokens(200)], max_tokens=20, stops=ENDLESS, top_logprobs=1)


@pytest.fixture
def own(home):
    return home / "cache"


def ask(folder, cache, *requests, size="8MiB", **settings):
    """The answers, and how many tokens of each prompt were cached."""
    bench = Bench(folder, cache, Proposer(replays=True), options={"disk_cache": size}, **settings)
    streams = [bench.add(each)[1] for each in requests or [REQUEST]]
    bench.finish()
    return list(map(answer, streams)), [events[-1].cached_tokens for events in streams]


def files(cache):
    return sorted(cache.glob("derived/*/prefixes/*"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "phi3", "qwen3.5-moe"])
def test_a_prompt_survives_a_load_and_gives_the_same_bits(kind, tmp_path, own):
    settings = {"gemma3_text": GEMMA, "phi3": LONGROPE}.get(kind, {})
    folder = make_family(tmp_path, kind) if "." in kind else make_model(tmp_path, kind, **settings)
    longer = replace(REQUEST, prompts=[REQUEST.prompts[0] + some_tokens(40, 1)])
    expected, _ = ask(folder, own, REQUEST, longer, size=False)
    assert not files(own)
    assert ask(folder, own) == (expected[:1], [0])
    assert ask(folder, own) == (expected[:1], [192])
    assert ask(folder, own, longer) == (expected[1:], [192])
    for path in files(own)[1::3]:
        path.write_bytes(path.read_bytes()[:-9] + b"rot" * 3)
    answers, [cached] = ask(folder, own)
    assert answers == expected[:1] and cached < 192
    assert ask(folder, own) == (expected[:1], [192])


def test_it_is_private_and_kept_apart_by_key_config_and_strategy(tiny, tmp_path, own):
    folder = shutil.copytree(tiny, tmp_path / "model")
    ask(folder, own, replace(REQUEST, cache_owner="one"))
    assert {path.stat().st_mode & 0o777 for path in files(own)} == {0o600}
    assert files(own)[0].parent.stat().st_mode & 0o777 == 0o700
    others = [replace(REQUEST, cache_owner=each) for each in ("one", "two")]
    assert ask(folder, own, *others, REQUEST)[1] == [192, 0, 0]
    assert ask(folder, own, strategy="cpu fp32")[1] == [0]
    edit(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    assert ask(folder, own)[1] == [0]


def test_the_least_recently_used_go_first_and_a_prefix_from_its_end(tiny, own):
    size, other = 130_000, replace(REQUEST, prompts=[some_tokens(200, 1)])  # 18 blocks
    ask(tiny, own, size=size)
    ask(tiny, own, other, size=size)
    assert 0.9 * size < sum(path.stat().st_size for path in files(own)) <= size
    assert ask(tiny, own, other, REQUEST, size=size)[1] == [192, 80]
    ask(tiny, own, replace(REQUEST, prompts=[some_tokens(2000, 2)]), size=size // 2)
    assert sum(path.stat().st_size for path in files(own)) <= size // 2
    assert ask(tiny, own, replace(REQUEST, prompts=[some_tokens(2000, 2)]), size=size // 2)[1] == [128]


def test_a_cache_that_holds_one_prompt_serves_many_from_disk(tiny, own):
    requests = [replace(REQUEST, prompts=[some_tokens(200, seed)]) for seed in range(5)]
    expected, _ = ask(tiny, own, *requests)
    assert ask(tiny, own, *requests, kv_cache=110_000) == (expected, [192] * 5)


def test_bulk_work_is_not_written_and_a_full_disk_fails_no_request(tiny, own, monkeypatch, caplog):
    expected, _ = ask(tiny, own, replace(REQUEST, bulk=True))
    assert not files(own)
    opening = os.open
    monkeypatch.setattr(
        os, "open", lambda name, *rest: opening("/dev/full" if "prefixes/" in str(name) else name, *rest)
    )
    assert ask(tiny, own)[0] == expected
    assert caplog.text.count("No space left") == 1 and not files(own)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"size": True}, "must be a size"), ({"strategy": "torch-cpu fp32"}, "needs the cpu back end")],
)
def test_what_is_refused(settings, cause, tiny, own):
    with pytest.raises(ModelError, match=cause):
        ask(tiny, own, **settings)
