import shutil

import pytest

from roundhouse.core.errors import RoundhouseError
from roundhouse.training.nodes.mirror import Receiver, Sender, listing


def test_a_batch_takes_effect_whole_or_not_at_all(tmp_path):
    there, here, sent = tmp_path / "there", tmp_path / "here", []
    (there / "checkpoints/1").mkdir(parents=True)
    (there / "checkpoints/1/weights").write_text("old")
    shutil.copytree(there, here)
    sender, receiver = Sender(there, lambda *message: sent.append(message)), Receiver(here)
    shutil.rmtree(there / "checkpoints/1")
    new = {"checkpoints/2/weights": bytes(range(256)) * 10_000, "checkpoints/2/empty": b""}
    for name, data in (new | {"checkpoints/3.part/weights": b"half", "log.txt": b"its own"}).items():
        (there / name).parent.mkdir(exist_ok=True)
        (there / name).write_bytes(data)
    assert sender.send_changes()
    for messages, expected in ((sent[:-1], {"checkpoints/1/weights": b"old"}), (sent, new)):
        for step, *arguments in messages:
            getattr(receiver, step)(*arguments)
        assert {name: (here / name).read_bytes() for name in listing(here)} == expected
    assert sorted(each.name for each in here.rglob("*")) == ["2", "checkpoints", "empty", "weights"]
    for name in ("../outside", str(tmp_path / "outside")):
        with pytest.raises(RoundhouseError, match="outside the job's folder"):
            receiver.append(name, b"x")
