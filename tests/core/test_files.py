import os
from pathlib import Path

from roundhouse.core.system.files import new_folder, replacing, walk


def test_a_file_is_synced_before_its_rename_and_its_folder_after(tmp_path, monkeypatch):
    steps, replace = [], Path.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: steps.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "replace", lambda *paths: steps.append("rename") or replace(*paths))
    with replacing(path := tmp_path / "new" / "file") as file:
        file.write(b"a")
    top, folder, file = (each.stat().st_ino for each in (tmp_path, path.parent, path))
    assert steps == [top, file, "rename", folder]
    with new_folder(tmp_path / "whole") as draft:
        (draft / "part").touch()
        steps.clear()
    assert steps[-2:] == ["rename", top] and (tmp_path / "whole/part").stat().st_ino in steps[:-2]


def test_a_walk_follows_links_but_not_round_a_loop(tmp_path):
    for name in ("in/a", "in/.hidden", "elsewhere/b"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for link, target in (("in/linked", "elsewhere"), ("elsewhere/back", "in"), ("in/up", ".")):
        (tmp_path / link).symlink_to(tmp_path / target)
    assert list(walk(tmp_path / "in")) == [tmp_path / "in/a", tmp_path / "in/linked/b"]
