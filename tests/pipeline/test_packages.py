"""Code that has dependencies of its own. They come from a folder of wheels, so no index is asked."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.pipeline.files import write, write_module, write_wheel
from tests.servers import Server, command

VERSION = "import library\nclass It:\n    @roundhouse.serving\n    def go(self):\n        return library.VERSION"


@pytest.fixture
def index(tmp_path):
    for name, version in (("library", "1.0"), ("library", "2.0"), ("platformdirs", "0.1")):
        write_wheel(tmp_path / "wheels", name, version)
    return {"UV_NO_INDEX": "1", "UV_OFFLINE": "1", "UV_FIND_LINKS": str(tmp_path / "wheels")}


def inline(*wanted):
    return f"# /// script\n# dependencies = {json.dumps(wanted)}\n# ///\n"


def environments(home):
    return set(home.glob("cache/derived/*/packages-*"))


@pytest.mark.long
def test_two_modules_have_two_versions_and_one_is_swapped_under_traffic(home, index, tmp_path):
    old, new = write_module(home / "old", VERSION), write_module(home / "new", VERSION, inline("library>1"))
    (old / "requirements.txt").write_text("# Pinned\r\nLibrary == 1.0\r\n\r\nroundhouse-server[all]\r\n", "utf-16")
    with Server(home, old, new, env=index) as server, ThreadPoolExecutor(4) as clients:
        assert [server.ok("POST", f"/modules/{name}", {}) for name in ("old", "new")] == ["1.0", "2.0"]
        first, done = server.model("old")["version"], threading.Event()

        def traffic():
            seen = set()
            while not done.is_set():
                seen.add(server.ok("POST", "/modules/old", {}))
            return seen

        asking = [clients.submit(traffic) for _ in range(4)]
        try:
            write_wheel(tmp_path / "wheels", "library", "3.0")
            (tmp_path / "wheels" / "library-4.0-py3-none-any.whl").write_text("damaged")
            for wanted, cause in (("library==9", "cannot be resolved"), ("library==4.0", "library"), ("-e .", "")):
                (old / "requirements.txt").write_text(wanted)
                assert cause in server.refused("/admin/models/old", {"source": str(old)}, 400, "PUT")
                assert server.model("old")["version"] == first
            (tmp_path / "wheels" / "library-4.0-py3-none-any.whl").unlink()
            (old / "requirements.txt").write_text("-r more.txt")
            (old / "more.txt").write_text("library==3.0")
            assert "Installing its packages" in str(
                server.http("PUT", "/admin/models/old", {"source": str(old)}, {"Accept": "application/x-ndjson"})[1]
            )
            assert server.ok("POST", "/modules/old", {}) == "3.0"
        finally:
            done.set()
        assert "1.0" in set().union(*(each.result() for each in asking))

        server.put("new", new)
        assert server.ok("POST", "/modules/new", {}) == "2.0"  # as it was resolved
        before = environments(home)
        server.put("new", new, refresh=True)
        assert server.ok("POST", "/modules/new", {}) == "3.0" and environments(home) == before and len(before) == 3
        server.ok("POST", "/admin/rollback", {"name": "old"})
        assert server.ok("POST", "/modules/old", {}) == "1.0"
        server.run("prune", "--keep", 0)
        assert len(environments(home)) == 2
        assert [server.ok("POST", f"/modules/{name}", {}) for name in ("old", "new")] == ["1.0", "3.0"]


def test_a_pipelines_packages_come_before_the_servers_in_every_process(home, index):
    body = """
    import library, platformdirs
    seen = lambda *_: {"seen": [library.VERSION, platformdirs.VERSION]}
    last = op(op(read, name="a")(seen), op(read, name="b", worker="process")(seen))(lambda a, b: {"both": [a, b]})
    """
    flow = write(home, body)
    flow.write_text(inline("library<2", "platformdirs==0.1") + flow.read_text())
    (home / "requirements.txt").write_text("what-the-project-around-it-needs")
    with Server(home, "--pipeline", flow, env=index) as server:
        assert server.ok("POST", "/pipelines/flow", {}) == {"both": [{"seen": ["1.0", "0.1"]}] * 2}
    assert len(environments(home)) == 1


def test_an_installed_module_brings_its_packages(home):
    write_wheel(home / "it" / "wheels", "library", "1.0")
    folder = write_module(home / "it", VERSION)
    (folder / "requirements.txt").write_text("--no-index\n--find-links wheels\nlibrary")
    assert "Installed it==1" in command(home, "install", folder).stdout
    command(home, "prune")
    [environment] = environments(home)
    environment.rename(home / "as after a restore")
    folder.rename(home / "elsewhere")
    with Server(home, "it==1", env={"UV_OFFLINE": "1"}) as server:
        assert server.ok("POST", "/modules/it", {}) == "1.0"
