import random

import pytest

from roundhouse.core.events import Scored
from roundhouse.evals.cases import cases_of
from roundhouse.evals.general import general_cases
from roundhouse.training.text import mix
from roundhouse.training.text.dependence import ignores_prompts, may_be_chance
from roundhouse.training.text.gate import Side, judge, with_drift


def side(losses, right=0, tokens=1):
    return Side([Scored(loss, tokens) for loss in losses], [float(index < right) for index in range(len(losses))])


def test_a_small_but_steady_gain_passes_unless_fewer_answers_are_right():
    before = [index / 10 for index in range(50)]
    after = [loss - 0.01 for loss in before]
    assert judge(side(after, 5), side(before, 5), "its base").better
    worse = judge(side(after, 4), side(before, 5), "its base")
    assert (worse.better, worse.reason) == (False, "it gets 4 of 50 held-out examples right, and its base gets 5")
    assert not judge(side(before), side(before), "its base").better


def test_clearly_more_right_answers_pass_with_a_higher_loss_or_with_none():
    assert judge(side([2] * 50, 40), side([1] * 50, 25), "its base").better
    assert judge(Side([], [1] * 20), Side([], [0, 1] * 10), "its base").better
    assert "may be chance" in judge(side([2] * 50, 26), side([1] * 50, 25), "its base").reason


def test_the_interval_is_by_the_token_as_the_losses_are():
    verdict = judge(side([15] * 10, tokens=10), side([20] * 10, tokens=10), "its base")
    assert "2.000 before, 1.500 now; with 95% confidence it changes by -0.500 to -0.500" in verdict.statistics[0]


class Guesser:
    """Its log-odds of an answer are noise that is fixed for each prompt, plus `skill` if the prompt starts with it."""

    def __init__(self, seed, skill):
        self.seed, self.skill, self.asked = seed, skill, 0

    async def losses(self, examples):
        self.asked += len(examples)
        return [self.loss(*(turn["content"] for turn in each["messages"])) for each in examples]

    def loss(self, prompt, answer):
        noise = random.Random(f"{self.seed} {prompt} {answer}").expovariate(1)
        return Scored(noise + self.skill * (prompt.partition(" ")[0] != answer), 1)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "labels",
    ["a" * 27 + "b" * 4, "a" * 10 + "b" * 10, "abcdefgh" * 4, "abcdefghij"],
    ids=["one is rare", "sorted", "eight", "all differ"],
)
async def test_a_guesser_seldom_seems_to_read_its_prompts_and_a_reader_does(labels):
    cases = cases_of(
        [
            {"messages": [{"role": "user", "content": f"{label} {index}"}, {"role": "assistant", "content": label}]}
            for index, label in enumerate(labels)
        ]
    )
    assert sum([not await ignores_prompts(Guesser(seed, 0), cases) for seed in range(300)]) <= 4
    readers = [Guesser(seed, 6) for seed in range(5)]
    assert not any([await ignores_prompts(each, cases) for each in readers])
    assert readers[0].asked <= max(100, 4 * len(cases))


def test_a_model_that_gives_every_prompt_the_same_odds_ignores_them():
    assert may_be_chance([[(index % 2, [0.1, 2.3]) for index in range(40)]])


def test_noise_seldom_passes():
    rng = random.Random(0)
    sides = ([side([rng.gauss(2, 1) for _ in range(30)]) for _ in range(2)] for _ in range(1000))
    assert sum(judge(*each, "its base").better for each in sides) <= 40


def test_drift_is_always_said_and_blocks_only_where_it_must():
    report = {"better": True, "reason": "it is good", "statistics": []}
    found = {"on": "general", "count": 80, "before": 60, "after": 3, "worse": True}
    new, general = (with_drift(report, found | {"blocks": blocks}, "its base") for blocks in (False, True))
    assert new["better"] and "now a specialist: it gets 3 of 80" in new["reason"]
    assert not general["better"] and general["reason"].startswith("it has forgotten")
    assert new["statistics"] == ["General questions: 60 of 80 right before, 3 now."]


def test_the_mix_has_none_of_the_questions_that_judge_it():
    prompts = mix.prompts()
    assert len(set(prompts)) == len(prompts) > 200 and not set(prompts) & {each.prompt for each in general_cases()}
