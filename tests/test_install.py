"""The base install, as users get it, run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import venv
import wave
import zipfile
from pathlib import Path

import piper
import pytest
from huggingface_hub import hf_hub_download

from tests.samples import VOICE
from tests.servers import environment, free_port

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "run.py"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add everything"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.mark.long
def test_a_wheel_and_a_git_url_work_without_pytorch(clone, tiny, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
    assert "roundhouse/console/lib/dom.js" in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    venv.create(tmp_path / "venv", with_pip=True)
    scripts, options = tmp_path / "venv" / "bin", {"cwd": tmp_path, "env": environment(tmp_path / "home")}
    for origin, flags in (
        (next(tmp_path.glob("*.whl")).as_uri(), []),
        (f"git+{clone.as_uri()}", ["--force-reinstall", "--no-deps"]),
    ):
        run(scripts / "pip", "install", "--no-compile", *flags, origin)
        assert "Packing" in run(scripts / "roundhouse", "run", tiny, "Hi", "--max-tokens", 9, **options).stderr
        with pytest.raises(subprocess.CalledProcessError) as failure:
            run(scripts / "roundhouse", "run", tiny, "Hi", "--strategy", "cuda fp16", **options)
        assert f'pip install "roundhouse-server[torch] @ {origin}' in failure.value.stderr
        run(scripts / "roundhouse", "prune", **options)
    (tmp_path / "rows.csv").write_text("question,answer\n" + "".join(f"Ticket {n},yes\n" for n in range(40)))
    port = ["--port", free_port()]
    run(scripts / "roundhouse", "serve", f"base={tiny}", "--detach", *port, **options)
    try:
        training = ["train", "base", "rows.csv", "--name", "desk", "--learning-rate", 0.01, *port]
        assert "Promoted to desk" in run(scripts / "roundhouse", *training, **options).stdout
        assert run(scripts / "roundhouse", "run", "desk", "Ticket 77", **options).stdout.strip() == "yes"
    finally:
        run(scripts / "roundhouse", "stop", *port, **options)
    found = json.loads(run(scripts / "roundhouse", "doctor", "--json", **options).stdout)
    assert not any(each["found"] for each in found["Extras"])
    assert f'pip install "roundhouse-server[train] @ {origin}' in str(found["Extras"])
    assert "roundhouse swap smollm2 " in str(found["Models that fit"]) and "whisper" not in str(
        found["Models that fit"]
    )
    assert {"text", "encoder"} <= {each["name"] for each in found["Engines"] if each["found"]}

    run(
        scripts / "pip",
        "install",
        "--no-compile",
        f"roundhouse-server[speech] @ {next(tmp_path.glob('*.whl')).as_uri()}",
    )
    assert "torch" not in run(scripts / "pip", "list").stdout
    voice, _ = (hf_hub_download("rhasspy/piper-voices", VOICE.split("/", 2)[2] + end) for end in ("", ".json"))
    with wave.open(str(tmp_path / "call.wav"), "wb") as file:
        piper.PiperVoice.load(voice).synthesize_wav("Thank you very much. I am very happy with my new bicycle.", file)
    call = ["pipeline", "run", ROOT / "examples/calls.py", "call.wav", *port]
    report = json.loads(run(scripts / "roundhouse", *call, **options).stdout)
    assert "happy" in report["transcript"] and report["mood"] == "positive" and report["summary"]


@pytest.mark.parametrize(
    "platform", ["x86_64-manylinux_2_31", "aarch64-manylinux_2_31", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"]
)
@pytest.mark.long
def test_every_extra_resolves_from_the_plain_index(platform):
    """uv reads none of pip's settings, so no wheel on this machine can stand in for the index's."""
    resolve = [sys.executable, "-m", "uv", "pip", "compile", "--no-config", "--all-extras", "--only-binary", ":all:"]
    target = ["--python-platform", platform, "--python-version", "3.11"]
    result = subprocess.run(
        [*resolve, *target, ROOT / "pyproject.toml"],
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert {"torch", "ray", "piper-tts", "pytest"} <= {line.partition("==")[0] for line in result.stdout.splitlines()}
