"""Speculative decoding saves steps and never changes an answer."""

import random
from dataclasses import replace

import pytest

from roundhouse.core.requests import Generate, Sampling, Stops
from roundhouse.core.spec import ModelSpec
from roundhouse.core.tools import Shape
from roundhouse.engines.text.blueprint import TextBlueprint
from roundhouse.generation.spec_decode.cost_model import CostModel
from roundhouse.generation.spec_decode.draft_model import DraftModel
from roundhouse.generation.spec_decode.ngram import NgramProposer
from roundhouse.generation.spec_decode.proposer import Proposer
from tests.checkpoints import (
    GEMMA,
    LONGROPE,
    VOCABULARY,
    host_for,
    make_model,
    open_runner,
    reference,
    reference_logits,
    some_tokens,
)
from tests.families import make_family
from tests.servers import Server, command
from tests.steps import ENDLESS, Bench, answer


class Known(CostModel):
    """Costs that are given, so that no test depends on a clock."""

    def __init__(self, reading, row):
        super().__init__()
        self._reading, self._row = reading, row

    def observe(self, rows, seconds):
        pass

    def fade(self):
        pass


def proposer(folder=None, cache=None, *, row=0.001, draft_cost=0.01, **options):
    made = Proposer(folder and DraftModel(open_runner(folder, cache, "cpu fp32i8", **options), VOCABULARY))
    made.costs = Known(1, row)
    if made.model:
        made.model.costs = Known(draft_cost, draft_cost * row)
    return made


def run(bench, *requests):
    streams = [bench.add(request)[1] for request in requests]
    bench.finish()
    return streams


@pytest.mark.parametrize("blocks", [2000, 20])
@pytest.mark.parametrize("source", ["its own text", "itself", "another model"])
def test_answers_are_the_same_to_the_last_bit(source, blocks, tiny, other, cache):
    rng, stem, kv_cache = random.Random(0), some_tokens(7) * 20, blocks * 16 * 432
    requests = [
        Generate(
            prompts=[stem[: rng.randint(1, 140)]],
            max_tokens=rng.randint(1, 90),
            n=rng.randint(1, 2),
            sampling=Sampling(temperature=rng.choice([0, 0, 0.5]), presence_penalty=rng.choice([0, -2]), seed=seed),
            stops=Stops(["e"], encounters=[3]),
            top_logprobs=2,
            echo=seed % 5 == 0,
            bulk=seed % 7 == 0,
            shape=Shape("regex", "(abc|abd)+x", "regex") if seed % 4 == 1 else None,
        )
        for seed in range(16)
    ]
    expected = list(map(answer, run(Bench(tiny, cache), *requests)))
    folder = {"itself": tiny, "another model": other}.get(source)
    bench = Bench(tiny, cache, proposer(folder, cache, kv_cache=kv_cache), kv_cache=kv_cache)
    streams = run(bench, *requests) + [run(bench, request)[0] for request in requests]  # then from the prefix cache
    assert list(map(answer, streams)) == expected * 2
    drafted, accepted = (
        sum(getattr(each[-1], f"{name}_tokens") for each in streams) for name in ("drafted", "accepted")
    )
    assert 50 < accepted < drafted


def test_drafts_with_windows_and_a_draft_model_that_fails(tmp_path, cache, monkeypatch, caplog):
    folder = make_model(tmp_path, "gemma3_text", **GEMMA)
    request = Generate(prompts=[some_tokens(7) * 30], max_tokens=150, stops=ENDLESS, top_logprobs=1)
    [expected], made = run(Bench(folder, cache), request), proposer(folder, cache)
    [drafted] = run(bench := Bench(folder, cache, made, kv_cache=220_000), request)
    assert answer(drafted) == answer(expected) and drafted[-1].accepted_tokens > 50
    monkeypatch.setattr(made, "propose", lambda *_: 1 / 0)
    assert answer(run(bench, request)[0]) == answer(expected) and "Speculative decoding failed" in caplog.text


@pytest.mark.parametrize("strategy", ["cpu fp32i8", "torch-cpu fp32"])
@pytest.mark.parametrize("source", ["its own text", "itself", "another hybrid"])
def test_a_wrong_draft_does_not_spoil_a_recurrent_state(source, strategy, tmp_path, cache):
    folder = make_family(tmp_path / "model", "qwen3.5-moe")
    draft = {"itself": folder, "another hybrid": make_family(tmp_path / "draft", "lfm2")}.get(source)
    sampling, exact = (
        Sampling(presence_penalty=-2, frequency_penalty=-2),
        {"top_logprobs": 1} if "i8" in strategy else {},
    )
    requests = [
        Generate(prompts=[some_tokens(5, n) * 9], max_tokens=60, stops=ENDLESS, sampling=sampling, **exact)
        for n in range(2)
    ]
    expected, made = run(Bench(folder, cache, strategy=strategy), *requests), proposer(draft, cache)
    bench = Bench(folder, cache, made, strategy)
    streams = run(bench, *requests) + [run(bench, request)[0] for request in requests]
    assert list(map(answer, streams)) == list(map(answer, expected)) * 2
    assert 20 < sum(each[-1].accepted_tokens for each in streams) < sum(each[-1].drafted_tokens for each in streams)


def test_a_recurrent_draft_model_is_not_spoilt_by_its_own_drafts(tmp_path, cache):
    bench = Bench(make_family(tmp_path, "qwen3.5"), cache, proposer(tmp_path, cache))
    [events] = run(bench, Generate(prompts=[some_tokens(50)], max_tokens=90, stops=ENDLESS))
    assert events[-1].accepted_tokens == events[-1].drafted_tokens > 70


def test_a_good_draft_model_saves_most_steps(tiny, cache):
    bench = Bench(tiny, cache, proposer(tiny, cache))
    run(bench, Generate(prompts=[some_tokens(300)], max_tokens=90, stops=ENDLESS))
    assert bench.steps < 25


def test_a_draft_model_is_tried_before_its_cost_is_known(tiny, cache):
    made = proposer(tiny, cache)
    made.model.costs = CostModel()
    [events] = run(Bench(tiny, cache, made), Generate(prompts=[[5, 6]], max_tokens=4, stops=ENDLESS))
    assert events[-1].accepted_tokens == 2


@pytest.mark.parametrize("cause", ["it is wrong", "it is slow", "rows are dear"])
def test_drafting_stops_when_it_does_not_pay(cause, tiny, other, cache):
    costs = {"it is wrong": {"draft_cost": 0.3}, "it is slow": {"draft_cost": 1}, "rows are dear": {"row": 5}}[cause]
    made, asked = proposer(other if cause == "it is wrong" else tiny, cache, **costs), []
    made.model.propose = lambda *arguments, propose=made.model.propose: asked.append(1) or propose(*arguments)
    sampling = Sampling(temperature=2, seed=0)
    [events] = run(Bench(tiny, cache, made), Generate(prompts=["a"], max_tokens=400, stops=ENDLESS, sampling=sampling))
    assert 0 < len(asked) < 40 if cause == "it is wrong" else not asked
    assert cause != "rows are dear" or events[-1].drafted_tokens == 0


def test_ngrams_go_on_from_the_longest_match_and_learn_how_far_to_trust_it():
    tokens, ngrams = [1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3], NgramProposer()
    drafted, chances = zip(*ngrams.propose(tokens, 10), strict=True)
    assert drafted == (4, 5, 9, 3, 7, 1, 2, 3, 4, 5) and sorted(chances, reverse=True) == list(chances)
    assert list(NgramProposer().propose([1, 2, 3], 5)) == list(NgramProposer().propose([1], 5)) == []
    for fresh in range(100, 120):  # each time, something new follows the same three
        tokens += [fresh, 1, 2, 3]
        [(_, chance)] = ngrams.propose(tokens, 1)
    assert chance < chances[0] / 4


def test_a_second_row_that_reads_other_experts_is_learnt_to_cost_more():
    costs = CostModel()
    for rows in [128, *[1, 1, 1, 1, 2] * 40]:
        costs.observe(rows, {1: 0.018, 2: 0.025, 128: 0.5}[rows])
    assert costs.seconds(2) / costs.seconds(1) == pytest.approx(0.025 / 0.018, rel=0.1)


@pytest.mark.parametrize("row", [1e-5, 3e-3, 2e-2], ids=["a GPU", "a CPU", "a slow CPU"])
def test_costs_are_learnt_from_noisy_steps(row):
    rng, truth, costs = random.Random(0), Known(0.015, row), CostModel()
    for rows in [128, *(rng.choice([1, 1, 1, 1, 4, 9, 128]) for _ in range(300))]:
        costs.observe(rows, truth.seconds(rows) * rng.choice([0.9, 1, 1.1] * 20 + [30]))
    for rows in (1, 4, 16):
        assert costs.seconds(rows) == pytest.approx(truth.seconds(rows), rel=0.2)
    known = costs.seconds(1)
    for _ in range(300_000):  # hours of a crowd, in which a draft model never runs
        costs.fade()
    assert costs.seconds(1) == known / 4
    costs.observe(1, known)
    assert costs.seconds(1) == pytest.approx(known)


@pytest.mark.parametrize("drafts", [False, True])
def test_a_sequence_that_outgrows_longrope_is_computed_again(drafts, tmp_path, cache):
    model = reference(make_model(tmp_path, "phi3", **LONGROPE))
    bench, tokens = Bench(tmp_path, cache, proposer(tmp_path, cache) if drafts else None, "cpu fp32"), some_tokens(50)
    request = Generate(prompts=[tokens[:]], max_tokens=30, stops=ENDLESS)
    while len(tokens) < 80:
        tokens.append(int(reference_logits(model, tokens)[-1].argmax()))
    for length in (50, 70, 40 + 20):  # no sequence may be given the blocks of the other kind
        generation, _ = bench.add(replace(request, prompts=[tokens[:length]], max_tokens=80 - length))
        bench.finish()
        assert generation.choices[0].tokens == tokens


def test_a_draft_model_runs_where_the_first_layers_do(tiny, cache):
    host, files = host_for(tiny, cache)
    both = files | {f"draft/{name}": digest for name, digest in files.items()}
    spec = ModelSpec("text", both, "cuda:99 fp16 *0 -> cpu fp32i8")
    assert TextBlueprint(spec, host).footprint.growth.keys() == {"ram"}


@pytest.mark.long
def test_a_served_model_with_a_draft_model(home, tiny, other, small):
    with Server(home) as server:
        server.put("plain", tiny, options={"speculate": False})
        command(home, "swap", "m", tiny, "-o", f"draft={other}", "--port", server.port)
        looping = {"max_tokens": 300, "presence_penalty": -2, "frequency_penalty": -2}
        assert server.ask("m", **looping)[1] == server.ask("plain", **looping)[1]
        assert 0 < server.metric("accepted_tokens_total", model="m") <= server.metric("drafted_tokens_total", model="m")
        assert server.metric("drafted_tokens_total", model="plain") == 0
        command(home, "export", "m", home / "out", "--port", server.port)
        assert (home / "out" / "config.json").exists() and not (home / "out" / "draft").exists()
        for options, cause in [
            ({"draft": str(small)}, "own tokenizer"),
            ({"draft": str(other), "speculate": False}, "of no use"),
            ({"draft": "/no/such"}, "/no/such"),
            ({"draft": 5}, "options.draft"),
        ]:
            status, refusal, _ = server.http("PUT", "/admin/models/m", {"source": str(tiny), "options": options})
            assert 400 <= status < 500 and cause in refusal["error"]["message"]
