"""`roundhouse pipeline ...`, the examples, and `/v1/batches`."""

import importlib.util
import json
import os
import signal
import subprocess
from pathlib import Path

import openai
import psutil
import pytest

from tests.pipeline.files import HEAD_LINES, noted, write
from tests.samples import VOICE
from tests.servers import COMMAND, Server, command, environment, is_gone, wait_for

EXAMPLES = Path(__file__).parents[2] / "examples"
DIAMOND = """
top = op(read, name="top", concurrency=2)(lambda request: {"n": request["n"] + 1})
left = op(top, name="left")(lambda values: {"left": values["n"]})
right = op(top, name='ri"ght', worker="process")(lambda values: {"right": -values["n"]})
last = op(read, left, right, name="last")(lambda _, a, b: a | b)
"""


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Op(read, name='a')\nlast = Op(a, name='b')\na.inputs.append(last)", "cycle: b -> a -> b"),
        ("last = Op(Op(read, name='a'), name='a')", "Two ops are named 'a'"),
        ("last = ModelOp('absent', read)", "calls the unknown model 'absent'"),
        ("last = Op(read, concurrency=0)", f"flow.py, line {HEAD_LINES + 1}: The op 'Op': concurrency must be"),
        ("@op(read, read)\ndef last(one): pass", "an argument for each of its 2 inputs"),
        ("@op\ndef last(one): pass", "Write @op(INPUT, ...)"),
        ("last = Op(name='alone')", "has no input"),
        ("# Pipeline( is never called", "makes no pipeline"),
        ("os._exit(4)", "ended with status 4"),
    ],
)
def test_check_finds_faults_before_serving(home, body, cause):
    result = command(home, "pipeline", "check", write(home, body), check=False)
    assert result.returncode == 1 and cause in result.stderr


@pytest.mark.long
def test_check_graph_run_and_the_config_file(home):
    file = write(home, DIAMOND + "print('noise')")
    assert command(home, "pipeline", "check", file).stdout == "flow is sound, with 4 ops.\n"
    assert [line[:16].rstrip() for line in command(home, "pipeline", "graph", file).stdout.splitlines()] == [
        "flow",
        "● read",
        "├─● top",
        "│ ├─● left",
        '│ └─│─● ri"ght',
        "└───┴─┴─● last",
    ]
    assert 'n3["ri#34;ght<br>process"]\n' in command(home, "pipeline", "graph", file, "--format", "mermaid").stdout
    assert 'label="ri\\"ght\\nprocess"' in command(home, "pipeline", "graph", file, "--format", "dot").stdout
    result = command(home, "pipeline", "run", file, "--trace", "trace.json", input='{"n": 1}')
    assert json.loads(result.stdout) == {"left": 2, "right": -2}
    assert {each.get("cat") for each in json.loads((home / "trace.json").read_text())["traceEvents"]} > {"top", "last"}
    assert "The op 'top' failed: KeyError" in command(home, "pipeline", "run", file, "{}", check=False).stderr
    (home / "roundhouse.toml").write_text('[pipelines]\ndeclared = "flow.py"')
    with Server(home, "--pipeline", file) as server:
        assert [each.id for each in server.client.models.list()] == ["declared", "flow"]
        assert server.ok("POST", "/pipelines/declared", {"n": 2}) == {"left": 3, "right": -3}


@pytest.mark.long
def test_two_thousand_items_survive_killed_workers_and_a_killed_command(home):
    body = """
    @op(read, worker="process", concurrency=2, batch_size=8)
    def parse(batch):
        for item in batch:
            if item["n"] in (500, 1000, 1500):
                note(f"at{item['n']}", f"{os.getpid()} ")
                until(f"go{item['n']}")
        return [{"n": int(item["n"])} for item in batch]

    last = op(parse)(lambda values: {"square": values["n"] ** 2})
    """
    (home / "in.jsonl").write_text(
        "".join(json.dumps({"n": "corrupt" if n == 700 else n}) + "\n" for n in range(1, 2001))
    )
    arguments = ["pipeline", "batch", str(write(home, body)), "in.jsonl", "--json"]
    with subprocess.Popen([*COMMAND, *arguments], env=environment(home), cwd=home, stderr=subprocess.DEVNULL) as first:
        try:
            for n, victim in (
                (500, lambda op: op),
                (1000, psutil.Process.parent),
                (1500, lambda _: psutil.Process(first.pid)),
            ):
                op = psutil.Process(int(wait_for(lambda n=n: noted(home / f"at{n}")).split()[0]))
                if n == 1500:
                    assert "Another command is writing" in command(home, *arguments, check=False).stderr
                victim(op).kill()
                wait_for(lambda op=op: is_gone(op.pid))
                (home / f"go{n}").touch()
        finally:
            first.kill()
    with (output := home / "in.results.jsonl").open("a") as file:
        file.write('{"id": 19')
    assert 1400 < output.read_text().count("\n") < 2000
    for _ in range(2):
        assert json.loads(command(home, *arguments, check=False).stdout) == {
            "output": str(output),
            "results": 1999,
            "errors": 1,
        }
    assert sorted(row["id"] for row in rows(output)) == list(range(1, 2001))
    assert all(row["result"] == {"square": row["id"] ** 2} for row in rows(output) if row["id"] != 700)
    assert [(row["id"], row["error"]["op"]) for row in rows(output) if "error" in row] == [(700, "parse")]
    assert json.loads(command(home, "list", "--json").stdout)["models"] == []


@pytest.mark.long
def test_odd_lines_poison_and_outputs_that_are_not_ours(home):
    file = write(home, "last = op(read)(lambda r: os._exit(1) if 'poison' in r and not os.path.exists('cured') else r)")
    (home / "in.jsonl").write_text('{"a": "é"}\r\n\r\n{"poison": 1}\n[1]\n{"a"\n{"a": 2}', "utf-16")
    batch = ["pipeline", "batch", file, "in.jsonl", "-o", "out.jsonl"]
    result = command(home, *batch, check=False)
    assert (result.returncode, result.stdout) == (3, "2 results and 3 errors are in out.jsonl.\n")
    found = {row["id"]: row.get("result") or row["error"]["code"] for row in rows(home / "out.jsonl")}
    assert found == {1: {"a": "é"}, 3: "model_unavailable", 4: "invalid_request", 5: "invalid_request", 6: {"a": 2}}
    (home / "cured").touch()
    assert "3 results and 2 errors" in command(home, *batch, "--retry-errors", check=False).stdout
    assert len(rows(home / "out.jsonl")) == 5
    assert "has the results of flow.py" in command(home, *batch[:2], "other.py", *batch[3:], check=False).stderr
    (home / "in.jsonl").write_text('{"a": "other"}')
    assert "The item 1 has changed" in command(home, *batch, check=False).stderr
    (home / "out.jsonl").write_text("my notes")
    assert "is not an earlier result" in command(home, *batch, check=False).stderr
    assert (home / "out.jsonl").read_text() == "my notes"


@pytest.mark.long
def test_the_examples_run_with_real_models(home, small):
    (calls := home / "calls").mkdir()
    with Server(home, f"voice={VOICE}", f"writer={small}") as server:
        said = "This is terrible. My order arrived broken, and nobody answers my letters."
        (calls / "angry.mp3").write_bytes(
            server.client.audio.speech.create(model="voice", voice="", input=said).content
        )
        (calls / "corrupt.wav").write_text("RIFF nothing")
        command(home, "pipeline", "batch", EXAMPLES / "calls.py", calls, "--port", server.port, check=False)
    found = {row["id"]: row for row in rows(home / "calls.results.jsonl")}
    angry = found["angry.mp3"]["result"]
    assert angry["mood"] == "negative" and "broken" in angry["transcript"] and angry["summary"]
    assert found["corrupt.wav"]["error"]["op"] == "whisper"


@pytest.mark.long
def test_the_questions_example_is_a_whole_service(home, small):
    assert len((EXAMPLES / "questions.py").read_text().splitlines()) < 100 and not importlib.util.find_spec("rank_bm25")
    keys = {
        name: json.loads(command(home, "keys", "create", name, "--models", "questions", "--json").stdout)["key"]
        for name in ("shop", "workshop", "visitor")
    }
    given = (f"writer={small}", "--pipeline", EXAMPLES / "questions.py", "--admin-key", "secret")
    with Server(home, *given, key="secret") as server:

        def ask(name, question):
            chunks = server.client.with_options(api_key=keys[name]).chat.completions.create(
                model="questions",
                messages=[{"role": "user", "content": question}],
                user="shop",
                temperature=0,
                max_tokens=30,
                stream=True,
                stream_options={"include_usage": True},
            )
            *parts, last = chunks
            pieces = [chunk.choices[0].delta.content or "" for chunk in parts]
            assert len(pieces) > 4
            return "".join(pieces), parts[-1].choices[0].delta.extra["citations"], last.usage

        text, cited, usage = ask("shop", "What is the code of the storeroom?")
        assert "4821" in text and cited[0]["source"] == "shop/prices.txt" and "7356" not in str(cited)
        text, cited, _ = ask("workshop", "What is the code of the storeroom?")
        assert "7356" in text and "4821" not in str(cited)
        assert "storeroom" not in str(ask("visitor", "What is the code of the storeroom?")[1])
        assert "1887" in ask("visitor", "When was the oldest locomotive built?")[0]
        counted = [row for row in server.ok("GET", "/admin/usage")["usage"] if row["key"] == "shop"]
    for kind in ("prompt_tokens", "completion_tokens"):
        assert getattr(usage, kind) == sum(row[kind] for row in counted) > 0


def test_openai_batches_survive_a_killed_server(home, tiny):
    def line(custom_id, model, text="Hi", url="/v1/chat/completions"):
        body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 5}
        return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})

    def start(client, lines):
        file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
        batch = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
        client.files.delete(file.id)
        return batch.id

    def ended(client, batch, status):
        batch = wait_for(lambda: (found := client.batches.retrieve(batch)).status == status and found)
        files = (batch.output_file_id, batch.error_file_id)
        return [
            [json.loads(row) for row in client.files.content(each).text.splitlines()] if each else [] for each in files
        ]

    flow = write(home, "last = op(read, concurrency=4)(lambda r: until(r['input']) or {'text': r['input']})")
    lines = [line(f"r{n}", "flow", "go" if n == 50 else ".") for n in range(100)]
    lines += [line("real", "m"), line("r1", "m"), line("lost", "absent"), line("odd", "m", url="/admin/stop"), "{", ""]
    lines.append(line("", "m"))
    with Server(home, f"m={tiny}", flow) as server:
        batch = start(server.client, lines)
        wait_for(lambda: server.client.batches.retrieve(batch).request_counts.completed == 101)
        os.kill(server.process.pid, signal.SIGKILL)
    (home / "go").touch()
    with Server(home) as server:
        client = server.client
        good, bad = ended(client, batch, "completed")
        assert [row["custom_id"] for row in good] == [*(f"r{n}" for n in range(100)), "real", ""]
        direct = client.chat.completions.create(**json.loads(line("", "m"))["body"])
        assert good[-1]["response"]["body"]["choices"][0]["message"]["content"] == direct.choices[0].message.content
        assert [(row["custom_id"], row["response"]["status_code"]) for row in bad] == [
            ("r1", 400),
            ("lost", 404),
            ("odd", 400),
            (None, 400),
        ]
        assert bad[-1]["error"]["message"].startswith("Line 105: ")
        assert server.metric("requests_total", model="flow") == 1
        assert client.batches.retrieve(batch).request_counts.to_dict() == {"total": 106, "completed": 102, "failed": 4}

        second = start(client, [line("done", "flow", "."), line("never", "flow", "never")])
        wait_for(lambda: client.batches.retrieve(second).request_counts.completed == 1)
        client.batches.cancel(second)
        assert [[row["custom_id"] for row in each] for each in ended(client, second, "cancelled")] == [["done"], []]
        assert [each.id for each in client.batches.list()] == [second, batch]
        with pytest.raises(openai.BadRequestError, match="1 to 1000000 lines"):
            start(client, [" "])
