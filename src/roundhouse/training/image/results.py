"""What an image job has written, as the server takes it up."""

import filecmp
import glob
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from roundhouse.core.system.files import replacing
from roundhouse.training.image.recipe import Recipe

STATE, EVENTS = "state.pt", "events.out.tfevents."
_SAMPLE = re.compile(r"([0-9]{8,9})_([0-9]{2})\.png")


def sample_name(step: int, prompt: int) -> str:
    return f"{step:08d}_{prompt:02d}.png"


def list_samples(folder: Path, prompts: Sequence[str]) -> list[dict[str, Any]]:
    found = filter(None, (_SAMPLE.fullmatch(path.name) for path in sorted(folder.glob("samples/*.png"))))
    return [{"name": each[0], "step": int(each[1]), "prompt": prompts[int(each[2])]} for each in found]


def thin_out(folder: Path, recipe: Recipe, delivered: dict[Path, Path]) -> None:
    """Delete the periodic saves that `save_last_n_epochs` and its kin do not keep, and this job's copies of them."""
    kept = {
        ("", ".safetensors"): recipe.save_last_n_epochs,
        ("step", ".safetensors"): recipe.save_last_n_steps,
        ("", f"-state/{STATE}"): recipe.save_last_n_epochs_state or recipe.save_last_n_epochs,
        ("step", f"-state/{STATE}"): recipe.save_last_n_steps_state or recipe.save_last_n_steps,
    }
    for (unit, end), last in ((kind, last) for kind, last in kept.items() if last):
        start = f"{recipe.output_name}-{unit}"
        paths = folder.glob(f"outputs/{glob.escape(start)}{'[0-9]' * (8 if unit else 6)}{end}")
        found = sorted(
            (int(path.relative_to(folder / "outputs").as_posix()[len(start) : -len(end)]), path) for path in paths
        )
        old = [each for each in found if each[0] < found[-1][0] - last] if unit else found[:-last]
        for _, path in old:
            for each in filter(None, (delivered.pop(path, None), path)):
                each.unlink(missing_ok=True)
                if each.name == STATE and not any(each.parent.iterdir()):
                    each.parent.rmdir()


def deliver_events(folder: Path, run: Path) -> None:
    for path in sorted(folder.glob(f"outputs/{EVENTS}{'[0-9]' * 10}")):
        if not (run / path.name).exists():
            with replacing(run / path.name, run / ".draft") as copy:  # TensorBoard would read a draft of the usual name
                copy.write(path.read_bytes())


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
