"""Runs real clients against a server on loopback. Each must make a tool call and take a second turn.

python -m benchmarks.clients FOLDER [--model SOURCE] [--only CLIENT ...]

The clients' latest versions are installed into FOLDER, once. That needs Node.js 22 with npm; `ollama` must be on the
PATH. Each runs with a home of its own, and with its telemetry off.
"""

import argparse
import json
import os
import pty
import re
import select
import shlex
import shutil
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

from tests.servers import Server

HERE = Path(__file__).parent
_NPM = ["@openai/codex", "@anthropic-ai/claude-code", "ai", "@ai-sdk/openai", "@ai-sdk/anthropic", "zod"]
_PYPI = ["litellm", "langchain[openai,ollama,anthropic]", "pydantic-ai-slim[openai]", "openai-agents"]
_LIBRARIES = {  # with their packages
    **dict.fromkeys(["litellm", "litellm-ollama"], "litellm"),
    **dict.fromkeys(["langchain", "langchain-ollama", "langchain-anthropic"], "langchain"),
    "pydantic-ai": "pydantic-ai-slim",
    "openai-agents": "openai-agents",
}
_QUIET = {
    **dict.fromkeys(["DO_NOT_TRACK", "DISABLE_TELEMETRY", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"], "1"),
    **dict.fromkeys(["LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"], "True"),
    **dict.fromkeys(["OLLAMA_NO_CLOUD", "OLLAMA_NOHISTORY"], "1"),
}
_CODEX = """model = "m"
model_provider = "roundhouse"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = {{ plugins = false, apps = false }}

[model_providers.roundhouse]
name = "Roundhouse"
base_url = "{url}/v1"
"""
_ESCAPES = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]")
_TURNS = 4  # after which a client is stopped: a small model may never finish an agent's task


@dataclass
class Client:
    command: Sequence[object]
    version: Sequence[object]  # a command that prints it
    tool_ran: str = "TOOL RAN"  # a pattern for what it then prints
    env: Mapping[str, str] = field(default_factory=dict)
    typed: Sequence[tuple[str, str]] = ()  # on a terminal: a pattern to wait for, and the keys to press then


def install(folder: Path, names: Sequence[str]) -> None:
    if not (folder / "node_modules").exists():
        subprocess.run(["npm", "install", "--no-audit", "--prefix", folder, *_NPM], check=True)
    shutil.copy(HERE / "vercel.mjs", folder)
    for name, packages in {"python": _PYPI, "open-webui": ["open-webui"] * ("open-webui" in names)}.items():
        if packages and not (folder / name).exists():
            subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
            subprocess.run([folder / name / "bin/pip", "install", "--quiet", *packages], check=True)


def clients(folder: Path, url: str, work: Path) -> dict[str, Client]:
    codex, claude = (folder / "node_modules/.bin" / each for each in ("codex", "claude"))

    def installed(environment: str, package: str) -> list[object]:
        return [
            folder / environment / "bin/python",
            "-c",
            f"import importlib.metadata as m; print(m.version('{package}'))",
        ]

    def asking(tool: str, **arguments: str) -> str:
        return (
            f"Call the tool {tool} with only these arguments: {json.dumps(arguments)}. Then tell me where the basil is."
        )

    anthropic = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none", "ANTHROPIC_MODEL": "m"}
    return {
        **{
            name: Client([folder / "python/bin/python", HERE / "libraries.py", name, url], installed("python", package))
            for name, package in _LIBRARIES.items()
        },
        **{
            f"vercel-{provider}": Client(
                ["node", folder / "vercel.mjs", provider, url, HERE / "task.json"],
                ["node", "-p", f"require('{folder}/node_modules/ai/package.json').version"],
            )
            for provider in ("openai", "anthropic")
        },
        "ollama": Client(
            ["ollama", "run", "m", "--experimental", "--think=false"],
            ["ollama", "--version"],
            "second shelf",
            {"OLLAMA_HOST": url},
            [
                (">>> ", f"/set system {json.loads((HERE / 'task.json').read_text())['instructions']}\r"),
                ("Set system message", "Use the bash tool to run the command: cat note.txt\r"),
                (r"Command: cat note\.txt\s*\n", "1"),
                (">>> ", "/bye\r"),
            ],
        ),
        "open-webui": Client(
            [folder / "open-webui/bin/python", HERE / "open_webui_chat.py", url], installed("open-webui", "open-webui")
        ),
        "codex": Client(
            [codex, "exec", "--json", "--skip-git-repo-check", asking("exec_command", cmd="cat note.txt")],
            [codex, "--version"],
            "second shelf",
        ),
        "claude": Client(
            [
                claude,
                "--print",
                "--verbose",
                "--output-format=stream-json",
                asking("Read", file_path=f"{work}/note.txt"),
            ],
            [claude, "--version"],
            "second shelf",
            anthropic | {"ANTHROPIC_DEFAULT_HAIKU_MODEL": "m"},
        ),
    }


def requests_of(server: Server, since: float) -> list[dict[str, Any]]:
    lines = (json.loads(line) for log in server.home.glob("logs/*.log") for line in log.read_text().splitlines())
    return [each for each in lines if "status" in each and datetime.fromisoformat(each["time"]).timestamp() > since]


def run(server: Server, client: Client, work: Path, seconds: float) -> tuple[list[dict[str, Any]], str]:
    """Its requests, and what it printed."""
    began, typed, output, seen = time.time(), list(client.typed), "", 0
    env = {"PATH": os.environ["PATH"], "HOME": str(work), "PYTHONUNBUFFERED": "1", **_QUIET, **client.env}
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 200))
    streams = {"stdin": theirs if typed else subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    process = psutil.Popen(list(map(str, client.command)), env=env, cwd=work, **streams)
    while (ready := select.select([ours], [], [], 1)[0]) or process.poll() is None:
        output += os.read(ours, 2**16).decode(errors="replace") if ready else ""
        if typed and not ready and re.search(typed[0][0], _ESCAPES.sub("", output[seen:])):
            seen = len(output)
            os.write(ours, typed.pop(0)[1].encode())
        turns = 0 if ready else sum("prompt_tokens" in each for each in requests_of(server, began))
        if process.poll() is None and (turns >= _TURNS or time.time() - began > seconds):
            for member in (*process.children(recursive=True), process):
                member.kill()
    for end in (ours, theirs):
        os.close(end)
    return requests_of(server, began), _ESCAPES.sub("", output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--only", nargs="+", default=list(clients(HERE, "", HERE)))
    parser.add_argument("--seconds", type=float, default=1800, help="for each client")
    options, failed = parser.parse_args(), False
    install(options.folder, options.only)
    (home := options.folder / "home").mkdir(exist_ok=True)
    with Server(home, f"m={options.model}") as server:
        url = f"http://127.0.0.1:{server.port}"
        for name in options.only:
            with tempfile.TemporaryDirectory(dir=options.folder) as work:
                Path(work, ".codex").mkdir()
                Path(work, ".codex/config.toml").write_text(_CODEX.format(url=url))
                Path(work, "note.txt").write_text("The basil is on the second shelf.\n")
                client = clients(options.folder, url, Path(work))[name]
                requests, output = run(server, client, Path(work), options.seconds)
            (options.folder / f"{name}.log").write_text(output)
            version = re.findall(r"\d+\.\d+\.\d+", subprocess.getoutput(shlex.join(map(str, client.version))))
            turns = [each for each in requests if "prompt_tokens" in each]
            refused = [f"{each['status']} {each['path']}" for each in requests if each["status"] not in (200, 499)]
            ran, cached = bool(re.search(client.tool_ran, output)), 0.0
            line = f"{name} {version[-1]}: tool {'ran' if ran else 'did not run'}, {len(turns)} turns"
            if turns[1:]:
                first, second = turns[:2]
                cached = second["cached_tokens"] / second["prompt_tokens"]
                line += f"; the second had {second['prompt_tokens']} tokens, {cached:.1%} cached"
                line += f", and took {second['seconds']:.1f} s after {first['seconds']:.1f}"
            print(f"{line}; refused: {', '.join(refused) or 'nothing'}", flush=True)
            failed |= bool(refused or not ran or cached < 0.9)
    sys.exit(failed)


if __name__ == "__main__":
    main()
