import os
import signal
import sys
import time
from functools import partial

import pytest

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.sizes import parse_size
from roundhouse.core.system import sandbox


def call(work, seconds=60):
    return sandbox.call(work, seconds, 2**28, InvalidRequest("It gave up."))


@pytest.mark.parametrize(
    ("work", "seconds"),
    [
        (partial(signal.raise_signal, signal.SIGSEGV), 60),
        (partial(time.sleep, 60), 0.2),
        (partial(bytearray, 2**30), 60),
    ],
    ids=["crash", "hang", "greed"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="memory is limited only there")
def test_a_fault_ends_only_the_helper(work, seconds):
    before = call(os.getpid)
    with pytest.raises(InvalidRequest, match="gave up"):
        call(work, seconds)
    assert call(os.getpid) == call(os.getpid) not in (before, os.getpid())


def test_an_error_keeps_its_field():
    with pytest.raises(InvalidRequest) as caught:
        call(partial(parse_size, "size", "much"))
    assert caught.value.field == "size"
