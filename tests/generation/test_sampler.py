from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from roundhouse.core.errors import ModelError
from roundhouse.core.requests import Sampling
from roundhouse.generation.sampling.sampler import Sampler, candidates, score


@pytest.mark.parametrize("seed", range(60))
def test_the_distribution_is_that_of_transformers(seed):
    rng = np.random.default_rng(seed)
    logits, prompt = (
        (rng.normal(size=2000) * rng.uniform(0.5, 5)).astype(np.float32),
        rng.integers(0, 2000, 300).tolist(),
    )
    settings = Sampling(
        temperature=float(rng.uniform(0.2, 2)),
        top_k=int(rng.choice([1, 40, 2000])),
        top_p=float(rng.choice([0.1, 0.5, 0.9, 1.0])),
        min_p=float(rng.choice([0, 0.05])),
        repetition_penalty=float(rng.choice([1, 1.3])),
    )
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
            transformers.TemperatureLogitsWarper(settings.temperature),
            transformers.TopKLogitsWarper(settings.top_k),
            transformers.TopPLogitsWarper(settings.top_p),
            transformers.MinPLogitsWarper(settings.min_p),
        ]
    )
    expected = steps(torch.tensor([prompt]), torch.tensor(logits[None])).softmax(-1)[0].numpy()
    tokens, weights = candidates(Sampler(settings, prompt, 0).adjust(logits), settings)
    found = np.zeros(2000)
    found[tokens] = weights / weights.sum()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_draws_follow_the_distribution_and_depend_on_seed_and_choice():
    chances = np.array([0.5, 0.0, 0.3, 0.2], np.float32)
    logits = np.log(chances + 1e-30)

    def draws(seed, choice):
        sampler = Sampler(Sampling(temperature=1, seed=seed), [], choice)
        return [sampler.pick(logits) for _ in range(4000)]

    counts = Counter(draws(1, 0))
    np.testing.assert_allclose([counts[token] / 4000 for token in range(4)], chances, atol=0.025)
    assert draws(1, 0) == draws(1, 0) != draws(1, 1) != draws(2, 1)


def test_presence_and_frequency_count_only_the_answer():
    sampler = Sampler(Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={2: -3}), [1, 1], 0)
    assert [sampler.pick(np.array([9, 0, 0], np.float32)) for _ in range(2)] == [0, 0]
    assert sampler.adjust(np.zeros(3, np.float32)).tolist() == [-1.0, 0.0, -3.0]


@pytest.mark.parametrize("extreme", [{"temperature": 1e-300}, {"top_p": 0}, {"min_p": 1}, {"top_k": 1}])
def test_extreme_settings_are_greedy(extreme):
    sampler = Sampler(Sampling(**{"temperature": 1, "seed": 0} | extreme), [], 0)
    assert {sampler.pick(np.array([1, 3, 2.9], np.float32)) for _ in range(50)} == {1}


def test_logprobs_are_the_log_softmax():
    logits = np.random.default_rng(0).normal(size=50).astype(np.float32)
    expected = torch.tensor(logits).log_softmax(0)
    tokens, values = zip(*score(logits, 7, 3), strict=True)
    assert list(tokens) == [7, *expected.topk(3).indices.tolist()]
    np.testing.assert_allclose(values, expected[list(tokens)], atol=1e-6)


def test_nan_logits_are_an_error_and_not_a_token():
    with pytest.raises(ModelError, match="not finite"):
        Sampler(Sampling(), [], 0).pick(np.array([1, np.nan, 2], np.float32))


@pytest.mark.parametrize("decay", [None, 0.5])
def test_penalties_count_only_the_last_n_tokens(decay):
    rng, prompt, answer = np.random.default_rng(0), [0, 1, 2, 3, 4, 5], []
    settings = {"repetition_penalty": 2, "presence_penalty": 0.3, "frequency_penalty": 0.2, "penalty_decay": decay}
    sampler = Sampler(Sampling(temperature=0, repeat_last_n=4, **settings), prompt, 0)
    for _ in range(60):
        logits = rng.uniform(1, 9, 8).astype(np.float32)
        expected = logits.copy()
        expected[list({*[*prompt, *answer][-4:]})] /= 2
        expected[list({*answer[-4:]})] -= 0.3
        for age, token in enumerate(reversed(answer[-4:])):
            expected[token] -= 0.2 * (decay or 1) ** age
        np.testing.assert_allclose(sampler.adjust(logits), expected, atol=1e-5)
        answer.append(sampler.pick(logits))
