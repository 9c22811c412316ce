import pytest

from roundhouse.cli.config import Config, Declared, read_config
from roundhouse.core.errors import InvalidRequest

SAMPLE = """\
# Café
port = 9000
memory = { ram = "8GiB", "cuda:1" = "1GB" }
allowed_origins = [
    "https://app.example/",
]

[models."qwen2.5:small"]
source = "weights"
workers = 2
sampling.temperature = 0.5
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "weights").mkdir()

    def read(content, **flags):
        (tmp_path / "roundhouse.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_config(flags, tmp_path / "roundhouse.toml")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_people_save_it(read, tmp_path, encoding, newline):
    model = Declared(str(tmp_path / "weights"), None, {"workers": 2, "sampling": {"temperature": 0.5}})
    assert read(SAMPLE.replace("\n", newline).encode(encoding)) == Config(
        port=9000,
        memory={"ram": 2**33, "cuda:1": 10**9},
        allowed_origins=["https://app.example"],
        models={"qwen2.5:small": model},
    )


def test_flags_beat_the_environment_which_beats_the_file(read, monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_PORT", "9001")
    monkeypatch.setenv("ROUNDHOUSE_MEMORY", "2GiB,cuda=3GiB")
    assert (read(SAMPLE).port, read(SAMPLE, port=9002).port) == (9001, 9002)
    assert read(SAMPLE).memory == {"ram": 2**31, "cuda:0": 3 * 2**30}
    monkeypatch.setenv("ROUNDHOUSE_PORT", "high")
    with pytest.raises(InvalidRequest, match="ROUNDHOUSE_PORT must be"):
        read(SAMPLE)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("port", "prot", "line 2: prot .* Did you mean port"),
        ("allowed_origins", "allowed-origins", "line 4: .* Did you mean allowed_origins"),
        ("[models", "[model", "line 8: .* Did you mean models"),
        ("source", "sorce", "line 9: .* Did you mean source"),
        ("workers", "Workers", "line 10: .* Did you mean workers"),
        ("temperature", "temprature", "line 11: .* Did you mean temperature"),
        ("workers = 2", "workers = -1", "line 10: workers must be"),
        ("workers = 2", "port = 1", "line 10: port is not a known key"),
        ('"8GiB"', "8", "line 3: memory must be a size"),
        ("https://app.example/", "*", "line 4: .* no wildcard"),
        ('"qwen2.5:small"', "qwen2.5", "line 8: A name with a dot needs quotes"),
        ('source = "weights"', "", "line 8: .* no source"),
        ('"weights"', r'"C:\Users\me"', "line 9.*single quotes"),
        ("9000", "", "line 2"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, right, wrong, message):
    with pytest.raises(InvalidRequest, match=message):
        read(SAMPLE.replace(right, wrong, 1))
