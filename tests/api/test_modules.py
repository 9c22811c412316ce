"""Users' modules and ONNX files, and PaddleHub's interface to them."""

import base64
import json
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

import roundhouse
from tests.samples import MINI, file_of
from tests.servers import Server, command, environment, free_port, is_gone, wait_for

JSON = {"Content-Type": "application/json"}
# As written for PaddleHub, but for the first two lines.
GREETER = """
import roundhouse as hub
from roundhouse.module import moduleinfo, runnable, serving

import os
from greeter.words import HELLO
from .words import HELLO as SAME
import words

@moduleinfo(name="greeter", version="{version}", summary="Greets.", author="", author_email="", type="nlp/demo")
class Greeter(hub.Module):
    def _initialize(self, mark="."):
        self.mark = mark + open(os.path.join(self.directory, "assets", "tail.txt")).read()

    @serving
    def greet(self, texts, upper=False, use_gpu=False):
        if not texts:
            raise ValueError("No texts.")
        if texts == "where":
            return [os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), use_gpu]
        return [(str.upper if upper else str)(f"{{HELLO}} {{each}}{{self.mark}}") for each in texts]

    @runnable
    def run_cmd(self, argvs):
        pass
"""


def module(folder, body, decorator="serving"):
    folder.mkdir(parents=True, exist_ok=True)
    head = f'import roundhouse\n@roundhouse.moduleinfo(name="m", version="1")\nclass M:\n    @roundhouse.{decorator}\n'
    (folder / "module.py").write_text(head + textwrap.indent(textwrap.dedent(body).strip(), "    "))
    return folder


@pytest.fixture(scope="module")
def installed(new_home, tmp_path_factory):
    home = new_home()
    for version, hello in (("1.10.0", "Hi"), ("1.9.0", "Hello")):
        (folder := tmp_path_factory.mktemp("v") / "my-folder" / "assets").mkdir(parents=True)
        (folder / "tail.txt").write_text("~")
        (folder.parent / "module.py").write_text(GREETER.format(version=version))
        (folder.parent / "words.py").write_text(f"HELLO = {hello!r}")
        assert command(home, "install", folder.parent).stdout == f"Installed greeter=={version}.\n"
        (folder.parent / "words.py").unlink()  # what is installed is a copy
    return home


@pytest.fixture(scope="module")
def server(installed):
    with Server(installed, "greeter==1.9.0", "greeter==1.10.0", "latest=greeter") as server:
        yield server


def test_versions_serve_side_by_side_with_paddlehubs_statuses(server):
    assert server.predict("greeter:1.9.0", texts=["you"]) == {"status": "000", "msg": "", "results": ["Hello you.~"]}
    for name in ("greeter==1.10.0", "latest"):
        assert server.predict(name, texts=["you"])["results"] == ["Hi you.~"]
    assert server.predict("latest", texts=[]) == {"status": "101", "msg": "No texts.", "results": ""}
    assert "unexpected keyword argument 'text'" in server.predict("latest", text="a")["msg"]
    assert server.predict("nope") == {"status": "111", "msg": "Module nope is not available.", "results": ""}
    status, answer, _ = server.http("POST", "/predict/latest", "texts=a")
    assert (status, answer["status"], answer["results"]) == (200, "112", "")
    for body, cause in (("{", "not valid JSON"), ('{"texts": [100000000000000000000000]}', "beyond 64 bits")):
        status, answer, _ = server.http("POST", "/predict/latest", body, JSON)
        assert (status, answer["status"]) == (400, "101") and cause in answer["msg"]


def test_options_last_through_a_swap_and_files_through_a_prune(server):
    port = ["--port", server.port]
    command(
        server.home,
        "swap",
        "loud",
        "greeter==1.9.0",
        "-o",
        'init_args={"mark": "!"}',
        "-o",
        'predict_args={"upper": true}',
        *port,
    )
    assert server.predict("loud", texts=["a"], upper=False)["results"] == ["Hello a!~"]
    server.ok("POST", "/admin/prune", {})
    server.put("loud", "greeter==1.10.0")
    assert server.predict("loud", texts=["a"])["results"] == ["HI A!~"]
    assert "There is 1.9.0, 1.10.0" in server.refused("/admin/models/loud", {"source": "greeter==2"}, method="PUT")


def test_a_module_loads_in_python_too(installed):
    code = "import roundhouse as hub\n"
    code += "print([hub.Module(name='greeter', version=v, mark='?').greet(['a']) for v in ('1.9.0', None)])"
    result = subprocess.run([sys.executable, "-c", code], env=environment(installed), capture_output=True, text=True)
    assert result.stdout == "[['Hello a?~'], ['Hi a?~']]\n", result.stderr


def test_requests_are_batched_and_a_bad_one_fails_alone(server, tmp_path):
    body = """
    def predict(self, numbers, scale=1):
        return [[scale / each, len(numbers)] for each in numbers]
    """
    server.put("m", module(tmp_path, body, 'serving(batch="numbers", batch_size=8, batch_wait=60)'))
    with ThreadPoolExecutor(4) as clients:
        answers = list(clients.map(lambda n: server.predict("m", numbers=[n, 8])["results"], [1, 2, 4, 5]))
        assert answers == [[[1 / n, 8], [1 / 8, 8]] for n in (1, 2, 4, 5)]
        answers = list(clients.map(lambda n: server.predict("m", numbers=[n, 8]), [1, 0, 4, 5]))
    assert [each["status"] for each in answers] == ["000", "101", "000", "000"]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_generator_streams_and_is_closed_when_the_client_leaves(server, tmp_path, kind):
    body = f"""
    {kind} predict(self, count, fail=False):
        try:
            for each in range(count):
                yield {{"n": each}}
            assert not fail, "Broke."
        finally:
            open({str(tmp_path)!r} + f"/closed-{{count}}", "w")
    """
    server.put("m", module(tmp_path / "m", body))
    assert server.predict("m", count=2)["results"] == [{"n": 0}, {"n": 1}]
    headers = JSON | {"Accept": "text/event-stream"}
    *events, done = server.http("POST", "/predict/m", {"count": 1, "fail": True}, headers)[1].split("\n\n")[:-1]
    assert [list(json.loads(each[6:]).values()) for each in events] == [["000", "", {"n": 0}], ["101", "Broke.", ""]]
    assert done == "data: [DONE]"
    connection = server.send("POST", "/predict/m", {"count": 10**12}, headers)
    with connection.getresponse() as response:
        response.readline()
    connection.close()
    wait_for((tmp_path / f"closed-{10**12}").exists)


def test_results_pictures_and_crashes(server, tmp_path):
    body = """
    def predict(self, what, images=()):
        import os, subprocess, sys, numpy as np
        pixels = [roundhouse.base64_to_cv2(each) for each in images]
        return {
            "pictures": lambda: [(each[0, 0], roundhouse.cv2_to_base64(each)) for each in pixels],
            "values": lambda: {1: np.float32(0.5), "a": np.eye(2, dtype=np.float16), "b": b"hi", "c": float("nan")},
            "object": lambda: {"a": [object()]},
            "child": lambda: subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]).pid,
            "terminate": lambda: (each := subprocess.Popen(["sleep", "99"])).terminate() or each.wait(),
            "exit": lambda: sys.exit("Bye."),
            "crash": lambda: os._exit(1),
        }[what]()
    """
    server.put("m", module(tmp_path, body))
    red = base64.b64encode(file_of(Image.new("RGB", (8, 8), "red"))).decode()
    [[pixel, back]] = server.predict("m", what="pictures", images=[red])["results"]
    assert pixel == [0, 0, 255] and base64.b64decode(back)[:2] == b"\xff\xd8"
    np.testing.assert_allclose(roundhouse.base64_to_cv2(back)[0, 0], pixel, atol=2)
    assert "not a picture" in server.predict("m", what="pictures", images=["abcd"])["msg"]
    assert server.predict("m", what="values")["results"] == {"1": 0.5, "a": [[1, 0], [0, 1]], "b": "aGk=", "c": None}
    assert "result['a'][0] is a object" in server.predict("m", what="object")["msg"]
    assert server.predict("m", what="terminate")["results"] == -15
    assert server.predict("m", what="exit")["msg"] == "Bye."
    status, answer, _ = server.http("POST", "/predict/m", {"what": "crash"}, JSON)
    assert (status, answer["status"]) == (503, "101")
    child = server.predict("m", what="child")["results"]
    server.ok("POST", "/admin/unload", {"name": "m"})
    assert is_gone(child)


@pytest.mark.parametrize(
    ("body", "decorator", "cause"),
    [
        ("def f(self): pass", "runnable", "M has no method with @serving"),
        ("def f(self) pass", "serving", "module.py, line 5: SyntaxError"),
        ("def f(self): pass\nimport paddle_absent", "serving", "module.py, line 6: ModuleNotFoundError"),
        (
            "def f(self): pass\ndef __init__(self, size): pass",
            "serving",
            "missing 1 required positional argument: 'size'",
        ),
        ("def f(self): pass", 'serving(batch="texts")', "must be a plain method with that argument"),
    ],
)
def test_a_broken_module_says_where(server, tmp_path, body, decorator, cause):
    assert cause in server.refused(
        "/admin/models/bad", {"source": str(module(tmp_path, body, decorator))}, method="PUT"
    )


def test_an_onnx_file_takes_and_gives_tensors(server, tmp_path):
    server.put("m", "Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx", options={})
    inputs = dict(transformers.AutoTokenizer.from_pretrained(MINI)(["Hello there"]))
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    [expected] = session.run(None, {name: np.array(value) for name, value in inputs.items()})
    np.testing.assert_allclose(server.predict("m", **inputs)["results"]["last_hidden_state"], expected, atol=1e-5)
    for body, cause in [
        ({}, "attention_mask is missing. The model takes: input_ids (int64"),
        (inputs | {"input_ids": [[1.5, 2, 3, 4]]}, "input_ids must be a rectangular array of int64"),
        (inputs | {"input_ids": [[1], [2, 3]]}, "input_ids must be a rectangular"),
        (inputs | {"input_ids": [1, 2]}, "Invalid rank"),
    ]:
        status, answer, _ = server.http("POST", "/predict/m", body, JSON)
        assert status == 400 and cause in answer["msg"]
    (tmp_path / "bad.onnx").write_text("not a model")
    assert "bad.onnx is damaged" in server.refused(
        "/admin/models/m", {"source": str(tmp_path / "bad.onnx")}, method="PUT"
    )
    assert "holds 2 models" in server.refused("/admin/models/m", {"source": "Xenova/all-MiniLM-L6-v2"}, method="PUT")


def test_another_packages_engine_is_found_by_its_entry_point(home, tmp_path):
    (tmp_path / "echo-1.dist-info").mkdir()
    (tmp_path / "echo-1.dist-info" / "METADATA").write_text("Name: echo\nVersion: 1")
    (tmp_path / "echo-1.dist-info" / "entry_points.txt").write_text("[roundhouse.engines]\necho = echo:Echo")
    code = """
    from roundhouse.core.events import Footprint, ModelInfo, Result
    class Echo:
        footprint, info = Footprint({"ram": 1}), ModelInfo("echo", "cpu", "python", 0, False, tasks=["call"])
        def __init__(self, spec, host):
            self.text = host.locate(spec.files)["weights.txt"].read_text() * spec.options["times"]
        def load(self):
            return self
        async def run(self, request):
            yield Result(self.text)
    """
    (tmp_path / "echo.py").write_text(textwrap.dedent(code))
    (home / "weights.txt").write_text("ab")
    (home / "roundhouse.toml").write_text('[models.e]\nsource = "weights.txt"\nengine = "echo"\noptions.times = 2')
    with Server(home, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert server.predict("e")["results"] == "abab"


def serving(home, *arguments, **options):
    return Server(home, *arguments, verb=("serving", "start"), env={"HUB_HOME": str(home / "hub")}, **options)


def stop(server):
    command(server.home, "serving", "stop", "-p", server.port, env={"HUB_HOME": str(server.home / "hub")})
    assert server.process.wait(30) == 0


def test_serving_start_and_stop(installed):
    port = free_port()
    record = installed / "hub" / "conf" / f"serving_{port}.json"
    with serving(installed, "-m", "greeter==1.9.0", "--use_multiprocess", "-w", 2, "-mi", "{}", port=port) as server:
        assert server.predict("greeter", texts=["a"])["results"] == ["Hello a.~"]
        wait_for(lambda: len(server.model("greeter")["pids"]) == 2)
        assert json.loads(record.read_text()).items() >= {"pid": server.process.pid, "module": ["greeter"]}.items()
        workers = server.workers()
        stop(server)
    assert all(map(is_gone, workers)) and not record.exists()

    entry = {"init_args": {"name": "greeter", "version": "1.10.0", "mark": "!"}, "predict_args": {"upper": True}}
    config = {"modules_info": {"loud": entry}, "port": port, "use_gpu": True, "gpu": "3,5", "use_multiprocess": True}
    (installed / "config.json").write_text(json.dumps(config), "utf-8-sig")
    with serving(installed, "-c", "config.json", port=port) as server, ThreadPoolExecutor(8) as clients:
        assert server.predict("loud", texts=["a"]) == {"status": "000", "msg": "", "results": ["HI A!~"]}
        assert server.predict("greeter", texts=["a"])["status"] == "111"
        seen = set()

        def both_answered():
            seen.update(clients.map(lambda _: tuple(server.predict("loud", texts="where")["results"][1:]), range(16)))
            return len(seen) == 2

        wait_for(both_answered)
        assert seen == {("3", True), ("5", True)}


def test_bert_service(home):
    with serving(home, "bert_service", "-m", MINI) as server:
        answer = server.ok("POST", "/BertService/inference", {"instances": [{"token_ids": [101, 7592, 102]}] * 2})
        assert [len(each["instances"][0]["values"]) for each in answer["instances"]] == [384, 384]
        wrong = {"instances": [{"token_ids": [101, 102], "input_masks": [1.0]}]}
        assert "instances[0].input_masks must have 2" in server.refused("/BertService/inference", wrong)
        command(home, "serving", "stop", "bert_service", "-p", server.port)
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('{"modules_info": {"absent": {}}}', "an installed module"),
        ('{"modules_info": {}, "prot": 1}', "Did you mean port?"),
        ('{"modules_info": {"a": {}}, "port": 1, "port": 2}', "given twice"),
        ('{"modules_info": {"a": {}}, "use_gpu": true, "gpu": "all"}', "must list GPU numbers"),
        ('{"modules_info": [{"module": "a"}]}', "modules_info must be"),
        ('{"modules_info": ', "not valid JSON"),
    ],
)
def test_a_bad_config_ends_the_start(home, config, cause):
    (home / "c.json").write_text(config)
    result = command(
        home, "serving", "start", "-c", "c.json", check=False, env={"ROUNDHOUSE_PORT": "0", "HUB_HOME": str(home)}
    )
    assert result.returncode == 1 and cause in result.stderr


def test_uninstalling_frees_the_files(home, tmp_path):
    command(home, "install", module(tmp_path, "def f(self): pass"))
    assert [each["name"] for each in json.loads(command(home, "modules", "--json").stdout)["modules"]] == ["m"]
    command(home, "swap", "a", "m")
    command(home, "uninstall", "m==1")
    assert list((home / "blobs").iterdir())
    command(home, "rm", "a")
    assert not [*(home / "blobs").iterdir(), *(home / "cache" / "trees").iterdir()]
    assert [path.name for path in tmp_path.iterdir()] == ["module.py"]
