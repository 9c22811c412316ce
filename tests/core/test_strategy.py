import pytest

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.strategy import parse, place


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("cpu fp32i8", [("cpu", 0, 13)]),
        ("cuda fp16 *10 -> cpu fp32", [("cuda", 0, 10), ("cpu", 10, 13)]),
        ("cuda:0 bf16->cuda:1 bf16", [("cuda:0", 0, 6), ("cuda:1", 6, 13)]),
        ("cuda fp16 -> cpu fp32 *1", [("cuda", 0, 12), ("cpu", 12, 13)]),
        ("cuda fp16 *99 -> cpu fp32", [("cuda", 0, 13)]),
        ("cuda fp16 *0 -> cpu fp32 *2", [("cpu", 0, 13)]),
        ("cuda fp16i8 *4+ -> cpu fp32 *1", [("cuda", 0, 4), ("cuda", 4, 12), ("cpu", 12, 13)]),
        ("cuda fp16 *0+", [("cuda", 0, 13)]),
        ("cpu fp32 *3+", [("cpu", 0, 13)]),
    ],
)
def test_every_slot_is_placed_once(strategy, expected):
    assert [(segment.device, slots.start, slots.stop) for segment, slots in place(parse(strategy), 13)] == expected


@pytest.mark.parametrize(
    "strategy", ["", "cpu", "gpu fp16", "cuda fp16i4", "cuda fp16 +", "cuda fp16 *1+ -> cpu bf16 *1+", "cpu fp32 ->"]
)
def test_what_is_not_implemented_is_refused(strategy):
    with pytest.raises(InvalidRequest, match="DEVICE DTYPE"):
        parse(strategy)
