import random

from roundhouse.core.events import Scored
from roundhouse.training.text.gate import crossed, judge


def scores(losses, exact=0):
    return [Scored(loss, 1, index < exact) for index, loss in enumerate(losses)]


def test_a_small_but_steady_gain_passes_unless_exact_match_falls():
    before = [index / 10 for index in range(50)]
    after = [loss - 0.01 for loss in before]
    assert judge(scores(after, 5), scores(before, 5)).better
    assert "fewer" in judge(scores(after, 4), scores(before, 5)).reason
    assert not judge(scores(before), scores(before)).better
    assert "too few" in judge(scores(after[:9]), scores(before[:9])).reason


def test_the_interval_is_by_the_token_as_the_losses_are():
    before, after = ([Scored(loss, 10, False)] * 10 for loss in (20, 15))
    assert "-0.500 to -0.500 a token" in judge(after, before).reason


def test_in_a_sorted_table_each_answer_is_tried_after_the_prompt_of_another_label():
    chats = [[{"content": f"{label}{index}"}, {"content": label}] for label in "ab" for index in range(10)]
    found = [[turn["content"][0] for turn in each["messages"]] for each in crossed(chats)]
    assert found == [["b", "a"]] * 10 + [["a", "b"]] * 10


def test_noise_seldom_passes():
    rng = random.Random(0)
    verdicts = [judge(*(scores([rng.gauss(2, 1) for _ in range(30)]) for _ in range(2))).better for _ in range(100)]
    assert sum(verdicts) <= 8
