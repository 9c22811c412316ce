"""Runs the examples of the README and the docs, page by page, with real commands and servers.

A folder beats a hub id, so small generated models stand where the chat and picture models are named. Only the port, a
picture's size, and the name that such a folder is served under differ from what is written.
"""

import ast
import base64
import configparser
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
import wave
from pathlib import Path

import openai
import pytest
import yaml

from roundhouse.cli.config import read_config
from tests.diffusion_files import make_pictures, make_pipeline
from tests.samples import VOICE
from tests.servers import COMMAND, command, free_port

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_FENCE = re.compile(r"^```(\w+)\n(.*?)^```", re.S | re.M)
_CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Not run here: test_install.py installs, and test_cluster.py starts Ray, in namespaces.
_ELSEWHERE = re.compile(r"pip |ray |export RAY|roundhouse serve --ray|python3 run.py test|roundhouse logs --follow")
_SERVED = {  # what a page takes to be served already
    "api.md": [f"chat={_CHAT}"],
    "bulk.md": [f"chat={_CHAT}"],
    "cluster.md": [_CHAT],
    "evals.md": [f"chat={_CHAT}"],
    "traffic.md": [f"chat={_CHAT}"],
    "kinds.md": ["sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny", VOICE],
    "training.md": [f"chat={_CHAT}"],
}
_LONG = ("images", "training", "bulk", "kinds", "evals", "traffic", "models", "engine", "running", "upkeep", "code")
_SAVED_AS = {
    "code.md": "scorer/module.py",
    "modules.md": "shout/module.py",
    "pipelines.md": "triage.py",
}  # its first block
_RESULTS = {  # in what each page prints
    "README.md": r"(?s)Promoted to support.*support says: \S",
    "api.md": r"finish_reason='(stop|length)'",
    "bulk.md": r'(?s)1 results and 0 errors.*"status_code": 200',
    "cluster.md": r"(?s)ready +text on cpu.*ray='10.0.0.1:6379'",
    "code.md": r'"review":true,"amount":"25,000"',
    "engine.md": r"chat is version",
    "evals.md": r"(?is)exact.match.*small",
    "traffic.md": r"(?s)'correction': 'Shipping'.*lost parcel.*too few rows to judge by",
    "images.md": r"(?s)It is served as fox.*ink is version",
    "kinds.md": r"Embedding\(embedding=\[-?0\.\d+",
    "models.md": r"(?s)with 10% of its requests.*undoes this",
    "modules.md": r'"results":\["HI!"\]',
    "pipelines.md": r"pipeline\..*Pipeline object",
    "python.md": r"Good\nmorning",
    "running.md": r"(?s)chat +\w+ +ready.*Stopped the server",
    "security.md": r"(?s)shop +inference +600.*Revoked shop",
    "training.md": r"(?s)\[\[yes.*too few rows to judge by.*kept as support:",
    "upkeep.md": r"(?s)DAY +KEY +MODEL.*Wrote home.zip",
}


def _blocks(page):
    return _FENCE.findall(page.read_text())


def _furnish(folder, page, tiny, other, adapters):
    """The files that the examples speak of."""
    (folder / "HuggingFaceTB").mkdir()
    for size, model in (("135M", other), ("360M", tiny), ("1.7B", tiny)):
        (folder / "HuggingFaceTB" / f"SmolLM2-{size}-Instruct").symlink_to(model)
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "examples" / "HuggingFaceTB").symlink_to(folder / "HuggingFaceTB")
    shutil.copytree(adapters[0], folder / "adapters" / "support")
    for name in ("trainers/mine.py", "other/train.py", "other/venv/bin/python", "shout/module.py", "recordings/a.wav"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch(0o755)
    with wave.open(str(folder / "recordings" / "a.wav"), "wb") as silence:
        silence.setparams((1, 2, 16000, 0, "NONE", ""))
        silence.writeframes(bytes(32000))
    shutil.copy(folder / "recordings" / "a.wav", folder / "call.m4a")
    rows = 40 if page == "README.md" else 18  # from the fewer, the gate promotes nothing
    (folder / "tickets.csv").write_text("question,answer\n" + "".join(f"Ticket {n},yes\n" for n in range(rows)))
    (folder / "tickets.jsonl").write_text('{"text": "It works well."}\n')
    body = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (folder / "requests.jsonl").write_text(json.dumps(line))
    (folder / "triage.py").write_text(_blocks(ROOT / "docs" / "pipelines.md")[0][1])
    if page == "images.md":
        make_pipeline(folder / "stable-diffusion-v1-5" / "stable-diffusion-v1-5")
        make_pictures(folder / "fox-pictures", 1)


class Reader:
    def __init__(self, home, folder):
        self.home, self.folder, self.port = home, folder, free_port()
        self.env = {"ROUNDHOUSE_PORT": str(self.port)}
        url = f"http://127.0.0.1:{self.port}/v1"
        client = openai.OpenAI(base_url=url, api_key="none")
        self.names = {"client": client, "name": "chat", "base64": base64, "time": time}

    def roundhouse(self, *arguments, **options):
        return command(self.home, *arguments, env=self.env, cwd=self.folder, **options)

    def sh(self, text):
        for line in filter(None, text.replace("python3 run.py serve", "roundhouse serve").splitlines()):
            if _ELSEWHERE.match(line):
                continue
            if "ink.safetensors" in line:  # the LoRA that the page has just trained
                shutil.copy(next(self.home.glob("jobs/*/outputs/*.safetensors")), self.folder / "ink.safetensors")
            program, *arguments = shlex.split(line, comments=True)
            if program != "roundhouse":
                print(subprocess.run([program, *arguments], check=True, capture_output=True, text=True).stdout)
            elif arguments[:2] == ["run", "support"]:  # a name that exists only if the gate has promoted it
                print("support says:", self.roundhouse(*arguments, "--max-tokens", 9).stdout)
            elif arguments[0] == "serve":
                self.roundhouse("stop", check=False)
                print(self.roundhouse(*arguments, "--detach").stdout)
            else:
                print(self.roundhouse(*arguments, input="").stdout)

    def python(self, text):
        """As at a prompt, which shows the value of each expression."""
        exec(compile(ast.Interactive(ast.parse(text).body), "<manual>", "single"), self.names)

    def toml(self, text):
        text = re.sub(r'"/opt/[^"]*"', f'"{sys.executable}"', text)
        (self.folder / "example.toml").write_text(text)
        print(read_config({}, self.folder / "example.toml"))

    def json(self, text):
        assert list(map(json.loads, text.splitlines()))

    def yaml(self, text):
        assert yaml.safe_load(text)

    def console(self, text):
        """It needs Docker, so only the commands that it names are checked."""
        for verb in re.findall(r"exec roundhouse roundhouse (\w+)", text):
            self.roundhouse(verb, "--help")

    def ini(self, text):
        (unit := configparser.ConfigParser()).read_string(text)
        assert subprocess.call([*COMMAND, *unit["Service"]["ExecStart"].split()[1:], "--help"]) == 0


@pytest.mark.parametrize(
    "page", [pytest.param(p, id=p.name, marks=[pytest.mark.long] * (p.stem in _LONG)) for p in PAGES if _blocks(p)]
)
def test_the_examples_run(page, home, tmp_path, tiny, other, adapters, monkeypatch, capsys):
    _furnish(tmp_path, page.name, tiny, other, adapters)
    monkeypatch.chdir(tmp_path)
    reader, blocks = Reader(home, tmp_path), _blocks(page)
    if page.name in _SAVED_AS:
        (saved := Path(_SAVED_AS[page.name])).parent.mkdir(exist_ok=True)
        saved.write_text(blocks[0][1])
    try:
        if page.name in _SERVED:
            reader.roundhouse("serve", *_SERVED[page.name], "--detach")
        for language, text in blocks[blocks[0][1].startswith("# /// script") :]:  # which only the server can import
            text = text.replace("8866", str(reader.port)).replace("512x768", "64x96")
            getattr(reader, language)(text.replace(f'model="{_CHAT}"', f'model="{Path(_CHAT).name}"'))
    finally:
        reader.roundhouse("stop", "--force", check=False)
    assert re.search(_RESULTS[page.name], capsys.readouterr().out)


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", _FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_arrives(page):
    for path, anchor in re.findall(r"]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", _FENCE.sub("", page.read_text())):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in _anchors(target)), f"{path}#{anchor}"
    assert page.name == "README.md" or f"](docs/{page.name})" in PAGES[0].read_text()
