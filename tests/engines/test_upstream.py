import httpx2 as httpx
import pytest

from roundhouse.core.errors import Unavailable
from roundhouse.engines.external.upstream import Upstream


def test_a_failure_without_words_is_named_by_its_kind(monkeypatch):
    def get(*_):
        raise httpx.ReadTimeout("")

    monkeypatch.setattr(httpx.Client, "get", get)
    with pytest.raises(Unavailable, match="does not answer: ReadTimeout"):
        Upstream("http://localhost/v1", None, local=True).models()
