"""Pipelines written for Paddle Serving."""

import base64
import http.client
import io
import json
import os
import re
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import onnx
import pytest
import yaml

from roundhouse.compat.paddle import PipelineClient
from roundhouse.compat.paddle.batches import concatenated, sliced
from roundhouse.compat.paddle.brpc import Brpc
from roundhouse.core.formats.paddle import Signature, Variable
from roundhouse.pipeline.remote.errors import Unreachable
from tests.pipeline.files import noted
from tests.servers import Server, command, environment, free_port, wait_for

PEER = [sys.executable, str(Path(__file__).with_name("paddle_peer.py"))]
SERVICE = """
from paddle_serving_server.pipeline.channel import ProductErrCode
from paddle_serving_server.web_service import WebService, Op
import time
import numpy as np

class Codes(ProductErrCode):
    EMPTY = 51

class DoubleOp(Op):
    def init_op(self):
        self.separator = ","

    def preprocess(self, input_dicts, data_id, log_id):
        (name, request), = input_dicts.items()
        assert name == "@DAGExecutor"
        x = request["x"]
        if isinstance(x, str):
            if not x:
                return None, False, Codes.EMPTY, "No x."
            x = np.array([float(each) for each in x.split(self.separator)])
        return {"x": x.astype("float32").reshape(-1, 2)}, "skip" in request, None, ""

    def process(self, feed_batch, typical_logid=0):
        open("batch-sizes", "a").write(str(len(feed_batch)))
        if typical_logid == 404:
            time.sleep(5)
        return super().process(feed_batch, typical_logid)

    def postprocess(self, input_dicts, fetch_dict, data_id, log_id):
        if log_id == 7:
            return {"y": str(fetch_dict["y"].tolist()), "log": log_id}, None, ""
        return fetch_dict, None, ""

class Service(WebService):
    def get_pipeline_response(self, read_op):
        return DoubleOp(name="double", input_ops=[read_op])

if __name__ == "__main__":
    service = Service(name="uci")
    service.prepare_pipeline_config("config.yml")
    service.run_service()
"""
DOUBLED = {"y": "array([[2., 4.]], dtype=float32)"}


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """0.9 has the pipeline's stubs, and 0.6 is the last with `MultiLangClient`'s."""
    folders = {}
    for version in ("0.9.0", "0.6.3"):
        folders[version] = folder = tmp_path_factory.mktemp("paddle")
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:", "--dest", folder]
        subprocess.run([*pip, f"paddle-serving-server=={version}"], check=True, capture_output=True)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if "_pb2" in name])
    return folders


@pytest.fixture(scope="module")
def server(new_home):
    with Server(new_home()) as server:
        yield server


def peer_environment():
    return os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}


def prepare(folder, script=SERVICE, op=None, **settings):
    def tensor(name):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, 2])

    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Add", ["x", "x"], ["y"])], "double", [tensor("x")], [tensor("y")]
    )
    (folder / "uci_model").mkdir(exist_ok=True)
    onnx.save(
        onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 13)]),
        folder / "uci_model" / "m.onnx",
    )
    local = {
        "model_config": "uci_model",
        "client_type": "local_predictor",
        "fetch_list": ["y"],
        "device_type": 0,
        "devices": "",
    }
    config = {
        "http_port": free_port(),
        "rpc_port": free_port(),
        "op": {"double": {"local_service_conf": local, **(op or {})}},
    } | settings
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    (folder / "web_service.py").write_text(script)
    return folder / "web_service.py", config


def post(config, body, path="/uci/prediction", headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", config["http_port"], timeout=60)
    try:
        connection.request("POST", path, body if isinstance(body, str) else json.dumps(body), headers or {})
        return json.load(connection.getresponse())
    finally:
        connection.close()


def ask(config, logid=0, path="/uci/prediction", **values):
    answer = post(config, {"key": list(values), "value": list(values.values()), "logid": logid}, path)
    return answer["err_no"], dict(zip(answer["key"], answer["value"], strict=True))


def refuses(config):
    try:
        post(config, {})
    except OSError:
        return True


@pytest.mark.parametrize("threads", [True, False])
def test_http_with_paddles_codes(server, tmp_path, threads):
    file, config = prepare(tmp_path, op={"timeout": 2500}, dag={"is_thread_op": threads, "tracer": {"interval_s": 0.2}})
    server.put("uci", file)
    expected = {"err_no": 0, "err_msg": "", "key": ["y"], "value": [DOUBLED["y"]], "tensors": []}
    assert post(config, {"key": ["x"], "value": ["1, 2"]}) == expected
    assert ask(config, x="1, 2", skip="") == (0, {"x": "array([[1., 2.]], dtype=float32)"})
    assert post(config, {"key": ["x"], "value": [""]}) == expected | {
        "err_no": 51,
        "err_msg": "No x.",
        "key": [],
        "value": [],
    }
    assert ask(config, 7, x="1, 2") == (7000, {})
    assert ask(config, x="__import__('os')") == (10000, {})
    assert ask(config, 404, x="1, 2") == (6000, {})
    assert ask(config, path="/other/prediction", x="1, 2") == (3002, {})
    assert [post(config, body)["err_no"] for body in ("{", {"key": ["x"]}, {"key": [1], "value": [1]})] == [5000] * 3
    code, values = ask(config, x="1, 2", **{"pipeline.profile": "1"})
    head, _, marks = values["pipeline.profile"].split("\t")
    names, times = zip(*(each.split(":") for each in marks.split()), strict=True)
    assert (code, head, names[2:]) == (
        0,
        "PROFILE",
        tuple(f"{hook}#[double|0]_{side}" for hook in ("prep", "midp", "postp") for side in "01"),
    )
    assert times[0] <= times[2] <= times[-1] <= times[1]
    wait_for(
        lambda: all(
            each in noted(tmp_path / "PipelineServingLogs" / "pipeline.tracer")
            for each in ("Op(double):", "midp[", ".99[")
        )
    )
    assert server.ok("POST", "/pipelines/uci", {"x": "1, 2"}) == {"y": [[2, 4]]}
    model = onnx.load(tmp_path / "uci_model" / "m.onnx")
    model.graph.node[0].op_type = "Sub"
    onnx.save(model, tmp_path / "uci_model" / "m.onnx")
    server.put("uci", file)
    assert server.ok("POST", "/pipelines/uci", {"x": "1, 2"}) == {"y": [[0, 0]]}
    server.ok("DELETE", "/admin/models/uci")
    wait_for(lambda: refuses(config))


def test_grpc_with_paddles_own_stubs_and_batches(server, tmp_path, wheels):
    file, config = prepare(
        tmp_path, op={"batch_size": 3, "auto_batching_timeout": 60_000}, worker_num=3, dag={"use_profile": True}
    )
    server.put("uci", file)
    with ThreadPoolExecutor(3) as clients:
        answers = list(clients.map(lambda x: ask(config, x=x)[1]["y"], ["1,2", "1,2,3,4", "0,0"]))
    assert answers == [repr(2 * np.array(each, np.float32)) for each in ([[1, 2]], [[1, 2], [3, 4]], [[0, 0]])]
    assert noted(tmp_path / "batch-sizes") == "3"
    wait_for(lambda: "PROFILE\tpid:" in server.output())

    server.put(
        "uci", prepare(tmp_path, **{key: config[key] for key in ("http_port", "rpc_port")})[0]
    )  # on the same ports

    def npy(array):
        np.save(data := io.BytesIO(), array)
        return {"tensors": [{"name": "x", "elem_type": 13, "byte_data": base64.b64encode(data.getvalue()).decode()}]}

    requests = [
        {"key": ["x"], "value": ["1, 2"]},
        {"tensors": [{"name": "x", "elem_type": 0, "int64_data": [1, 2], "shape": [1, 2]}], "name": "uci"},
        npy(np.array([1.0, 2.0])),
        npy(np.array([{}, {}])),
        {"tensors": [{"name": "x", "elem_type": 1, "float_data": [1], "shape": [9]}]},
        {"name": "other"},
    ]
    call = [*PEER, "call", wheels["0.9.0"], address := f"127.0.0.1:{config['rpc_port']}"]
    result = subprocess.run(call, input=json.dumps(requests), env=peer_environment(), capture_output=True, text=True)
    assert list(map(json.loads, result.stdout.splitlines())) == [[0, DOUBLED]] * 3 + [[5000, {}]] * 2 + [[3002, {}]], (
        result.stderr
    )
    (client := PipelineClient()).connect([address])
    assert client.predict({"x": np.array([1, 2], "int16")}, pack_tensor_format=True, asyn=True).result().value == [
        DOUBLED["y"]
    ]
    assert "is in use by uci" in server.refused("/admin/models/second", {"source": str(file)}, method="PUT")


def test_an_early_pipeline_calls_a_multi_lang_server_with_fail_over(server, tmp_path, wheels):
    script = """
from roundhouse.compat.paddle_early import ChannelData, ChannelDataEcode, Op, PipelineServer, ReadOp
import numpy as np

class Parse(Op):
    def preprocess(self, channeldata):
        assert channeldata.ecode == ChannelDataEcode.OK.value
        if not channeldata.parse()["x"]:
            return ChannelData(ecode=ChannelDataEcode.TYPE_ERROR.value, error_info="No x.")
        return {"x": np.array(channeldata.parse()["x"].split(","), float)}

class Combine(Op):
    def preprocess(self, inputs):
        return {"y": inputs["far"].parse()["y"], "sent": [inputs["#G"].parse()["x"]]}

read = ReadOp()
far = Parse("far", [read], ENDPOINTS, ["y"], "client.prototxt", 2, 30, 1)
server = PipelineServer()
server.add_ops([read, far, Combine("combine", [read, far])])
server.prepare_server("config.yml")
server.run_server()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": peer_environment(), "text": True}
    with subprocess.Popen([*PEER, "serve", wheels["0.6.3"]], **pipes) as peer:
        endpoints = [f"127.0.0.1:{port}" for port in (free_port(), int(peer.stdout.readline()))]
        file, config = prepare(tmp_path, script.replace("ENDPOINTS", str(endpoints)), use_multithread=False)
        server.put("early", file)
        assert [ask(config, x="1,2") for _ in range(3)] == [(0, DOUBLED | {"sent": "['1,2']"})] * 3
        assert ask(config, x="") == (7000, {})
        peer.kill()
    assert ask(config, x="1,2") == (9000, {})


def test_own_request_and_response_ops_jumps_and_retries(server, tmp_path):
    script = """
from roundhouse.compat.paddle import Op, PipelineServer, RequestOp, ResponseOp, pipeline_service_pb2

class Reader(RequestOp):
    def unpack_request_package(self, request):
        return {"path": request.value[0]}, request.logid, None, ""

class Step(Op):
    def preprocess(self, inputs, data_id, log_id):
        [values] = inputs.values()
        open("attempts", "a").write(self.name)
        assert len(open("attempts").read()) > 1
        return {"path": values["path"] + self.name}, False, None, ""

    def process(self, *_):
        raise AssertionError("With no model, Paddle skips this.")

    def check_jumping(self, values):
        return values["path"].startswith("!")

class Writer(ResponseOp):
    def pack_response_package(self, channeldata):
        return pipeline_service_pb2.Response(key=["path"], value=[channeldata.parse()["path"].upper()])

a = Step("a", [Reader()])
c = Step("c", [Step("b", [a])])
a.set_jump_to_ops([c])
server = PipelineServer()
server.set_response_op(Writer(input_ops=[c]))
server.prepare_server("config.yml")
server.run_server()
"""
    file, config = prepare(
        tmp_path, script, dag={"retry": 2, "enable_prometheus": True, "prometheus_port": (port := free_port())}
    )
    server.put("jumps", file)
    assert [ask(config, x=start) for start in (">", "!")] == [(0, {"path": ">ABC"}), (0, {"path": "!AC"})]
    (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", "/metrics")
    assert b'roundhouse_op_calls_total{model="jumps",op="b",outcome="ok"} 1' in connection.getresponse().read()


@pytest.mark.parametrize(
    "hooks",
    [
        """
    def preprocess(self, input_dicts):
        return {"x": np.float32(super().preprocess(input_dicts)["x"].split(","))}
    def process(self, feed_dict):
        return {"y": super().process(feed_dict)["y"] + 1}
    def postprocess(self, input_dict, fetch_dict):
        return {"y": str(fetch_dict["y"].tolist())}
""",
        """
    def preprocess(self, input_dicts, data_id, log_id):
        return {"x": np.float32([input_dicts["@DAGExecutor"]["x"].split(",")])}, False, None, ""
    def process(self, feed_batch, typical_logid):
        return {"y": super().process(feed_batch, typical_logid)["y"] + 1}
    def postprocess(self, input_dicts, fetch_dict, log_id):
        return {"y": str(fetch_dict["y"].tolist())}, None if log_id == 9 else 51, ""
""",
    ],
    ids=["0.3.2", "0.4 to 0.6"],
)
def test_older_hooks_are_told_by_their_signatures(server, tmp_path, hooks):
    start, end = SERVICE.index("    def init_op"), SERVICE.index("class Service")
    file, config = prepare(tmp_path, SERVICE[:start] + hooks + SERVICE[end:])
    server.put("uci", file)
    assert ask(config, 9, x="1,2") == (0, {"y": "[[3.0, 5.0]]"})


def test_an_op_asks_by_brpc_with_fail_over_timeouts_and_retries(server, tmp_path, wheels):
    (tmp_path / "client").mkdir()
    (tmp_path / "client" / "serving_client_conf.prototxt").write_text(
        'feed_var { name: "a" alias_name: "x" feed_type: 1 } fetch_var { name: "b" alias_name: "y" fetch_type: 1 }'
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": peer_environment(), "text": True}
    with (
        subprocess.Popen([*PEER, "serve_brpc", wheels["0.9.0"]], **pipes) as peer,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        ports = (silent.getsockname()[1], free_port(), int(peer.stdout.readline()))
        op = {"server_endpoints": [f"127.0.0.1:{port}" for port in ports], "client_config": "client"}
        file, config = prepare(tmp_path, op=op | {"timeout": 1000, "retry": 2})
        server.put("uci", file)
        assert [ask(config, x="1,2") for _ in range(4)] == [(0, DOUBLED | {"y.lod": "array([0, 1], dtype=int32)"})] * 4
        answer = post(config, {"key": ["x"], "value": ["0,0"]})
        assert answer["err_no"] == 9000 and "1003: no zeros" in answer["err_msg"]
        peer.kill()
    assert ask(config, x="1,2")[0] == 9000


def test_a_brpc_request_has_the_bytes_that_paddles_client_sends():
    """As captured from paddle-serving-client 0.9.0, but for the number of the call."""
    feeds = (("a", "x", 1), ("b", "w", 0), ("c", "k", 2), ("d", "s", 20))
    values = {"x": np.float32([[1, 2]]), "w": np.int64([[1], [2]]), "w.lod": [0, 2], "k": np.int32([[3]]), "s": "hi"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = Brpc(
            Signature(tuple(Variable(*each) for each in feeds)), f"127.0.0.1:{listener.getsockname()[1]}", 0.2
        )
        with pytest.raises(Unreachable, match="timed out"):
            client.predict(values, ["y"], 7)
        with listener.accept()[0] as link:
            assert link.recv(1000) == (
                b"PRPC\x00\x00\x00\xa8\x00\x00\x00U"
                b"\nO\n@baidu.paddle_serving.predictor.general_model.GeneralModelService"
                b"\x12\tinference\x18\x00\x18\x00 \x01"
                b"\n\x16\x12\x08\x00\x00\x80?\x00\x00\x00@P\x01Z\x02\x01\x02j\x01ar\x01x"
                b"\n\x12\n\x02\x01\x02Z\x02\x02\x01b\x02\x00\x02j\x01br\x01w"
                b"\n\x0f\x1a\x01\x03P\x02Z\x02\x01\x01j\x01cr\x01k\n\x0fJ\x02hiP\x14Z\x01\x01j\x01dr\x01s\x12\x01y \x07"
            )


def test_the_script_serves_by_itself_under_the_servers_key_and_comes_back(home):
    file, config = prepare(home, re.sub(r"paddle_serving_server\S+", "roundhouse.compat.paddle", SERVICE))
    env = environment(home, ROUNDHOUSE_PORT=str(free_port()), ROUNDHOUSE_API_KEY="secret")
    with subprocess.Popen([sys.executable, file], env=env, cwd=home, stderr=subprocess.DEVNULL) as script:
        try:
            wait_for(lambda: not refuses(config))
            assert post(config, {})["error"]["code"] == "invalid_api_key"
            anonymous, known = PipelineClient(), PipelineClient("secret")
            for client in (anonymous, known):
                client.connect([f"127.0.0.1:{config['rpc_port']}"])
            assert (answer := known.predict({"x": "1, 2"})).value == [DOUBLED["y"]], answer
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                anonymous.predict({"x": "1, 2"})
        finally:
            script.terminate()
    assert script.returncode == 0
    with Server(home):
        assert ask(config, x="1, 2") == (0, DOUBLED)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"op": {"server_endpoints": ["127.0.0.1:9393"]}}, "needs a client_config"),
        ({"op": {"local_service_conf": {"model_config": "."}}}, "must be the folder of a Paddle inference model"),
        ({"op": {"concurency": 2}}, "Did you mean concurrency?"),
        ({"http_port": 80}, "http_port must be a whole number from 1024"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_out(home, settings, cause):
    assert cause in command(home, "pipeline", "check", prepare(home, **settings)[0], check=False).stderr


def test_ragged_batches_are_cut_up_as_they_were_joined():
    feeds = [{"w": np.arange(3), "w.lod": np.array([0, 1, 3])}, {"w": np.arange(5, 9), "w.lod": np.array([0, 4])}]
    assert concatenated(feeds)["w.lod"].tolist() == [0, 1, 3, 7]
    np.testing.assert_equal(sliced(concatenated(feeds), feeds), feeds)
