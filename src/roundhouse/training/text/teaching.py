"""Has a teacher answer a job's prompts. After a restart it goes on where it was."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from roundhouse.core.errors import InvalidRequest
from roundhouse.evals.asking import Contestant
from roundhouse.evals.cases import Case
from roundhouse.training.text.job_files import read_lines

_AT_ONCE = 64  # the most answers that a kill can lose
_TOKENS = 2048


async def teach(teacher: Contestant, folder: Path, report: Callable[[int, int], Awaitable[None]]) -> None:
    """`taught.jsonl` gets a line for each of `prompts.jsonl`: the answer, or null if it failed or was cut short."""
    prompts, path = await asyncio.to_thread(read_lines, folder / "prompts.jsonl"), folder / "taught.jsonl"
    for first in range(await asyncio.to_thread(_whole_lines, path), len(prompts), _AT_ONCE):
        await report(first, len(prompts))
        answers = await teacher.answers(
            [Case(0, each, None).request(_TOKENS) for each in prompts[first : first + _AT_ONCE]]
        )
        if all(each.error for each in answers) and (not first or len(answers) == _AT_ONCE):
            raise InvalidRequest(f"The teacher does not answer: {answers[0].error}", "teacher")
        usable = [
            each.turn if not (each.error or each.cut) and (each.text.strip() or each.calls) else None
            for each in answers
        ]
        await asyncio.to_thread(_append, path, usable)


def _whole_lines(path: Path) -> int:
    """It drops what a kill has left of another."""
    with path.open("a+b") as file:
        file.seek(0)
        sizes = [len(line) for line in file if line.endswith(b"\n")]
        file.truncate(sum(sizes))
    return len(sizes)


def _append(path: Path, items: Sequence[Any]) -> None:
    with path.open("ab") as file:
        file.writelines(json.dumps(item).encode() + b"\n" for item in items)
        file.flush()
        os.fsync(file.fileno())
