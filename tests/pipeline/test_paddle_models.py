"""Models that the real Paddle exports, in scripts that are written as Paddle's users write them."""

import ast
import base64
import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from roundhouse.compat.paddle import PipelineClient
from roundhouse.core import environments
from roundhouse.store.home import Home
from roundhouse.store.resolving import requirements
from tests.pipeline.test_paddle import ask
from tests.servers import Server, command, free_port

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)
IMAGES = ((PIXELS.transpose(0, 3, 1, 2) / 255 - 0.5) / 0.25).astype(np.float32)
SCRIPT = """
from paddle_serving_app.reader import Sequential, BGR2RGB, Transpose, Div, Normalize
from paddle_serving_server.web_service import WebService, Op
import base64, cv2
import numpy as np

class PictureOp(Op):
    def init_op(self):
        self.steps = Sequential([BGR2RGB(), Transpose((2, 0, 1)), Div(255), Normalize([0.5] * 3, [0.25] * 3, True)])

    def preprocess(self, input_dicts, data_id, log_id):
        (_, request), = input_dicts.items()
        picture = cv2.imdecode(np.fromstring(base64.b64decode(request["image"]), np.uint8), cv2.IMREAD_COLOR)
        return {"image": self.steps(picture)[np.newaxis, :]}, False, None, ""

    def postprocess(self, input_dicts, fetch_dict, data_id, log_id):
        return {name: str(value.tolist()) for name, value in fetch_dict.items()}, None, ""

class Service(WebService):
    def get_pipeline_response(self, read_op):
        return PictureOp(name="see", input_ops=[read_op])

service = Service(name="uci")
service.prepare_pipeline_config("config.yml")
service.run_service()
"""
MODULE = """
import argparse, os
import numpy as np
import paddlehub as hub
from paddlehub.module.module import moduleinfo, runnable, serving
from paddlehub.utils.log import logger
IMPORTS

@moduleinfo(name="judge", version="1.0.0", summary="", author="", author_email="", type="cv/classification")
class Judge(hub.Module):
    def _initialize(self):
        logger.info("Loading")
        self.stem = os.path.join(self.directory, "classifier", "inference")

    @serving
    def judge(self, images):
        config = inference.Config(self.stem + ".pdmodel", self.stem + ".pdiparams")
        predictor = inference.create_predictor(config)
        predictor.get_input_handle("x").copy_from_cpu(np.float32(images))
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    @runnable
    def run_cmd(self, argvs):
        parser = argparse.ArgumentParser(prog="hub run judge")
        parser.add_argument("--input_text", required=True)
        parser.add_argument("--seed", type=int)
        return vars(parser.parse_args(argvs))
"""


def export(home, folder, ending):
    """With the Paddle that the server takes for files of this ending."""
    lock = requirements.for_paddle_model(Home(home), [ending], lambda _: None, False)
    packages = lock and environments.installed(lock, Home(home).cache, home, lambda _: None)
    np.savez(folder / "inputs.npz", images=IMAGES)
    script, env = Path(__file__).with_name("paddle_models.py"), os.environ | {"PYTHONPATH": str(packages or "")}
    done = subprocess.run([sys.executable, script, folder, folder / "inputs.npz"], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    return json.loads((folder / "answers.json").read_text())


@pytest.fixture(scope="module")
def server(new_home):
    with Server(new_home()) as server:
        yield server


@pytest.fixture(scope="module")
def exported(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    return folder, export(server.home, folder, ".pdmodel")


def encoded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.long
@pytest.mark.parametrize(("model", "fetch"), [("classifier", "prediction"), ("detector", "boxes")])
def test_a_script_gives_what_paddles_predictor_does_by_http_and_grpc(server, exported, model, fetch):
    folder, answers = exported
    local = {"model_config": model, "client_type": "local_predictor", "fetch_list": [fetch], "devices": ""}
    op = {"local_service_conf": local, "batch_size": 3, "auto_batching_timeout": 20_000}
    config = {"http_port": free_port(), "rpc_port": free_port(), "worker_num": 3, "op": {"see": op}}
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    (folder / "web_service.py").write_text(SCRIPT)
    server.run("pipeline", "serve", folder / "web_service.py")
    (client := PipelineClient()).connect([f"127.0.0.1:{config['rpc_port']}"])

    def by_grpc(image):
        answer = client.predict({"image": image})
        return answer.err_no, dict(zip(answer.key, answer.value, strict=True))

    [ends] = answers[model]["lod"] or [range(4)]
    assert model == "classifier" or len(set(np.diff(ends))) > 1
    for send in (lambda image: ask(config, image=image), by_grpc):
        with ThreadPoolExecutor(3) as clients:
            found = list(clients.map(send, map(encoded, PIXELS)))
        for index, (code, values) in enumerate(found):
            expected = answers[model]["values"][ends[index] : ends[index + 1]]
            assert code == 0 and values.get("boxes.lod") == (str([0, len(expected)]) if model == "detector" else None)
            np.testing.assert_allclose(ast.literal_eval(values[fetch]), expected, atol=1e-5)


@pytest.mark.long
def test_a_folder_is_served_as_it_is_with_ragged_feeds(server, exported):
    folder, answers = exported
    server.put("words", folder / "sequences")
    words = {"words": [[each] for each in range(6)]}
    [values] = server.ok("POST", "/modules/words", words | {"words.lod": [0, 1, 4, 6]}).values()
    np.testing.assert_allclose(values, answers["sequences"]["values"], atol=1e-6)
    assert "rise from 0 to the 6 rows" in server.refused("/modules/words", words | {"words.lod": [0, 99]})
    assert "refused these inputs" in server.refused("/modules/words", words)
    assert "The model takes: words" in server.refused("/modules/words", {})
    assert server.model("words")["engine"] == "paddle" and server.model("words")["memory"]["ram"] > 2**26


@pytest.mark.long
def test_paddle_3s_format_is_served_too(server, tmp_path):
    answers = export(server.home, tmp_path, ".json")
    server.put("new", tmp_path / "classifier")
    found = server.predict("new", image=IMAGES.tolist())["results"]["prediction"]
    np.testing.assert_allclose(found, answers["classifier"]["values"], atol=1e-6)


@pytest.mark.long
def test_a_paddlehub_module_computes_with_paddle(server, exported):
    folder, answers = exported
    (folder / "module.py").write_text(MODULE.replace("IMPORTS", "from paddle import inference"))
    server.put("judge", folder)
    found = server.predict("judge", images=IMAGES.tolist())["results"]
    np.testing.assert_allclose(found, answers["classifier"]["values"], atol=1e-5)


def test_a_runnable_method_gets_all_the_arguments(home):
    (folder := home / "files").mkdir()
    (folder / "module.py").write_text(MODULE.replace("IMPORTS", ""))
    command(home, "install", folder)
    for source in (folder, "judge"):
        assert (
            command(home, "run", source, "--input_text", "Hi", "--seed", 1).stdout
            == "{'input_text': 'Hi', 'seed': 1}\n"
        )
    assert "usage: hub run judge" in command(home, "run", "judge", "--help").stdout
    assert command(home, "run", "judge", check=False).returncode == 2
