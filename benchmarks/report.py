"""Writes what `speed.py` measured into docs/performance.md, with a chart."""

import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import roundhouse
from benchmarks.load import spread
from roundhouse.core.system import machine
from roundhouse.runtime.cpu import isa

DOCS = Path(__file__).parent.parent / "docs"
_BEGIN, _END = "<!-- benchmarks.speed writes {} from here -->", "<!-- to here -->"


@dataclass(frozen=True)
class Row:
    size: str
    bits: int
    workload: str
    peer: str
    flags: str
    rounds: Sequence[Sequence[Mapping[str, float]]]  # each has Roundhouse's run, then the peer's
    trials: Mapping[str, float]
    perplexities: Mapping[str, float]

    @property
    def model(self) -> str:
        return f"{self.size}, {self.bits}-bit"

    @property
    def ratios(self) -> list[float]:
        return [ours["rate"] / theirs["rate"] for ours, theirs in self.rounds]

    def medians(self, key: str, form: str, scale: float = 1) -> str:
        return " / ".join(format(scale * median(each[side][key] for each in self.rounds), form) for side in (0, 1))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(each)} |" for each in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _listed(values: Mapping[str, float], form: str) -> str:
    return ", ".join(f"{name} {value:{form}}" for name, value in sorted(values.items()))


def write(rows: Sequence[Row], versions: Mapping[str, str], suite: str) -> None:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    programs = {"Roundhouse": roundhouse.__version__, "Python": platform.python_version(), **versions}
    parts = [
        f"{machine.cores()} cores of {name[1] if name else platform.machine()} ({isa.choose().name}); "
        f"{', '.join(map(' '.join, programs.items()))}.\n"
        "Figures are medians, and each pair is Roundhouse / the best peer.",
        _table(
            [
                "Model",
                "Workload",
                "Rounds",
                "Ratio",
                "Tokens a second",
                "Tokens",
                "99th percentile gap, ms",
                "Peak MiB",
            ],
            (
                [
                    row.model,
                    f"`{row.workload}`",
                    str(len(row.rounds)),
                    spread(row.ratios),
                    row.medians("rate", ".3g"),
                    row.medians("tokens", ".0f"),
                    row.medians("gap", ".0f", 1000),
                    row.medians("memory", ".0f"),
                ]
                for row in rows
            ),
        ),
        _table(
            ["Model", "Perplexity"],
            {row.model: _listed(row.perplexities, ".3f") for row in rows if row.perplexities}.items(),
        ),
        _table(
            ["Model", "Workload", "Best peer", "Each peer's best trial, tokens a second"],
            (
                [row.model, f"`{row.workload}`", f"{row.peer}: `{row.flags}`", _listed(row.trials, ".3g")]
                for row in rows
            ),
        ),
    ]
    if suite == "dense":
        parts.insert(0, "![Roundhouse's output tokens a second, as a multiple of the best peer's](speed.svg)")
        (DOCS / "speed.svg").write_text(_chart(rows))
    before, begin, rest = (page := DOCS / "performance.md").read_text().partition(_BEGIN.format(suite))
    page.write_text("\n\n".join([before + begin, *parts, _END + rest.partition(_END)[2]]))


def _chart(rows: Sequence[Row]) -> str:
    """A bar for each median, and a line from the lowest round to the highest. Its colours suit light and dark pages."""
    left, unit, height = 220, 400 / max(max(row.ratios) for row in rows), 28 * len(rows) + 34
    shapes = []
    for index, row in enumerate(rows):
        y, (low, *_), high = 28 * index + 20, sorted(row.ratios), max(row.ratios)
        shapes += [
            f'<text x="{left - 10}" y="{y + 4}" text-anchor="end">{row.model}, {row.workload}</text>',
            f'<rect x="{left}" y="{y - 9}" width="{unit * median(row.ratios):.0f}" height="18" rx="2" fill="#3d8fd1"/>',
            f'<path d="M{left + unit * low:.0f} {y}H{left + unit * high:.0f}" stroke="#e08a2e" stroke-width="2"/>',
            f'<text x="{left + unit * high + 8:.0f}" y="{y + 4}">{median(row.ratios):.1f}&#215;</text>',
        ]
    shapes += [
        f'<path d="M{left + unit:.0f} 4V{height - 24}" stroke="#777" stroke-dasharray="4 3"/>',
        f'<text x="{left + unit:.0f}" y="{height - 8}" text-anchor="middle">the best peer</text>',
    ]
    style = 'font-family="sans-serif" font-size="13" fill="#777"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" {style}>'
    return "\n".join([opening, *shapes, "</svg>\n"])
