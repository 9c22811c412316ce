"""A batch is tied to its input and its versions."""

import json
import subprocess

import numpy as np
import pytest

from roundhouse.engines.user_values import to_wire
from tests.pipeline.files import noted, write
from tests.servers import COMMAND, Server, command, environment, wait_for


@pytest.fixture(scope="module")
def server(new_home):
    with Server(new_home()) as server:
        yield server


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def inner(folder, text):
    """A pipeline that says `text`, once there is the file that its input names."""
    return write(
        folder, f"last = op(read)(lambda r: note('asked') or until(r['input']) or {{'text': '{text}'}})", "inner.py"
    )


@pytest.mark.long
def test_a_run_keeps_its_versions_and_a_later_one_tells_of_a_change(server, tmp_path):
    old = server.put("inner", inner(tmp_path, "old"))["version"]
    (source := tmp_path / "in.jsonl").write_text('{"input": "go"}\n' * 3)
    arguments = ["pipeline", "batch", write(tmp_path, "last = ModelOp('inner', read)"), source, "--port", server.port]
    with subprocess.Popen([*COMMAND, *map(str, arguments), "--concurrency=1"], env=environment(server.home)) as run:
        try:
            wait_for(lambda: noted(tmp_path / "asked"))
            new = server.put("inner", inner(tmp_path, "new"))["version"]
        finally:
            (tmp_path / "go").touch()
    assert run.returncode == 0
    source.write_text('{"input": "go"}\n' * 4)
    assert f"of inner in version {old}, and it is now {new}" in command(server.home, *arguments, check=False).stderr
    command(server.home, *arguments, "--mix-versions")
    found = [(row["result"]["text"], row["versions"]["inner"]) for row in rows(tmp_path / "in.results.jsonl")]
    assert found == [("old", old)] * 3 + [("new", new)]
    write(tmp_path, "last = ModelOp('inner', read, name='edited')")
    assert "of flow.py in version" in command(server.home, *arguments, check=False).stderr
    source.write_text('{"input": "go"}\n')
    assert "item 2, which is no longer in the input" in command(server.home, *arguments, check=False).stderr


def test_linked_folders_masks_and_a_change_in_the_middle_of_a_file(server, tmp_path):
    for name in ("in", "far"):
        (tmp_path / name).mkdir()
    (tmp_path / "in/linked").symlink_to(tmp_path / "far")
    (tmp_path / "far/a.bin").write_bytes(bytes(300_000))
    server.put(
        "masks", write(tmp_path, "import numpy\nlast = op(read)(lambda _: {'a': numpy.ma.masked_less([[1, -1]], 0)})")
    )
    arguments = ["pipeline", "batch", "masks", tmp_path / "in", "--port", server.port]
    command(server.home, *arguments)
    assert [(row["id"], row["result"]) for row in rows(tmp_path / "in.results.jsonl")] == [
        ("linked/a.bin", {"a": [[1, None]]})
    ]
    (tmp_path / "far/a.bin").write_bytes(bytes(150_000) + b"x" + bytes(149_999))
    assert "linked/a.bin has changed" in command(server.home, *arguments, check=False).stderr
    assert to_wire([np.ma.masked_less([1.5, -1], 0), np.ma.masked]) == [[1.5, None], None]


def test_the_output_of_an_earlier_release_is_resumed(server, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"a": 1}\n{"a": 2}\n')
    row = {"id": 1, "result": "kept", "pipeline": "same", "fingerprint": "f9d86028c6e0"}
    (output := tmp_path / "in.results.jsonl").write_text(json.dumps(row) + "\n")
    server.put("same", write(tmp_path, "last = op(read)(lambda values: values)"))
    command(server.home, "pipeline", "batch", "same", tmp_path / "in.jsonl", "--port", server.port)
    assert [each["result"] for each in rows(output)] == ["kept", {"a": 2}]


def test_an_openai_batch_keeps_its_version_through_a_swap_and_a_restart(home):
    body = {"model": "inner", "messages": [{"role": "user", "content": "go"}]}
    lines = [{"custom_id": "first", "body": body | {"messages": [{"role": "user", "content": "."}]}}]
    lines += [{"custom_id": str(number), "body": body} for number in range(40)]
    with Server(home) as server:
        old, client = server.put("inner", inner(home, "old"))["version"], server.client
        file = client.files.create(file=("in.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
        batch = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
        wait_for(lambda: client.batches.retrieve(batch.id).request_counts.completed)
        server.put("inner", inner(home, "new"))
    (home / "go").touch()
    with Server(home) as server:
        batch = wait_for(lambda: (found := server.client.batches.retrieve(batch.id)).status == "completed" and found)
        output = server.client.files.content(batch.output_file_id).text
    assert batch.versions == {"inner": old} and output.count('"content": "old"') == 41
