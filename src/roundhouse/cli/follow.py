"""Shows a training job live: its messages, a progress bar, a loss curve, and the gate's comparison."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from datetime import timedelta
from statistics import fmean
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from roundhouse.cli.client import Client
from roundhouse.cli.display import Bars, brief, print_table
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.system.logs import printable

_BLOCKS = " ▁▂▃▄▅▆▇█"


def curve(losses: Sequence[float], width: int = 60, height: int = 5) -> list[str]:
    count = min(width, len(losses))
    means = [fmean(losses[index * len(losses) // count : (index + 1) * len(losses) // count]) for index in range(count)]
    top = max([*means, 1e-9])
    levels = [max(1, round(mean / top * height * 8)) for mean in means]
    rows = ["".join(_BLOCKS[min(8, max(0, level - 8 * row))] for level in levels) for row in reversed(range(height))]
    return [f"{label:>6} │{row}" for label, row in zip([f"{top:.2f}", *[""] * (height - 2), "0"], rows, strict=True)]


def follow(client: Client, identity: str, as_json: bool) -> None:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    losses: dict[int, float] = {}
    after, tenths = 0, -1
    try:
        with Live(console=console) if console.is_terminal else nullcontext() as live, Bars() as bars:
            while True:
                job = client.call("GET", f"/admin/jobs/{identity}?after={after}")
                events, over = job.pop("events"), job["phase"] is None
                last = events.pop() if over and events else None  # the outcome, which is shown below
                for event in events:
                    after = event["id"]
                    if metrics := event["metrics"]:
                        losses[metrics["step"]] = metrics["loss"]
                        if not live and tenths != (tenths := 10 * metrics["step"] // max(1, metrics["total_steps"])):
                            console.print(_status(metrics))
                    else:
                        console.print(printable(event["message"]))
                if live:
                    live.update(_panel(job, list(losses.values())))
                elif job["phase"] not in (None, "training"):
                    bars.update(job["phase"].capitalize(), 0, 0)
                if over:
                    break
                time.sleep(0.5)
    except KeyboardInterrupt:
        goes_on = "resumes with the next server or" if client.server.temporary else "goes on. Follow it with"
        sys.exit(f"The job {goes_on} 'roundhouse jobs show {identity}'; 'roundhouse jobs cancel {identity}' ends it.")
    if as_json:
        print(json.dumps(job))
    if job["status"] != "succeeded":
        raise RoundhouseError(job["error"] or "The job was cancelled.")
    if last and not as_json:
        print(printable(last["message"]))
        if job["gate"]:
            _print_gate(job["gate"])


def _status(progress: Mapping[str, Any]) -> str:
    text = "step {step}/{total_steps}  loss {loss:.3f}".format(**progress)
    if {"examples_per_second", "seconds_left"} <= progress.keys():
        left = timedelta(seconds=round(progress["seconds_left"]))
        text += f"  {progress['examples_per_second']:.1f} examples/s  {left} left"
    return text + "  giving way to requests" * bool(progress.get("giving_way"))


def _panel(job: Mapping[str, Any], losses: Sequence[float]) -> Group:
    phase, progress = (job["phase"] or job["status"]).capitalize(), job["progress"]
    if not progress or not losses:
        return Group(Text(f"{phase}..."))
    bar = ProgressBar(progress["total_steps"], progress["step"], width=68)
    return Group(Text("\n".join(curve(losses)), "cyan"), bar, Text(f"\n{phase}: {_status(progress)}"))


def _print_gate(gate: Mapping[str, Any]) -> None:
    drift = gate.get("drift") or {"samples": [], "on": ""}
    titles = ("HELD-OUT PROMPT", "PROMPT TO KEEP" if drift["on"] == "keep" else "GENERAL QUESTION")
    for title, samples in zip(titles, (gate["samples"], drift["samples"]), strict=True):
        if samples:
            rows = [[brief(each[key]) for key in ("prompt", "expected", "incumbent", "candidate")] for each in samples]
            print()
            print_table([title, "EXPECTED", "BEFORE", "CANDIDATE"], rows)
    if gate["compared"]:
        sides = {"before": gate["incumbent"], "candidate": gate["candidate"]}
        forms = {"loss": ".3f", "exact_match": ".1%", "preference_accuracy": ".1%"}
        forms = {key: form for key, form in forms.items() if gate["candidate"].get(key) is not None}
        rows = [
            [role, each["version"], *(format(each[key], forms[key]) for key in forms)] for role, each in sides.items()
        ]
        print()
        print_table(
            [f"ON {gate['compared']} HELD OUT", "VERSION", *(key.upper().replace("_", " ") for key in forms)], rows
        )
    print("", *gate.get("statistics", ()), sep="\n")
