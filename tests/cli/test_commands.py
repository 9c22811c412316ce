import json
import os
import pty
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import typer.main
from huggingface_hub import hf_hub_download

from roundhouse.cli.commands import app
from roundhouse.cli.overview import SECTIONS
from tests.checkpoints import SMALL
from tests.samples import MINI
from tests.servers import COMMAND, Server, command, environment, free_port, is_gone, wait_for


def answer(home, *arguments, **options):
    return json.loads(command(home, *arguments, "--json", **options).stdout)


@pytest.mark.long
def test_run_answers_an_argument_or_standard_input(home):
    asked = command(home, "run", SMALL, "What is the capital of France?", "--max-tokens", 7)
    piped = command(home, "run", SMALL, "--max-tokens", 7, input="What is the capital of France?")
    assert asked.stdout == piped.stdout == "The capital of France is Paris.\n"


def test_run_takes_a_name(home, tiny, adapters):
    command(home, "swap", "tuned", tiny, "--adapter", adapters[0], "--port", free_port())
    named, tuned, base = (
        command(home, "run", *model, "Hi", "--max-tokens", 20).stdout
        for model in (["tuned"], [tiny, "--adapter", adapters[0]], [tiny])
    )
    assert named == tuned != base


@pytest.mark.long
def test_run_chats_on_a_terminal_with_progress_bars(home):
    terminal, other_end = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], other_end)
    process = subprocess.Popen(
        [*COMMAND, "run", SMALL, "--max-tokens", "30"], env=environment(home, TERM="xterm"), **streams
    )
    os.close(other_end)

    def until_prompt():
        screen = b""
        while b"\n> " not in screen:
            screen += os.read(terminal, 4096)
        return screen.decode()

    try:
        start = until_prompt()
        assert "Packing weights" in start and "━" in start
        os.write(terminal, b"My name is Ada.\n")
        until_prompt()
        os.write(terminal, b"What is my name?\n")
        assert "Ada" in until_prompt()
        os.write(terminal, b"/exit\n")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(terminal)


@pytest.mark.long
def test_pull_downloads_and_rm_frees_all_of_it(home, tmp_path):
    options = {"env": {"HF_HUB_CACHE": str(tmp_path)}}
    pulled = command(home, "pull", SMALL, "--port", port := free_port(), **options)
    assert "Downloading model.safetensors" in pulled.stderr and "Packing weights" in pulled.stderr
    assert [(each["name"], each["state"]) for each in answer(home, "list", "--port", port)["models"]] == [
        (SMALL, "unloaded")
    ]
    assert answer(home, "rm", SMALL, "--port", port, **options)["freed"] > 400e6
    large = [path for folder in (home, tmp_path) for path in folder.rglob("*") if path.stat().st_size > 2**20]
    assert large == [home / "reserve"]  # the room that the database keeps for a full disk


@pytest.mark.long
def test_rm_spares_what_another_tool_downloaded(home, small):
    command(home, "pull", SMALL, "--name", "m", "--port", port := free_port())
    command(home, "rm", "m", "--port", port)
    assert (small / "model.safetensors").exists() and not list((home / "blobs").iterdir())


@pytest.mark.long
def test_rm_spares_small_files_that_another_tool_downloaded(home, tmp_path):
    config, options = hf_hub_download(MINI, "config.json", cache_dir=tmp_path), {"env": {"HF_HUB_CACHE": str(tmp_path)}}
    command(home, "pull", MINI, "--name", "m", "--port", port := free_port(), **options)
    command(home, "rm", "m", "--port", port, **options)
    assert [path.name for path in Path(config).parent.rglob("*.*")] == ["config.json"] and Path(config).read_text()


def test_managing_a_detached_server(home, tiny, other, adapters, tmp_path):
    port, own = ["--port", free_port()], shutil.copytree(other, home / "own")
    before = {path: path.read_bytes() for path in own.iterdir()}
    try:
        assert "Serving on" in command(home, "serve", f"m={tiny}", "--detach", *port).stdout
        [first] = answer(home, "ps", *port)["models"]
        assert (first["state"], first["engine"]) == ("ready", "text")
        assert "cpu fp32i8 (no GPU" in command(home, "ps", *port).stdout or shutil.which("nvidia-smi")
        assert answer(home, "swap", "m", "own", "--split", 0.1, *port)["split"]["weight"] == 0.1
        assert "10% split" in command(home, "list", *port).stdout
        assert answer(home, "split", "m", 1, *port)["source"] == str(own)
        assert answer(home, "rollback", "m", *port)["version"] == first["version"]
        assert answer(home, "swap", "org/tuned:v1", tiny, "--adapter", adapters[0], *port)["adapter"] == str(
            adapters[0]
        )
        settings = answer(home, "set", "m", "pinned=true", "temperature=0.5", *port)["settings"]
        assert (settings["pinned"], settings["sampling"]) == (True, {"temperature": 0.5})
        assert "Did you mean pinned" in command(home, "set", "m", "pined=true", *port, check=False).stderr
        assert answer(home, "prune", *port)["freed"] == 0  # the rollback can still be undone
        assert answer(home, "prune", "--keep", 0, *port)["freed"] > (own / "model.safetensors").stat().st_size
        assert answer(home, "unload", "m", *port)["state"] == "unloaded"
        assert 0 < answer(home, "rm", "org/tuned:v1", *port)["freed"] < (tiny / "model.safetensors").stat().st_size
        [pid] = answer(home, "load", "m", *port)["pids"]
        assert "in use by a Roundhouse server" in command(home, "serve", *port, check=False).stderr
    finally:
        command(home, "stop", *port)
    assert is_gone(pid) and {path: path.read_bytes() for path in own.iterdir()} == before
    assert command(home, "logs", "-n", 1, *port).stdout.endswith("Stopped\n")
    assert "No server runs" in command(home, "stop", *port, check=False).stderr


@pytest.mark.parametrize("detach", [[], ["--detach"]])
def test_a_mistyped_source_ends_the_server_with_its_cause(home, detach):
    result = command(home, "serve", "./no/such/folder", "--port", port := free_port(), *detach, check=False)
    assert result.returncode == 1 and "neither a folder" in result.stderr
    assert "No server runs" in command(home, "ps", "--port", port, check=False).stderr


def test_an_occupied_port_is_reported_before_any_model_is_touched(home, tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command(home, "serve", tiny, "--port", taken.getsockname()[1], check=False)
    assert "in use by another program" in result.stderr and not list(home.glob("blobs/*"))


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_stop_never_signals_a_stranger(home, force):
    with Server(home) as server:
        record = home / "run" / f"port-{server.port}.json"
        assert record.stat().st_mode & 0o077 == 0
    stranger = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    try:
        reused = {"pid": stranger.pid, "started": psutil.Process(stranger.pid).create_time()}
        record.write_text(json.dumps(json.loads(record.read_text()) | reused))
        assert "No server runs" in command(home, "stop", "--port", server.port, *force, check=False).stderr
        assert stranger.poll() is None
    finally:
        stranger.kill()


@pytest.mark.long
def test_killing_the_server_during_a_load_ends_every_process(tmp_path, tiny):
    with Server(tmp_path, tiny, ready=False) as server:
        family = wait_for(lambda: len(found := server.workers()) == 2 and found)  # the worker and its compiler
        assert server.http("GET", "/ready")[0] == 503
        command(tmp_path, "stop", "--force", "--port", server.port)
        wait_for(lambda: all(map(is_gone, family)), 5)


def test_everything_comes_back_after_a_kill(home, tiny, other, adapters):
    with Server(home, f"m={tiny}") as server:
        server.put("m", other, split=0.5, sampling={"top_k": 3}, workers=2)
        server.put("tuned", adapters[0], pinned=True, strategy="cpu fp32")
        before, tuned = server.ok("GET", "/admin/models")["models"], server.ask("tuned")
    with Server(home) as server:
        after = server.ok("GET", "/admin/models")["models"]
        assert [each["state"] for each in after] == ["unloaded", "ready"]
        stored = ("name", "version", "source", "adapter", "settings", "split", "history")
        assert [[each[key] for key in stored] for each in after] == [[each[key] for key in stored] for each in before]
        assert server.ask("tuned") == tuned and server.ask("m")


@pytest.mark.long
def test_a_second_server_takes_an_instance_of_its_own(home, tiny):
    with Server(home, f"m={tiny}"), Server(home, f"n={tiny}") as second:
        assert f"takes '{second.port}'" in second.output()
        assert "holds the instance" in command(home, "serve", "--port", 0, "--instance", "default", check=False).stderr
    assert [each["name"] for each in answer(home, "list", "--port", second.port)["models"]] == ["n"]


def test_the_help_shows_every_command_by_an_example_that_parses(home):
    shown, root = command(home, "--help").stdout, typer.main.get_command(app)
    examples = [example for rows in SECTIONS.values() for example, _ in rows]
    assert (
        sorted(each.split()[0] for each in examples) == sorted(root.commands.keys() - {"ls"}) and "So does ls." in shown
    )
    for example in examples:
        found, words = root, example.split()
        while hasattr(found, "commands"):
            found = found.commands[words.pop(0)]
        assert found.make_context("roundhouse", words) and f"\n  {example} " in shown
