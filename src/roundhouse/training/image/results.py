"""What an image job has written, as the server takes it up."""

import filecmp
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from roundhouse.core.system.files import replacing

STATE = "state.pt"
_SAMPLE = re.compile(r"([0-9]{8,9})_([0-9]{2})\.png")


def sample_name(step: int, prompt: int) -> str:
    return f"{step:08d}_{prompt:02d}.png"


def list_samples(folder: Path, prompts: Sequence[str]) -> list[dict[str, Any]]:
    found = filter(None, (_SAMPLE.fullmatch(path.name) for path in sorted(folder.glob("samples/*.png"))))
    return [{"name": each[0], "step": int(each[1]), "prompt": prompts[int(each[2])]} for each in found]


def deliver(folder: Path, output_dir: Path, output_name: str, mark: str, delivered: dict[Path, Path]) -> None:
    """Copy the whole files that are not yet among `delivered`, and note there where each went.

    Where another file has the name, this job's `mark` is added to it.
    """
    saves = [*folder.glob("outputs/*.safetensors"), *folder.glob(f"outputs/*/{STATE}")]
    targets = {path: output_dir / path.relative_to(folder / "outputs") for path in saves}
    targets |= {path: output_dir / "sample" / f"{output_name}_{path.name}" for path in folder.glob("samples/*.png")}
    for path in sorted(targets.keys() - delivered.keys()):
        target = targets[path]
        if target.exists() and not filecmp.cmp(path, target, shallow=False):
            in_folder = Path(f"{target.parent}-{mark}", STATE)
            target = in_folder if target.name == STATE else target.with_stem(f"{target.stem}-{mark}")
        with path.open("rb") as source, replacing(target) as copy:
            shutil.copyfileobj(source, copy)
        delivered[path] = target
