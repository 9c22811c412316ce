import pytest

from roundhouse.training.processes.checkpoints import Checkpoints, checkpoints_of, last_checkpoint


def test_the_last_two_whole_checkpoints_are_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path, 0, 12)
    assert last_checkpoint(tmp_path) is None and checkpoints.due(11) and not checkpoints.due(12)
    (tmp_path / "checkpoints/next.part").mkdir(parents=True)
    (tmp_path / "checkpoints/next.part/half").touch()
    for step in (8, 9, 10):
        with checkpoints.writing(step) as draft:
            assert step not in checkpoints_of(tmp_path) and not list(draft.iterdir())
            (draft / "state").write_text(str(step))
    with pytest.raises(OSError, match="full"), checkpoints.writing(11):
        raise OSError("The disk is full.")
    assert {each.name for each in (tmp_path / "checkpoints").iterdir()} == {"9", "10"}
    assert (last_checkpoint(tmp_path) / "state").read_text() == "10"
