import pytest

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.sizes import parse_size


@pytest.mark.parametrize(
    ("text", "size"), [("8GiB", 2**33), ("8G", 2**33), ("8 gb", 8 * 10**9), ("1.5MiB", 3 * 2**19), (4096, 4096)]
)
def test_sizes(text, size):
    assert parse_size("memory", text) == size


@pytest.mark.parametrize("text", ["8", "-1GiB", "1,5GiB", "lots", "", True, "99999999999TiB"])
def test_doubtful_sizes_are_refused(text):
    with pytest.raises(InvalidRequest, match="memory must be a size"):
        parse_size("memory", text)
