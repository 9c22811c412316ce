"""Real jobs on a small generated model, from a table to a served name."""

import csv
import json
import random
import re
import tomllib
from pathlib import Path

import numpy as np
import openai
import peft
import psutil
import pytest
import transformers
from safetensors.numpy import load_file

from tests.checkpoints import make_model, reference, reference_logits, some_tokens
from tests.gguf_files import converted, needs_llama_server, quantize
from tests.pipeline.files import SCORER, write, write_module
from tests.servers import Server, command, free_port, is_gone, wait_for

OPTIONS = {"learning_rate": 1e-2, "epochs": 5, "holdout": 0.2, "threads": 1}
OWN_TRAINER = """
import json, pathlib, shutil, subprocess, sys, time, tomllib
job = tomllib.loads(pathlib.Path(sys.argv[2]).read_text())
if job["seed"] == 1:
    raise MemoryError("the real cause")
if job["seed"] == 2:
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True)
    print(json.dumps({"step": 1, "total_steps": 9, "loss": 1.0}), file=open("progress.jsonl", "a"), flush=True)
    time.sleep(300)
shutil.copytree(ADAPTER, job["output_dir"])
"""


def table(path, *, shuffled=False, rows=160):
    """Whether a word's last letter is a or b, as Y or N."""
    rng = random.Random(0)
    words = ["".join(rng.choices("cdef", k=5)) + rng.choice("ab") for _ in range(rows)]
    # Mostly one label, so that a model which always guesses it beats the good one on loss and on exact match.
    labels = [rng.choice("YYYYYN") if shuffled else "Y" if word[-1] == "a" else "N" for word in words]
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("Question", "Answer"), *zip(words, labels, strict=True)])
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return table(tmp_path_factory.mktemp("data") / "words.csv")


@pytest.fixture(scope="module")
def server(new_home, tiny, adapters):
    home = new_home()
    (home / "own.py").write_text(OWN_TRAINER.replace("ADAPTER", repr(str(adapters[0]))))
    (home / "roundhouse.toml").write_text('[trainers]\nown = "own.py"\n')
    with Server(home, f"base={tiny}") as server:
        yield server


def submit(server, data, name, base="base", **options):
    return server.ok(
        "POST", "/admin/jobs", {"base": base, "data": str(data), "name": name, "options": OPTIONS | options}
    )["id"]


def until(server, job, condition=lambda job: job["phase"] is None):
    return wait_for(
        lambda: (condition(found := server.ok("GET", f"/admin/jobs/{job}")) or not found["phase"]) and found, 240
    )


def weights(job):
    return np.concatenate(
        [
            each.ravel()
            for _, each in sorted(load_file(Path(job["folder"], "adapter/adapter_model.safetensors")).items())
        ]
    )


@pytest.fixture(scope="module")
def trained(server, data):
    upload = server.client.files.create(file=data, purpose="fine-tune")
    options = {"extra_body": {"options": OPTIONS}, "metadata": {"team": "a"}}
    job = server.client.fine_tuning.jobs.create(model="base", training_file=upload.id, suffix="tuned", **options)
    assert (job.status, job.fine_tuned_model) == ("validating_files", None)
    return until(server, job.id)


def test_the_stock_client_trains_and_the_name_answers(server, trained, data):
    assert server.model("tuned")["state"] == "ready"
    jobs = server.client.fine_tuning.jobs
    job = jobs.retrieve(trained["id"])
    assert (job.status, job.fine_tuned_model, job.hyperparameters.n_epochs) == ("succeeded", "tuned", 5), trained[
        "error"
    ]
    assert job.promoted and job.metadata == {"team": "a"} and job.id in [each.id for each in jobs.list(limit=1)]
    assert [each.id for each in jobs.list(metadata={"team": "a"})] == [job.id] and not jobs.list(
        metadata={"team": "b"}
    ).data
    steps = [event.data["step"] for event in jobs.list_events(job.id, limit=7) if event.type == "metrics"]
    assert steps == list(range(trained["summary"]["steps"], 0, -1))
    assert [(each.fine_tuned_model_checkpoint, each.step_number) for each in jobs.checkpoints.list(job.id)] == [
        ("tuned", steps[0])
    ]
    for word, label in (("fffffa", "Y"), ("cccccb", "N")):
        [choice] = server.client.chat.completions.create(
            model="tuned", messages=[{"role": "user", "content": word}], max_tokens=9
        ).choices
        assert (choice.message.content, choice.finish_reason) == (label, "stop")
    assert server.model("tuned")["pids"] == server.model("base")["pids"]
    gate = trained["gate"]
    assert (
        gate["incumbent"]["exact_match"] == 0 and gate["candidate"]["exact_match"] > 0.9 and len(gate["samples"]) == 5
    )

    assert server.client.files.content(job.training_file).read() == data.read_bytes()
    assert [each.filename for each in server.client.files.list()] == ["words.csv"]
    assert server.client.files.delete(job.training_file).deleted
    with pytest.raises(openai.NotFoundError):
        jobs.create(model="base", training_file=job.training_file)


def test_the_gate_measures_what_transformers_does(trained, tiny):
    tokenizer, model, total = transformers.AutoTokenizer.from_pretrained(tiny), reference(tiny), []
    for line in Path(trained["folder"], "heldout.jsonl").read_text().splitlines():
        tokens = tokenizer.apply_chat_template(json.loads(line)["messages"])["input_ids"]
        logits = reference_logits(model, tokens)[-3:-1]
        total += list(np.log(np.exp(logits).sum(1)) - logits[[0, 1], tokens[-2:]])
    assert trained["gate"]["incumbent"]["loss"] == pytest.approx(np.mean(total), rel=0.01)  # it is served in 8 bits


@pytest.mark.long
def test_exports_load_in_peft_and_transformers(server, trained, tiny, tmp_path):
    command(server.home, "export", "tuned", tmp_path / "adapter", "--port", server.port)
    command(server.home, "export", "tuned", tmp_path / "merged", "--merged", "--port", server.port)
    tokens, tuned = some_tokens(20), peft.PeftModel.from_pretrained(reference(tiny), tmp_path / "adapter")
    np.testing.assert_allclose(
        reference_logits(reference(tmp_path / "merged"), tokens), reference_logits(tuned, tokens), atol=2e-3
    )
    provenance = json.loads((tmp_path / "adapter/roundhouse.json").read_text())
    assert (provenance["base"], len(provenance["data_sha256"])) == (str(tiny), 64)
    assert (tmp_path / "adapter/chat_template.jinja").read_text() == transformers.AutoTokenizer.from_pretrained(
        tmp_path / "merged"
    ).chat_template
    assert (
        "not an empty" in command(server.home, "export", "tuned", tmp_path, "--port", server.port, check=False).stderr
    )


@pytest.mark.long
def test_shuffled_labels_do_not_replace_a_good_version(server, trained, tmp_path):
    good = server.model("tuned")["version"]
    job = until(server, submit(server, table(tmp_path / "bad.csv", shuffled=True), "tuned"))
    assert (job["status"], job["promoted"], server.model("tuned")["version"]) == ("succeeded", False, good)
    assert "as if the labels were shuffled" in job["events"][-1]["message"] and server.ask(job["served_as"])[0] != good
    command(server.home, "jobs", "promote", job["id"], "--split", 0.5, "--port", server.port)
    assert server.model("tuned")["split"]["version"] == job["gate"]["candidate"]["version"]
    assert server.ok("POST", "/admin/rollback", {"name": "tuned"})["version"] == good


@pytest.mark.long
def test_a_better_version_replaces_a_worse_one(server, trained, data, adapters):
    server.put("worse", adapters[0])
    job = until(server, submit(server, data, "worse", epochs=4, split=0.1))
    assert job["promoted"] and job["events"][-1]["message"].startswith("Promoted to 10% of worse: ")
    server.ok("POST", "/admin/split", {"name": "worse", "weight": 1})
    assert len(server.model("worse")["history"]) == 1


@pytest.mark.long
def test_a_name_is_trained_and_judged_with_its_behaviour(server, data, tiny):
    server.put("desk", tiny, system="Say Y or N.", template="{% for m in messages %}{{ m.content }}|{% endfor %}")
    job = until(server, submit(server, data, "desk", trainer="own", force=True))
    first, model = json.loads(Path(job["folder"], "train.jsonl").read_text().partition("\n")[0]), server.model("desk")
    assert server.ok("POST", "/detokenize", {"model": "base", "tokens": first["tokens"]})["content"].startswith(
        "Say Y or N.|"
    )
    assert (model["version"], model["settings"]["system"]) == (job["gate"]["candidate"]["version"], "Say Y or N.")
    held = [json.loads(line)["messages"] for line in Path(job["folder"], "heldout.jsonl").read_text().splitlines()]
    losses = []
    for question, answer in held:
        text = f"Say Y or N.|{question['content']}|{answer['content']}|<|end|>"
        body = {"model": "base", "prompt": text, "max_tokens": 0, "echo": True, "logprobs": 0}
        losses += server.ok("POST", "/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][-3:]
    assert job["gate"]["incumbent"]["loss"] == pytest.approx(-np.mean(losses), abs=1e-3)


@pytest.mark.long
def test_two_processes_learn_what_one_does(server, data):
    one, two = (until(server, submit(server, data, f"pair{n}", processes=n, backend="torch")) for n in (1, 2))
    assert one["promoted"] and two["promoted"], two["error"]
    np.testing.assert_allclose(losses_of(two)[:5], losses_of(one)[:5], rtol=1e-2)


def losses_of(job):
    return [event["metrics"]["loss"] for event in job["events"] if event["metrics"]]


@pytest.mark.parametrize("method", [pytest.param("sft", marks=pytest.mark.long), "dpo"])
@pytest.mark.long
def test_both_trainers_continue_an_adapter_alike(server, tiny, adapters, method, tmp_path):
    server.put("begun", adapters[0], strategy="cpu fp32")
    rows = [{"prompt": f"Is {n} odd?", "chosen": "NY"[n % 2], "rejected": "YN"[n % 2] * 2} for n in range(24)]
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"method": method, "epochs": 2, "learning_rate": 1e-3}
    own, other = (
        until(server, submit(server, data, "alike", "begun", **options, **more)) for more in ({}, {"precision": "fp32"})
    )
    assert "the cpu trainer, since no GPU is used" in str(own["events"]), own["error"]
    assert "the torch trainer, since a precision was asked for" in str(other["events"]), other["error"]
    assert len(losses_of(own)) == 6
    np.testing.assert_allclose(losses_of(own), losses_of(other), rtol=2e-3)
    refused = until(server, submit(server, data, "alike", backend="cpu", processes=2))
    assert "cannot take this job, since several processes" in refused["error"]


@needs_llama_server
@pytest.mark.long
def test_a_gguf_file_is_tuned_as_it_is_served(server, cache, tmp_path):
    server.put("file", quantize(converted(cache)["smol"], "Q4_K_M", "--allow-requantize"))
    rows = "".join(f"What is {n} called?,{'Bob' if n % 2 else 'Ann'} {n}\n" for n in range(60))
    (data := tmp_path / "names.csv").write_text(f"question,answer\n{rows}")
    job = until(server, submit(server, data, "filed", "file", learning_rate=1e-3, epochs=2, threads=None))
    assert job["promoted"] and job["gate"]["candidate"]["loss"] < 0.2 * job["gate"]["incumbent"]["loss"], job["error"]
    assert server.model("filed")["pids"] == server.model("file")["pids"]
    assert "cannot read a GGUF file" in until(server, submit(server, data, "filed", "file", backend="torch"))["error"]


@pytest.mark.long
def test_a_job_continues_from_a_names_adapter_and_the_name_remembers_what_to_keep(server, trained, data, tmp_path):
    """The new rows turn the labels round, and are in two files."""
    server.run("cp", "tuned", "desk2")
    header, *rows = data.read_text().translate(str.maketrans("YN", "NY")).splitlines()
    for index in (0, 1):
        (tmp_path / f"{index}.csv").write_text("\n".join([header, *rows[index::2]]))
    flags = [part for key, value in OPTIONS.items() for part in ("--set", f"{key}={value}")]
    arguments = ["train", "desk2", tmp_path / "0.csv", tmp_path / "1.csv", "--name", "desk2", *flags]
    keep = table(tmp_path / "keep.csv", rows=8)
    job = json.loads(server.run(*arguments, "--keep", keep, "--mix", 0.05, "--json").stdout)
    assert job["summary"]["examples"] == trained["summary"]["examples"] and "mixed in" in str(job["summary"]["notes"])
    assert job["gate"]["incumbent"]["version"] == trained["gate"]["candidate"]["version"]
    assert not job["promoted"] and "0 of the 8 examples to keep right" in job["gate"]["reason"]
    shown = server.run("train", "desk2", data, "--name", "desk2", "--learning-rate", 1e-9, "--epochs", 1).stdout
    assert shown.startswith("Not promoted") and "Examples to keep: 8 of 8 right before, 8 now." in shown
    assert "[[Y<|end|>]]" in server.run("data", "preview", data, "--base", "desk2", "-n", 9).stdout
    assert "has the rank 16" in until(server, submit(server, data, "x", "desk2", rank=4))["error"]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.long)])
def test_mixed_in_answers_have_no_loss_while_the_model_is_still_its_base(server, tmp_path, backend):
    options = {"learning_rate": 1e-9, "epochs": 1, "holdout": 0, "batch_size": 1, "mix": 1.5, "backend": backend}
    options |= {"precision": "fp32"} if backend == "torch" else {}
    job = until(server, submit(server, table(tmp_path / "few.csv", rows=6), f"mixed-{backend}", force=True, **options))
    losses = sorted(each["metrics"]["loss"] for each in job["events"] if each["metrics"])
    assert [each < 0.01 for each in losses] == [True] * 9 + [False] * 6, job["error"]


def test_bad_rows_fail_a_job_before_any_weights_load(server, tmp_path):
    (tmp_path / "bad.csv").write_text(f"q,a\nfine,yes\nempty,\n{'long' * 30},yes\n")
    job = until(server, submit(server, tmp_path / "bad.csv", "x", max_length=64))
    assert job["status"] == "failed" and "line 3: its a is empty; line 4: it has" in job["error"]
    assert not Path(job["folder"], "job.toml").exists()
    for options, named in (
        ({"trainer": "/bin/sh"}, "registered"),
        ({"epoch": 1}, "Did you mean epochs"),
        ({"rank": 0}, "rank"),
    ):
        body = {"base": "base", "data": str(tmp_path / "bad.csv"), "name": "x", "options": options}
        status, answer, _ = server.http("POST", "/admin/jobs", body)
        assert status == 400 and named in answer["error"]["message"]


@pytest.mark.long
def test_registered_trainers_queue_cancel_fail_and_succeed(server, data, tmp_path):
    before = set(server.workers())
    stuck, failing = (submit(server, data, "own", trainer="own", seed=seed) for seed in (2, 1))
    few = submit(server, table(tmp_path / "few.csv", rows=12), "own", trainer="own")
    assert until(server, stuck, lambda job: job["progress"])["status"] == "running"
    assert until(server, few, lambda job: job["phase"] == "waiting for earlier jobs")["status"] == "queued"
    tree = set(server.workers()) - before
    assert len(tree) == 4 and all(psutil.Process(pid).nice() == min(19, psutil.Process().nice() + 15) for pid in tree)
    jobs = server.client.fine_tuning.jobs
    assert jobs.pause(few).status == jobs.pause(few).status == "paused" and jobs.resume(few).status == "queued"
    assert server.client.fine_tuning.jobs.cancel(stuck).status == "cancelled" and all(map(is_gone, tree))
    assert "MemoryError: the real cause" in until(server, failing)["error"]
    kept = until(server, few)
    assert not kept["promoted"] and "too few rows" in kept["gate"]["reason"]
    assert "cancelled" in command(server.home, "jobs", "--port", server.port).stdout
    command(server.home, "jobs", "rm", few, "--port", server.port)
    assert not Path(kept["folder"]).exists() and server.ask(kept["served_as"])


@pytest.mark.long
@pytest.mark.parametrize(("backend", "epochs"), [("cpu", 100), ("torch", 5)])
def test_a_job_gives_way_and_survives_kills_with_the_same_result(backend, epochs, home, tiny, data, server):
    options = {"backend": backend, "epochs": epochs, "learning_rate": 0.05 / epochs}
    undisturbed = until(server, submit(server, data, f"calm-{backend}", **options))

    def advanced(job, step):
        return until(
            server, job, lambda found: found["phase"] == "training" and (found["progress"] or {}).get("step", 0) > step
        )

    with Server(home, "--memory", "1.5GiB") as server:
        server.put("large", tiny, kv_cache="1GiB")
        spare = 3 * 2**29 - server.model("large")["memory"]["ram"]
        server.put("large", tiny, kv_cache=2**30 + spare - 2**25)  # which leaves too little for either trainer
        job = submit(server, data, "tuned", str(tiny), checkpoint_seconds=0, **options)
        step = advanced(job, 3)["progress"]["step"]
        assert server.model("large")["state"] == "unloaded"
        assert server.ask("large")  # which takes the memory back
        assert until(server, job, lambda found: found["phase"] == "waiting for memory")["status"] == "queued"
        server.ok("POST", "/admin/unload", {"name": "large"})
        step = advanced(job, step + 8)["progress"]["step"]
        psutil.Process(server.workers()[-1]).kill()
        advanced(job, step + 8)
        jobs = server.client.fine_tuning.jobs
        assert jobs.checkpoints.list(job).data
        tree, step = server.workers(), server.ok("GET", f"/admin/jobs/{job}")["progress"]["step"]
        assert jobs.pause(job).status == "paused" and all(map(is_gone, tree))
    with Server(home, "--memory", "1.5GiB") as server:
        jobs = server.client.fine_tuning.jobs
        assert server.ok("POST", "/admin/prune", {}) and jobs.retrieve(job).status == "paused"
        jobs.resume(job)
        advanced(job, step + 3)
        tree = server.workers()
    wait_for(lambda: all(map(is_gone, tree)), 10)
    assert "waiting for a server" in command(home, "jobs", "--port", server.port).stdout
    result = command(home, "jobs", "show", job, "--json", "--port", server.port)  # with no server running
    assert result.stderr.count("Resuming after step") == 4
    assert weights(json.loads(result.stdout)).tobytes() == weights(undisturbed).tobytes()


def test_a_preview_holds_examples_to_the_bases_context(home, tmp_path):
    base = make_model(tmp_path / "base", max_position_embeddings=512)
    (home / "rows.csv").write_text(f"question,answer\nHi,Hello\n{'long ' * 200},Yes\n")
    assert "the limit is 512" in command(home, "data", "preview", "rows.csv", "--base", base, check=False).stderr


@pytest.mark.long
def test_train_needs_no_server_and_reads_plain_text_and_a_toml(home, tiny):
    (home / "notes.txt").write_text("\n\n".join(f"The train to platform {number} is late." for number in range(60)))
    (home / "job.toml").write_text(
        f"base = '{tiny}'\ndata = 'notes.txt'\nname = 'notes'\nlearning_rate = 0.01\nepoch = 3\n"
    )
    assert "line 5" in command(home, "train", "job.toml", check=False).stderr
    (home / "job.toml").write_text((home / "job.toml").read_text().replace("epoch", "epochs"))
    assert (
        "[[he train to platform 0 is late.<|end|>]]"
        in command(home, "data", "preview", "notes.txt", "--base", tiny).stdout
    )
    result = command(home, "train", "job.toml", "--epochs", 10, "--port", free_port())
    assert "Promoted to notes" in result.stdout and "examples/s" in result.stderr
    # Plain text has no question, so no answer that could match.
    assert re.search(r"ON 10 HELD OUT +VERSION +LOSS\n", result.stdout)
    assert tomllib.loads(next(home.glob("jobs/*/job.toml")).read_text())["epochs"] == 10
    with Server(home) as server:
        assert server.ask("notes", prompt="The train to", max_tokens=9)[1] == " platform"


@pytest.mark.long
def test_a_job_that_is_cancelled_while_it_is_judged_serves_nothing(server, data, tmp_path):
    """The present version is a pipeline, so the test can hold up its loading, and with that the judging."""
    flow = write(tmp_path, "until('go')\nlast = read")
    (tmp_path / "go").touch()
    server.put("held", flow)
    server.ok("POST", "/admin/unload", {"name": "held"})
    (tmp_path / "go").unlink()
    job = submit(server, data, "held", trainer="own", seed=3, force=True)
    wait_for(lambda: server.model("held")["state"] == "loading")
    assert server.ok("POST", f"/admin/jobs/{job}/cancel", {})["served_as"] is None
    (tmp_path / "go").touch()
    assert [each.id for each in server.client.models.list() if each.id.startswith("held")] == ["held"]
    assert server.model("held")["engine"] == "pipeline"
    reason = until(server, submit(server, data, "held", trainer="own", seed=3))["gate"]["reason"]
    assert "the present version cannot answer enough of the" in reason


def test_a_chat_model_does_not_take_the_name_of_another_kind(server, data, tmp_path):
    server.put("scorer", write_module(tmp_path / "it", SCORER))
    body = {"base": "base", "data": str(data), "name": "scorer"}
    assert "could not use a chat model" in server.refused("/admin/jobs", body)
