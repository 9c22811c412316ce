import random

import pytest
from scipy import stats

from roundhouse.core.messages import FunctionCall
from roundhouse.evals import intervals
from roundhouse.evals.asking import Answer
from roundhouse.evals.cases import cases_of
from roundhouse.evals.scorers import SCORERS


@pytest.mark.parametrize("count", [2, 3, 6, 10, 500])
def test_intervals_are_those_of_scipy(count):
    rng = random.Random(count)
    new, old = ([rng.random() for _ in range(count)] for _ in range(2))
    for confidence in (0.95, 0.99):
        expected = stats.ttest_rel(new, old).confidence_interval(confidence)
        assert intervals.change(new, old, confidence)[1:] == pytest.approx(tuple(expected), abs=2e-3)
    for right in (0, count // 2, count):
        expected = stats.binomtest(right, count).proportion_ci(method="wilson")
        assert intervals.share([index < right for index in range(count)])[1:] == pytest.approx(tuple(expected))


def call(name, arguments):
    return {"id": "", "function": {"name": name, "arguments": arguments}}


CALLS = {"content": "", "tool_calls": [call("a", '{"x": 1, "y": 2}'), call("b", "{}")]}


@pytest.mark.parametrize(
    ("name", "expected", "answer", "score"),
    [
        ("exact_match", "net", " net\n", 1),
        ("exact_match", "net", "Net.", 0),
        ("exact_match", "<think>Hm.</think>net", "net", 1),
        ("contains", "no", "No, thanks.", 1),
        ("contains", "no", "I know.", 0),
        ("contains", "北京", "首都是北京。", 1),
        ("token_f1", "at nine on Monday", "At nine.", 2 / 3),
        ("valid_json", "{}", '{"a": 1}', 1),
        ("valid_json", "{}", "NaN", 0),
        ("json_fields", '{"a": 1, "b": true, "c": null, "d": "x"}', '```json\n{"d": "x", "a": 1.0, "b": 1}\n```', 0.5),
        ("json_fields", "plain", "{}", None),
        ("tool_call", CALLS, [("b", "{}"), ("a", '{"y":2,"x":1}')], 1),
        ("tool_call", CALLS, [("b", "{}"), ("a", '{"y":2,"x":"1"}')], 0),
        ("tool_call", "Hello", [("b", "{}")], 0),
        ("tool_call", "Hello", "Hi", 1),
        ("exact_match", CALLS, "", None),
    ],
)
def test_a_score(name, expected, answer, score):
    turn = {"role": "assistant"} | (expected if isinstance(expected, dict) else {"content": expected})
    [case] = cases_of([{"messages": [{"role": "user", "content": "Q"}, turn], "tools": [{}]}])
    given = Answer(answer) if isinstance(answer, str) else Answer("", [FunctionCall("", *each) for each in answer])
    assert SCORERS[name](case, given) == pytest.approx(score)
