import random
import sqlite3
import time
from pathlib import Path

import pytest

from roundhouse.core import limits
from roundhouse.pool.names.trial import Side
from roundhouse.store.home import Home
from roundhouse.store.traffic import MIGRATIONS, Filter, Record, Records
from roundhouse.traffic.examples import to_learn
from roundhouse.traffic.splits import decide


def record(identity, question="Q", answer="A", correction=None, version="v", finish="stop", age=0, user=None, **more):
    choice = {"message": {"role": "assistant", "content": answer}, "finish_reason": finish}
    body = {"messages": [{"role": "user", "content": question}], "choices": [choice]}
    correction = correction and {"role": "assistant", "content": correction}
    return Record(
        identity, "desk", version, "", None, user, time.time() - age, True, {}, body, correction=correction, **more
    )


def learned(records, pairs=False, unanswered=False, teacher=None):
    found = to_learn(records, pairs=pairs, unanswered=unanswered, teacher=teacher)
    return {
        identity: [turn["content"] for turn in each["messages"][1:] + each.get("rejected", [])]
        for identity, each in found
    }


def test_what_is_learned_of_the_latest_first():
    records = [
        record("unrated", "a", version="paid"),
        record("since marked bad", "b", "BAD", score=0),
        record("once approved", "b", "BAD", score=1),
        record("corrected", "c", "BAD", "Good"),
        record("duplicate", "c", "Fine", score=1),
        record("bad", "d", "BAD", score=0.5, version="paid"),
        record("another answer", "d", "Fine", score=0.9),
        record("cut short", "e", score=1, finish="length"),
    ]
    assert learned(records) == {"corrected": ["Good"], "another answer": ["Fine"]}
    assert learned(records, pairs=True) == {"corrected": ["Good", "BAD"]}
    assert learned(records, unanswered=True, teacher="paid") == learned(records) | {
        "unrated": ["A"],
        "once approved": [],
        "cut short": [],
    }


def test_the_old_go_and_then_the_oldest_without_feedback(tmp_path, monkeypatch):
    records = Records(Home(tmp_path), "default")
    records.add([record("expired", age=limits.TRAFFIC_SECONDS + 1), record("rated", score=1)])
    records.add(record(str(number), "x" * 4000) for number in range(1000))
    assert not records.page(Filter(id="expired"), 1)[0]
    monkeypatch.setattr(limits, "TRAFFIC_BYTES", 2**21)
    records.expire()
    *latest, oldest = (each.id for each in records.each(Filter()))
    assert oldest == "rated" and latest == [str(999 - each) for each in range(len(latest))] and 300 < len(latest) < 500
    assert records.database.query("SELECT count(*) FROM records") == [(len(latest) + 1,)]


def test_a_user_who_rates_again_and_again_counts_once(tmp_path):
    records = Records(Home(tmp_path), "default")
    records.add(
        [*(record(str(at), user="ann", score=1 - at / 10) for at in range(5)), record("a", correction="B"), record("b")]
    )
    assert sorted(records.ratings("desk", "v", 0)) == [0, 1]


def outcome(rng, old, new, share=0.5, most=1000):
    """It is looked at after every tenth rating."""
    ratings = [[], []]
    for count in range(most):
        side = rng.random() < share
        ratings[side].append(rng.random() < (new if side else old))
        if count % 10 == 0 and (better := decide(ratings, [Side(), Side()])[0]) is not None:
            return better
    return None


@pytest.mark.parametrize(("rate", "share"), [(0.5, 0.5), (0.9, 0.1)])
def test_an_equal_candidate_is_seldom_promoted_and_a_clearly_worse_one_is_rolled_back(rate, share):
    rng = random.Random(0)
    assert sum(outcome(rng, rate, rate, share) is True for _ in range(100)) < 5
    assert all(outcome(rng, rate, rate - 0.3, share, 3000) is False for _ in range(20))


def test_a_candidate_that_fails_is_rolled_back_whatever_its_feedback():
    assert decide([[0] * 99, [1] * 99], [Side(200, 1), Side(50, 20)])[0] is False
    assert decide([[], []], [Side(200, 1), Side(50, 1)])[0] is None


@pytest.mark.parametrize("schema", range(1, len(MIGRATIONS) + 1))
def test_what_any_release_recorded_opens_whole(schema, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TRAFFIC_SECONDS", 2**40)
    with sqlite3.connect(Home(tmp_path).traffic) as connection:
        connection.executescript(Path(__file__).with_name(f"schema-{schema}.sql").read_text())
    [found] = Records(Home(tmp_path), "default").each(Filter(metadata={"shop": "7"}))
    assert (found.user, found.score, found.comment) == ("ann", 0, "Wrong team")
    assert learned([found], pairs=True) == {"chatcmpl-1": ["Good", "A"]}
