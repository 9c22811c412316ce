"""A head and two workers that share no disk. The faults are short forms of `benchmarks/cluster.py`."""

import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks.cluster import lose_a_node, ready_on, roll
from roundhouse.pool.pool import Pool, PoolOptions
from roundhouse.store.database import Database
from roundhouse.store.home import Home
from roundhouse.store.instance import Instance
from tests.clusters import HEAD, Cluster, obstacle
from tests.diffusion_files import distance, drawn, make_pictures, make_pipeline, reference, reference_picture
from tests.images.test_training import KEYS, gap
from tests.pipeline.files import write, write_module, write_wheel
from tests.pool import test_pool
from tests.servers import Server, command, wait_for
from tests.training.test_jobs import submit, table, until
from tests.workers import test_contract
from tests.workers.test_contract import worker  # noqa: F401

pytestmark = pytest.mark.skipif(bool(obstacle()), reason=str(obstacle()))


@pytest.fixture(scope="module")
def cluster(cache):
    with tempfile.TemporaryDirectory() as plugins:
        env = {"PYTHONPATH": test_contract.install_scripted(Path(plugins))}
        with Cluster(cache.parent.parent, cache / "kernels", env=env) as cluster:
            yield cluster


@pytest.mark.anyio
@pytest.mark.long
@pytest.mark.usefixtures("anyio_backend")
class TestWhatLocalWorkersPass:
    @pytest.fixture(scope="class")
    async def joined(self, cluster, new_home):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in cluster.env.items():
                patch.setenv(name, value)
            from roundhouse.workers.cluster import connection

            connection.connect(HEAD)
            try:
                async with connection.RayCluster(home := Home(new_home()), "default") as nodes:
                    await test_pool.until(lambda: [each.alive for each in nodes.nodes] == [True, True])
                    yield nodes, home
            finally:
                connection.disconnect()

    @pytest.fixture
    async def reservation(self, joined):
        return (await joined[0].place(joined[0].nodes, 1, 0))[0]

    @pytest.fixture
    async def pools(self, joined):
        pool = Pool(Instance.take(Database(joined[1]), "default"), PoolOptions({"ram": 1}, 1), joined[0])
        async with asyncio.timeout(180):
            yield lambda: pool
        for name in list(pool.names):
            await pool.remove(name)
        await pool.close()
        pool.instance.release()

    vars().update({name: staticmethod(each) for name, each in vars(test_contract).items() if name.startswith("test_")})
    test_swaps = staticmethod(test_pool.test_a_request_keeps_its_version_through_a_swap_and_a_rollback_undoes_it)
    test_adapters = staticmethod(test_pool.test_adapters_are_names_on_one_worker)


@pytest.fixture(scope="module")
def server(cluster, new_home):
    with Server(new_home(), "--ray", HEAD, env=cluster.env) as server:
        wait_for(lambda: server.metric("node_up") == 2)
        yield server


def remove(server, *names):
    for name in names:
        server.ok("DELETE", f"/admin/models/{name}")


def said(server, job):
    return [each.message for each in server.client.fine_tuning.jobs.list_events(job, limit=100)]


@pytest.fixture(scope="module")
def trained(server, tiny, tmp_path_factory):
    server.put("base", tiny, labels={"zone": "b"})
    data = table(tmp_path_factory.mktemp("data") / "words.csv")
    return data, until(server, submit(server, data, "tuned", labels="zone=a"))


@pytest.mark.long
def test_an_adapter_is_trained_on_one_node_and_served_from_the_other(cluster, server, trained):
    data, job = trained
    assert job["promoted"] and "Running on a." in said(server, job["id"]), job["error"]
    chat = {"model": "tuned", "messages": [{"role": "user", "content": "fffffa"}], "max_tokens": 9}
    assert server.client.chat.completions.create(**chat).choices[0].message.content == "Y"
    assert ready_on(server, "tuned") == ["b"] and server.model("tuned")["pids"][0] in cluster.pids("b")
    assert not list(cluster.home("a").glob("guests/*/cache/runs/*/*"))
    assert "asks for 3 nodes, but only 2" in until(server, submit(server, data, "three", nodes=3))["error"]
    remove(server, "tuned")


@pytest.mark.long
def test_a_job_spans_two_nodes_and_outlasts_a_killed_trainer(cluster, server, trained):
    data, _ = trained
    job = until(server, submit(server, data, "alone", backend="torch", labels="zone=a"))
    both = submit(server, data, "spanned", nodes=2, checkpoint_seconds=0.5)
    assert until(server, both, lambda job: list(Path(job["folder"]).glob("checkpoints/*[0-9]")))["phase"]
    [trainer] = [each for each in map(psutil.Process, cluster.ours("a")) if each.environ().get("LOCAL_RANK")]
    trainer.kill()
    spanned = until(server, both)
    assert spanned["status"] == "succeeded", spanned["error"]
    assert {"Running on a and b.", "Running on b and a."} & set(said(server, both))
    assert any(each.startswith("Resuming after step") for each in said(server, both))
    one, two = ([event["metrics"]["loss"] for event in each["events"] if event["metrics"]] for each in (job, spanned))
    np.testing.assert_allclose(two[:5], one[:5], rtol=1e-2)
    assert len(two) == len(one) and spanned["promoted"]
    remove(server, "spanned", "alone")


@pytest.mark.long
def test_an_image_lora_is_the_same_from_one_node_and_from_two(server, tmp_path):
    base, data = make_pipeline(tmp_path / "base"), make_pictures(tmp_path / "data")
    keys = {"pretrained_model_name_or_path": str(base), "train_data_dir": str(data), "output_dir": str(tmp_path)}
    keys |= {"max_train_steps": 4, "sample_every_n_steps": 4, "positive_prompts": "sks", "sample_steps": 2}
    for name, more in {"one": {"labels": "zone=a", "gradient_accumulation_steps": 2}, "two": {"nodes": 2}}.items():
        job = server.ok("POST", "/admin/jobs", {"config": KEYS | keys | more | {"output_name": name}})
        job = until(server, job["id"])
        assert job["status"] == "succeeded" and len(job["samples"]) == 1, job["error"]
    assert gap(tmp_path / "one.safetensors", lora := tmp_path / "two.safetensors") < 1e-5
    assert distance(drawn(server, "two", "sks", 5), reference_picture(reference(base, lora), "sks", 5)) <= 1
    remove(server, "one", "two")


@pytest.mark.long
def test_a_pipeline_and_its_files_go_to_a_node_and_call_a_model_on_another(cluster, server, tiny, tmp_path):
    server.put("base", tiny, labels={"zone": "b"})
    (tmp_path / "opening.txt").write_text("Once upon a time")
    body = f"""
    prompt = op(read)(lambda _: {{"prompt": (pathlib.Path(__file__).parent / "opening.txt").read_text()}})
    answer = ModelOp("base", prompt, arguments={{"max_tokens": 24, "ignore_eos": True, "raw": True}})

    @op(answer, worker="process")
    def last(answer):
        return {{"text": answer["text"], "pid": os.getpid(), "sees": os.path.exists({str(tmp_path)!r})}}

    Pipeline("flow", last, files=["opening.txt"])
    """
    server.put("flow", write(tmp_path, body), labels={"zone": "a"})
    answer = server.ok("POST", "/pipelines/flow", {"go": 1})
    assert answer["text"] == server.ask("base")[1] and answer["pid"] in cluster.pids("a") and not answer["sees"]
    remove(server, "flow", "base")


@pytest.mark.long
def test_a_node_installs_a_modules_packages_and_frees_them(cluster, server, tmp_path):
    code = "import os, library\nclass It:\n    @roundhouse.serving\n    def go(self):\n"
    folder = write_module(tmp_path / "it", code + "        return [library.VERSION, library.__file__, os.getpid()]")
    write_wheel(folder / "wheels", "library", "1.0")
    (folder / "requirements.txt").write_text("--no-index\n--find-links wheels\nlibrary")
    server.put("it", folder, labels={"zone": "a"})
    version, path, pid = server.ok("POST", "/modules/it", {})
    assert version == "1.0" and pid in cluster.pids("a") and not list(server.home.glob("cache/derived/*/packages-*"))
    agent = next(each for each in psutil.Process(pid).parents() if each.pid in cluster.pids("a"))
    there = Path(f"/proc/{agent.parent().pid}/root{path}")
    assert there.exists()
    remove(server, "it")
    wait_for(lambda: not there.exists())


@pytest.mark.long
def test_labels_gpus_and_memory_are_each_nodes_own(server, tiny, other):
    def refusal(**settings):
        return server.http("PUT", "/admin/models/no", {"source": str(tiny), **settings})[1]["error"]["message"]

    assert "No node of the cluster has the label zone=c" in refusal(labels="zone=c")
    assert "has 2 GPUs" in refusal(gpus=2)
    assert "the budget of the largest node is 4.00 GiB" in refusal(kv_cache="5GiB")
    server.put("one", tiny, gpus=1, kv_cache="3GiB")
    server.put("two", other, kv_cache="3GiB")
    assert [ready_on(server, name) for name in ("one", "two")] == [["b"], ["a"]]
    assert server.metric("node_workers", node="b", model="one") == 1
    shown = command(server.home, "ps", "--port", server.port).stdout
    assert "@b" in shown and "1 of 1" in shown and "zone=a" in shown
    remove(server, "one", "two")


@pytest.mark.long
def test_replicas_follow_the_queue_and_a_chat_stays_with_its_prefix(server, tiny):
    server.put("m", tiny, workers=0, max_workers=2, target_load=2, cooldown=1)
    wait_for(lambda: not server.model("m")["replicas"])
    endless = {"model": "m", "prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor(4) as threads:
        links = list(threads.map(lambda _: server.send("POST", "/v1/completions", endless), range(4)))
    wait_for(lambda: ready_on(server) == ["a", "b"])
    server.put("m", tiny, workers=2)
    for link in links:
        link.close()
    wait_for(lambda: server.model("m")["requests"] == 0)

    def cached(opening):
        answer = server.client.completions.create(model="m", prompt=opening * 600, max_tokens=1)
        return answer.usage.prompt_tokens_details.cached_tokens

    link = server.send("POST", "/v1/completions", endless)  # so that the next goes to the second replica
    wait_for(lambda: server.model("m")["requests"] == 1)
    assert cached("x") == 0
    link.close()
    wait_for(lambda: server.model("m")["requests"] == 0)
    assert cached("x") > 500


@pytest.mark.long
def test_a_swap_rolls_and_no_request_fails(server, tiny, other):
    server.put("m", tiny, workers=2, max_workers=None)
    result = roll(server, [other, tiny], swaps=1)
    assert result["failed"] == result["wrong"] == 0 and len(result["answers_by_version"]) == 2
    assert result["ready_replicas"][0] >= 2 and result["ready_replicas"][1] <= 3


@pytest.mark.long
@pytest.mark.parametrize("fault", ["partition", "power cut"])
def test_a_lost_node_fails_no_request_that_had_not_begun(fault, cluster, server, tiny):
    server.put("m", tiny, workers=2)
    steps = (cluster.partition, cluster.heal) if fault == "partition" else (cluster.kill, cluster.start)
    result = lose_a_node(server, *steps)
    assert result["hung"] == result["failed_unstarted"] == result["wrong"] == 0, result
    assert result["retried"] + sum(result["broken_off"].values()) > 0 and set(result["broken_off"]) <= {"node_lost"}


def test_a_killed_server_leaves_nothing_running_and_a_wrong_token_is_refused(cluster, server, tiny):
    server.put("m", tiny, workers=2)
    assert cluster.ours("a") and cluster.ours("b")
    server.close()
    wait_for(lambda: not cluster.ours("a") and not cluster.ours("b"))
    wrong = cluster.env | {"RAY_AUTH_TOKEN": "0" * 64}
    refused = command(server.home, "serve", "--ray", HEAD, "--port", server.port, env=wrong, check=False)
    assert refused.returncode and "token" in refused.stderr
