"""From traffic, a teacher or pairs to a served name, on a small generated model."""

import json
import random
from pathlib import Path

import pytest

from tests.pipeline.files import write
from tests.servers import Server, command, wait_for

OPTIONS = {"learning_rate": 1e-2, "epochs": 5, "holdout": 0.2, "threads": 1}
FLAGS = [part for key, value in OPTIONS.items() for part in ("--set", f"{key}={value}")]
TEACHER = """
@op(read)
def last(request):
    note("asked")
    if os.path.getsize("asked") > 100:
        until("go")
    return {"text": "NY"[request["input"][-1] == "a"]}
"""


def words(count, seed=0):
    rng = random.Random(seed)
    return [*dict.fromkeys("".join(rng.choices("cdef", k=6)) + rng.choice("ab") for _ in range(count))]


def label(word):
    return "NY"[word[-1] == "a"]


def ask(server, name, word, **more):
    return server.client.chat.completions.create(
        model=name, messages=[{"role": "user", "content": word}], max_tokens=4, **more
    )


def accuracy(server, name):
    return (
        sum(ask(server, name, word, store=False).choices[0].message.content == label(word) for word in words(20, 9))
        / 20
    )


def ended(server, job):
    return wait_for(lambda: not (found := server.ok("GET", f"/admin/jobs/{job}"))["phase"] and found, 240)


@pytest.fixture(scope="module")
def server(new_home, tiny):
    with Server(new_home(), f"base={tiny}") as server:
        yield server


def test_corrections_make_the_name_better_with_no_file(server, tiny):
    server.put("desk", tiny, record=True)
    assert (
        "no recorded conversation that is corrected"
        in server.run("train", "desk", "--from", "desk", "--name", "desk", check=False).stderr
    )

    def correct(some):
        ids = {word: ask(server, "desk", word).id for word in some}
        for word, identity in ids.items():
            server.ok("POST", "/v1/feedback", {"id": identity, "correction": label(word)})
        return ids

    ids, unrated = correct(words(160)), ask(server, "desk", "unrated").id
    job = json.loads(server.run("train", "desk", "--from", "desk", "--name", "desk", *FLAGS, "--json").stdout)
    assert job["promoted"] and accuracy(server, "desk") >= 0.8 and job["summary"]["options"]["backend"] == "cpu"
    used = server.ok("GET", f"/admin/jobs/{job['id']}/records")
    assert set(used) == set(ids.values()) and unrated not in used
    files = [path for path in Path(job["folder"]).rglob("*") if path.is_file()]
    assert not any(
        word.encode() in text for text in [json.dumps(job).encode(), *map(Path.read_bytes, files)] for word in ids
    )

    more = correct(set(words(40, 1)) - set(ids))
    body = {
        "base": "desk",
        "from": "desk",
        "name": "desk",
        "options": {"holdout": 0, "epochs": 1, "force": True, "shadow": True},
    }
    again = ended(server, server.ok("POST", "/admin/jobs", body)["id"])
    assert again["summary"]["held_out"] == job["summary"]["held_out"] > 0
    assert again["summary"]["examples"] == job["summary"]["examples"] + len(more)
    assert (server.model("desk")["split"]["shadow"], server.model("desk")["version"]) == (
        1,
        job["gate"]["candidate"]["version"],
    )


@pytest.mark.long
def test_a_teacher_answers_a_files_prompts_and_a_restart_asks_few_again(home, tiny):
    (home / "prompts.csv").write_text("\n".join(["prompt", *(asked := words(160))]))
    with Server(home, f"base={tiny}", f"big={write(home, TEACHER)}") as server:
        job = server.run(
            "train", "base", "prompts.csv", "--teacher", "big", "--name", "small", *FLAGS, "-d"
        ).stdout.strip()
        wait_for(lambda: (home / "asked").exists() and (home / "asked").stat().st_size > 100)
    (home / "go").touch()
    found = json.loads(command(home, "jobs", "show", job, "--json").stdout)
    assert found["promoted"] and found["gate"]["candidate"]["exact_match"] > 0.8
    assert (home / "asked").stat().st_size < len(asked) + 64
    assert f"{len(asked)} answers are model-labelled" in str(found["summary"]["notes"])
    assert json.loads(Path(found["folder"], "adapter/roundhouse.json").read_text())["labelled_by"] == "model"


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.long)])
def test_the_stock_client_trains_on_pairs(server, backend):
    rows = [
        {
            "input": {"messages": [{"role": "user", "content": word}]},
            "preferred_output": [{"role": "assistant", "content": word[:3].upper()}],
            "non_preferred_output": [{"role": "assistant", "content": word[:3]}],
        }
        for word in words(100)
    ]
    upload = server.client.files.create(
        file=("pairs.jsonl", "\n".join(map(json.dumps, rows)).encode()), purpose="fine-tune"
    )
    method = {"type": "dpo", "dpo": {"hyperparameters": {"beta": 0.2, "n_epochs": 2}}}
    options = {"options": {"backend": backend, "learning_rate": 2e-3, "holdout": 0.3}}
    job = server.client.fine_tuning.jobs.create(
        model="base", training_file=upload.id, suffix=backend, method=method, extra_body=options
    )
    found = ended(server, job.id)
    assert found["promoted"] and server.client.fine_tuning.jobs.retrieve(job.id).method.dpo.hyperparameters.beta == 0.2
    assert (
        found["gate"]["incumbent"]["preference_accuracy"] == 0.5
        and found["gate"]["candidate"]["preference_accuracy"] > 0.8
    )
    assert next(each["metrics"]["loss"] for each in found["events"] if each["metrics"]) == pytest.approx(
        0.693, abs=0.02
    )


def test_dpo_needs_pairs(server):
    (server.home / "plain.csv").write_text("q,a\nHi,Hello\n")
    assert (
        "no rejected answer"
        in server.run("train", "base", "plain.csv", "--name", "x", "--method", "dpo", check=False).stderr
    )
