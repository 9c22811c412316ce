import gc
import os
import zlib

import pytest
import torch
import transformers

from tests.checkpoints import REAL, SMALL, download, make_adapter, make_model

pytest.register_assert_rewrite("tests.servers")
transformers.logging.disable_progress_bar()
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the hundreds of processes compiles the source anew
# Tests run side by side, and threads that spin for each other on a full machine take many times as long.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
gc.set_threshold(50_000)  # a full collection takes half a second once those libraries are imported
_SHARES = 24
_LONGEST = (
    "test_cluster.py",
    "test_jobs.py",
    "test_learning.py",
    "test_training.py",
    "test_cpu.py",
    "test_install.py",
    "test_commands.py",
    "test_manual.py",
    "test_pages.py",
    "test_changes.py",
    "test_pool.py",
    "test_speech.py",
    "test_encoders.py",
)


def pytest_addoption(parser):
    parser.addoption("--long-share", metavar="TEXT", help="also run the share of the long tests that this text picks")


def pytest_configure(config):
    if config.option.long_share is not None:
        config.option.markexpr = ""


def pytest_collection_modifyitems(config, items):
    """The long files start first, so that no core is left alone with one at the end."""
    if (text := config.option.long_share) is not None:
        long = [item for item in items if item.get_closest_marker("long")]
        left_out = set(long) - set(long[zlib.crc32(text.encode()) % _SHARES :: _SHARES])
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    items.sort(key=lambda item: item.path.name not in _LONGEST)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """An engine that loads in this process takes it offline, which later tests' servers must not inherit."""
    for name in ("HF_HUB_OFFLINE", "USE_HUB_KERNELS", "HF_HUB_DISABLE_PROGRESS_BARS"):
        monkeypatch.setenv(name, os.environ.get(name, "0"))


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared" / "cache"
    (folder / "kernels").mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def new_home(tmp_path_factory, cache):
    """Empty homes, which share only the compiled kernels."""

    def make():
        home = tmp_path_factory.mktemp("home")
        (home / "cache").mkdir()
        (home / "cache" / "kernels").symlink_to(cache / "kernels", target_is_directory=True)
        return home

    return make


@pytest.fixture
def home(new_home, monkeypatch):
    path = new_home()
    monkeypatch.setenv("ROUNDHOUSE_HOME", str(path))
    return path


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=32768)


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("other"), seed=1, max_position_embeddings=32768)


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, tiny):
    return [make_adapter(tmp_path_factory.mktemp("adapter"), tiny, seed=seed) for seed in range(2)]


@pytest.fixture(scope="session")
def small():
    return download(SMALL)


@pytest.fixture(scope="session")
def real():
    return download(REAL)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
