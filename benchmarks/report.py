"""Writes what `speed.py` measured into docs/performance.md, with a chart."""

import platform
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    model: str
    workload: str
    peers: Mapping[str, str]  # with their flags
    rounds: Sequence[Mapping[str, Mapping[str, float]]]  # each has a run for Roundhouse and for every peer
    perplexities: Mapping[str, float]

    def ratios(self, *peers: str) -> list[float]:
        """To the fastest of those."""
        return [each["Roundhouse"]["rate"] / max(each[peer]["rate"] for peer in peers) for each in self.rounds]

    def medians(self, key: str, form: str, scale: float = 1) -> str:
        names = ("Roundhouse", *self.peers)
        return " / ".join(format(scale * median(each[name][key] for each in self.rounds), form) for name in names)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(each)} |" for each in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _listed(values: Mapping[str, float], form: str) -> str:
    return ", ".join(f"{name} {value:{form}}" for name, value in sorted(values.items()))


def write(rows: Sequence[Row], versions: Mapping[str, str], suite: str) -> None:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    programs = {"Roundhouse": roundhouse.__version__, "Python": platform.python_version(), **versions}
    peers, figures = list(rows[0].peers), {"Tokens a second": ("rate", ".3g"), "Peak MiB": ("memory", ".0f")}
    details = {"Prompt tokens": ("prompt", ".0f"), "Cached": ("cached", ".0f"), "Output": ("tokens", ".0f")}
    details["99th percentile gap, ms"] = ("gap", ".0f", 1000)

    def table(header: Iterable[str], cells: Callable[[Row], Iterable[str]]) -> str:
        return _table(["Model", "Workload", *header], ([row.model, f"`{row.workload}`", *cells(row)] for row in rows))

    def ratios(row: Row) -> list[str]:
        medians = (row.medians(*each) for each in figures.values())
        return [str(len(row.rounds)), *(spread(row.ratios(peer)) for peer in peers), *medians]

    parts = [
        textwrap.fill(
            f"{machine.cores()} cores of {name[1] if name else platform.machine()} ({isa.choose().name}); "
            f"{', '.join(map(' '.join, programs.items()))}. Figures are medians, for Roundhouse / {' / '.join(peers)}.",
            120,
        ),
        table(["Rounds", *(f"Ratio to {peer}" for peer in peers), *figures], ratios),
        table(details, lambda row: (row.medians(*each) for each in details.values())),
        table(peers, lambda row: (f"`{flags}`" for flags in row.peers.values())),
        _table(
            ["Model", "Perplexity"],
            {row.model: _listed(row.perplexities, ".3f") for row in rows if row.perplexities}.items(),
        ),
    ]
    if suite == "headline":
        parts.insert(0, "![Roundhouse's output tokens a second, as a multiple of the best peer's](speed.svg)")
        (DOCS / "speed.svg").write_text(_chart(rows))
    before, begin, rest = (page := DOCS / "performance.md").read_text().partition(_BEGIN.format(suite))
    page.write_text("\n\n".join([before + begin, *parts, _END + rest.partition(_END)[2]]))


def _chart(rows: Sequence[Row]) -> str:
    """A bar for each median, and a line from the lowest round to the highest. Its colours suit light and dark pages."""
    left, unit, height = 240, 380 / max(max(row.ratios(*row.peers)) for row in rows), 28 * len(rows) + 34
    shapes = []
    for index, row in enumerate(rows):
        ratios = row.ratios(*row.peers)
        y, low, high = 28 * index + 20, min(ratios), max(ratios)
        shapes += [
            f'<text x="{left - 10}" y="{y + 4}" text-anchor="end">{row.model}, {row.workload}</text>',
            f'<rect x="{left}" y="{y - 9}" width="{unit * median(ratios):.0f}" height="18" rx="2" fill="#3d8fd1"/>',
            f'<path d="M{left + unit * low:.0f} {y}H{left + unit * high:.0f}" stroke="#e08a2e" stroke-width="2"/>',
            f'<text x="{left + unit * high + 8:.0f}" y="{y + 4}">{median(ratios):.1f}&#215;</text>',
        ]
    shapes += [
        f'<path d="M{left + unit:.0f} 4V{height - 24}" stroke="#777" stroke-dasharray="4 3"/>',
        f'<text x="{left + unit:.0f}" y="{height - 8}" text-anchor="middle">the best peer</text>',
    ]
    style = 'font-family="sans-serif" font-size="13" fill="#777"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" {style}>'
    return "\n".join([opening, *shapes, "</svg>\n"])
