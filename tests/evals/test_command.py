"""`roundhouse eval`, on models whose answers are known: small pipelines, and another server by its URL."""

import json

import pytest

from tests.pipeline.files import write
from tests.servers import Server

RULE = """
@op(read)
def last(request):
    text = request["input"]
    return {"text": %s}
"""
RULES = {
    "good": '"odd" if int(text) % 2 else "even"',
    "lazy": '"odd" if int(text) < 35 else "It is odd."',
    "judge": '"Yes." if text.count("odd") == 2 else "no"',
}


@pytest.fixture(scope="module")
def server(new_home, tiny):
    with Server(new_home(), f"tiny={tiny}") as server:
        for name, rule in RULES.items():
            server.put(name, write(server.home, RULE % rule, f"{name}.py"))
        rows = "".join(f"{number};{'odd' if number % 2 else 'even'}\n" for number in range(40))
        (server.home / "rows.csv").write_text(f"Question;Answer\n{rows}")
        yield server


def test_names_versions_and_urls_are_scored_on_what_they_answer(server):
    version, url = server.model("lazy")["version"], f"http://127.0.0.1:{server.port}/v1#good"
    names = [f"lazy@{version}", "good", url, "tiny"]
    report = json.loads(server.run("eval", *names, "rows.csv", "--json").stdout)
    lazy, good, far, tiny = report["models"]
    assert [each["name"] for each in report["models"]] == names and report["examples"] == 40
    assert lazy["scores"] == pytest.approx({"exact_match": 17 / 40, "contains": 0.5, "token_f1": 18.5 / 40})
    assert good["scores"] == far["scores"] == dict.fromkeys(lazy["scores"], 1) and tiny["scores"]["exact_match"] == 0
    assert lazy["intervals"]["exact_match"] == pytest.approx([0.285, 0.578], abs=1e-3)
    assert lazy["confusion"] == {"even": {"odd": 18, "(other)": 2}, "odd": {"odd": 17, "(other)": 3}}
    assert tiny["tokens_per_second"] > 0 and lazy["version"] == version


def test_it_says_which_is_better_and_where(server):
    shown = server.run("eval", "lazy", "good", "rows.csv", "--rows", 1).stdout
    assert shown.startswith("good is better than lazy: 100% against 42% on 40 examples.")
    assert "42.5% (28.5% to 57.8%)" in shown and "1 of the 23 answers that differ" in shown
    assert shown.splitlines()[-1].split() == ["line", "2", "0", "even", "odd", "even"]


def test_a_judge_and_a_pattern_need_no_expected_answers(server):
    body = {"models": ["lazy"], "data": str(server.home / "rows.csv"), "judge": "judge", "pattern": r"\.$"}
    scores = server.ok("POST", "/admin/evals", body)["models"][0]["scores"]
    assert (scores["judge"], scores["regex"]) == (0.5, 5 / 40)
    upload = server.client.files.create(file=("open.csv", b"prompt\n1\n2\n36\n37\n"), purpose="fine-tune")
    body = {"models": ["lazy"], "file": upload.id}
    assert "no answers to compare with" in server.refused("/admin/evals", body)
    report = server.ok("POST", "/admin/evals", body | {"pattern": "^odd"})
    assert report["models"][0]["scores"] == {"regex": 0.5} and report["differing"] == 2
    assert server.ok("POST", "/admin/evals", body | {"pattern": "odd", "limit": 3})["examples"] == 3


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"scores": ["bleu"]}, "There are: exact_match"),
        ({"scores": ["regex"]}, "needs a pattern"),
        ({"scores": ["tool_call"]}, "applies to none"),
        ({"pattern": "("}, "no regular expression"),
        ({"data": "/none/rows.csv"}, "rows.csv is not a file"),
        ({"models": ["good"], "options": {"prompt_column": "answer", "answer_column": "question"}}, "answered nothing"),
    ],
)
def test_a_mistake_is_named(server, change, named):
    assert named in server.refused("/admin/evals", {"models": ["lazy"], "data": str(server.home / "rows.csv")} | change)
