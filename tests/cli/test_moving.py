"""Moving from Ollama: a store that the real one has written, and its real command against Roundhouse."""

import hashlib
import json
import shutil

import ollama
import peft
import pytest
import transformers

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.modelfile import read_modelfile
from tests.checkpoints import make_adapter
from tests.gguf_files import LLAMA_SERVER, convert_all, converted, needs_llama_server, rewrite
from tests.ollama_program import create_in_ollama, needs_ollama, theirs
from tests.samples import file_of, photo
from tests.servers import Server, command
from tests.vision_files import make_seeing

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
BEHAVIOUR = """
# A guard
system \"\"\"You are the guard.
Say "tickets" often.\"\"\"
PARAMETER temperature 0
PARAMETER stop "Paris"
PARAMETER stop <|im_end|>
PARAMETER num_ctx 512
PARAMETER num_predict 20
PARAMETER num_gpu 3
TEMPLATE "{{ .Prompt }}"
MESSAGE user Hello
MESSAGE assistant Good evening.
LICENSE Free for all.
"""
MEANT = {
    "system": 'You are the guard.\nSay "tickets" often.',
    "stop": ["Paris", "<|im_end|>"],
    "context": 512,
    "max_tokens": 20,
    "messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good evening."}],
    "license": "Free for all.",
    "template": None,
    "sampling": {"temperature": 0},
}


@pytest.fixture(scope="module")
def files(cache):
    return converted(cache)


@pytest.fixture(scope="module")
def server(new_home, small):
    with Server(new_home(), env={"ROUNDHOUSE_LLAMA_SERVER": LLAMA_SERVER or ""}) as server:
        yield server


@pytest.fixture(scope="module")
def tuned(server, small, tmp_path_factory):
    """A name with a PEFT adapter, and that as a GGUF file."""
    folder = tmp_path_factory.mktemp("tuned")
    server.put("tuned", small, adapter=str(make_adapter(folder / "peft", small, spread=0.02)), strategy="cpu fp32")
    ours(server, "export", "tuned", folder / "lora.gguf")
    return folder


def ours(server, *arguments, **options):
    return command(server.home, *arguments, "--port", server.port, **options)


def behaviour(server, name):
    return {key: value for key, value in server.model(name)["settings"].items() if key in MEANT}


def snapshot(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns, path.stat().st_mode) for path in folder.rglob("*")}


def scored(server, model):
    choice = server.client.chat.completions.create(
        model=model, messages=QUESTION, temperature=0, max_tokens=6, logprobs=True
    ).choices[0]
    return choice.message.content, [each.logprob for each in choice.logprobs.content]


@needs_ollama
@pytest.mark.long
def test_a_model_is_imported_with_its_projector_and_tuned(server, tmp_path):
    source, files = make_seeing(tmp_path / "source", "idefics3"), [tmp_path / "eye.gguf", tmp_path / "mmproj.gguf"]
    convert_all([source, files[0]], [source, files[1], "--mmproj"])
    create_in_ollama(tmp_path, {"eye": "".join(f"FROM {each}\n" for each in files)})
    assert "projector" not in ours(server, "import", tmp_path / ".ollama/models").stdout
    client = ollama.Client(f"127.0.0.1:{server.port}")
    assert "vision" in client.show("eye").capabilities
    server.put("file", files[0])
    server.put("source", source, strategy="cpu fp32")
    (rows := tmp_path / "rows.csv").write_text("question,answer\n" + "".join(f"{n}?,yes\n" for n in range(40)))
    server.run("train", "source", rows, "--name", "tuned-eye", "--learning-rate", 0.01, "--force")
    asked = [{"role": "user", "content": "7?", "images": [file_of(photo())]}]
    answers = [
        client.chat(name, asked, options={"temperature": 0, "num_predict": 3})
        for name in ("source", "eye", "file", "tuned-eye")
    ]
    assert len({(each.message.content, each.prompt_eval_count) for each in answers[:3]}) == 1
    assert answers[3].message.content != answers[0].message.content
    server.run("export", "tuned-eye", tmp_path / "adapter")
    whole = transformers.AutoModelForImageTextToText.from_pretrained(source)
    loaded = peft.PeftModel.from_pretrained(whole, tmp_path / "adapter").named_parameters()
    assert {bool(each.any()) for name, each in loaded if "lora_B" in name} == {True}
    ours(server, "rm", "eye")


@needs_ollama
@pytest.mark.long
def test_a_quantised_model_is_imported_with_the_tower_in_its_file(server, tmp_path):
    source = make_seeing(tmp_path / "source", "qwen3.5")
    create_in_ollama(tmp_path, {"eye": f"FROM {source}"}, "--quantize", "q8_0")
    ours(server, "import", tmp_path / ".ollama/models")
    client = ollama.Client(f"127.0.0.1:{server.port}")
    assert "vision" in client.show("eye").capabilities and not server.model("eye")["replicas"]
    server.put("source", source, strategy="cpu fp32")
    asked = [{"role": "user", "content": "7?", "images": [file_of(photo())]}]
    answers = [client.chat(name, asked, options={"temperature": 0, "num_predict": 1}) for name in ("source", "eye")]
    assert len({(each.message.content, each.prompt_eval_count) for each in answers}) == 1
    ours(server, "rm", "eye")


@pytest.fixture(scope="module")
def store(files, tuned, tmp_path_factory):
    modelfiles = {
        "smol": f"FROM {files['smol']}",
        "team/guard:v1": f"FROM smol{BEHAVIOUR}",
        "adapted": f"FROM smol\nADAPTER {tuned / 'lora.gguf'}",
        "mini": f"FROM {files['mini']}",
    }
    create_in_ollama(folder := tmp_path_factory.mktemp("ollama"), modelfiles)
    library = folder / ".ollama/models/manifests/registry.ollama.ai/library"
    for name, text in (("cloud", '{"layers": null}'), ("torn", '{"lay')):
        (library / name).mkdir()
        (library / name / "latest").write_text(text)
    return folder


@needs_ollama
def test_a_store_is_imported_and_ollamas_command_works(server, store, files, tuned):
    before, env = snapshot(store), {"HOME": str(store)}
    assert "type 'roundhouse import ollama'" in command(server.home, "run", "smol", "Hi", env=env, check=False).stderr
    said = ours(server, "import", "ollama", env=env).stdout
    assert said.count("Imported") == 4 and "Left out torn: Its manifest is damaged" in said and "Ollama's cloud" in said
    assert "num_gpu has no effect" in said and "template is replaced" in said
    assert behaviour(server, "team/guard:v1") == MEANT and server.model("mini")["settings"]["truncate"]
    [digest] = server.model("smol")["spec"]["files"].values()
    assert (server.home / "blobs" / f"sha256-{digest}").samefile(store / ".ollama/models/blobs" / f"sha256-{digest}")
    assert ours(server, "import", store / ".ollama/models").stdout.count("is there already") == 4

    def run(*arguments):
        return theirs(server.port, store, *arguments)

    shown = run("show", "team/guard:v1")
    assert all(each in shown for each in ("llama", "Q8_0", "134.5", "You are the guard.", "Free for all.", "num_ctx"))
    assert server.model("team/guard:v1")["state"] == "unloaded" and "team/guard:v1" in run("list")
    assert "Paris" in run("run", "smol:latest", QUESTION[0]["content"]) and "smol" in run("ps")
    assert server.model("smol")["engine"] == "text"
    assert "Paris" not in run("run", "team/guard:v1", QUESTION[0]["content"])
    assert scored(server, "adapted")[0] == scored(server, "tuned")[0] and scored(server, "adapted") != scored(
        server, "smol"
    )
    assert snapshot(store) == before

    for text in (
        f"FROM {files['smol']}\nADAPTER {tuned / 'lora.gguf'}{BEHAVIOUR}",
        run("show", "--modelfile", "team/guard:v1"),
    ):
        (store / "Modelfile").write_text(text)
        run("create", "made")
        assert behaviour(server, "made") == MEANT and bool(server.model("made")["adapter"]) == ("ADAPTER" in text)
    run("rm", "made", "smol", "adapted", "mini", "team/guard:v1")
    ours(server, "prune")
    assert not (server.home / "blobs" / f"sha256-{digest}").exists()
    assert snapshot(store / ".ollama") == {
        path: each for path, each in before.items() if store / ".ollama" in path.parents
    }


@pytest.mark.long
def test_a_folder_is_imported_and_a_modelfile_read(server, files, tuned, tmp_path):
    for name, source in {
        "a/Smol 135M.gguf": files["smol"],
        "b/mini.gguf": files["mini"],
        "b/lora.gguf": tuned / "lora.gguf",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(source, tmp_path / name)
    (tmp_path / "b/cut.gguf").write_bytes(files["mini"].read_bytes()[:2_000_000])
    rewrite(files["mini"], tmp_path / "b/new.gguf", {"general.architecture": "new"})
    result = json.loads(ours(server, "import", tmp_path, "--json", env={"ROUNDHOUSE_LLAMA_SERVER": "none"}).stdout)
    assert list(result["imported"]) == ["Smol-135M", "mini"]
    for name, cause in {"lora": "an adapter", "cut": "at the tensor", "new": "architecture 'new'"}.items():
        assert cause in result["left_out"][name]

    (tmp_path / "Modelfile").write_text(
        f"FROM smol-135m:latest\nADAPTER {tuned / 'peft'}{BEHAVIOUR}", "utf-8-sig", newline="\r\n"
    )
    assert "template is replaced" in ours(server, "create", "desk", "-f", tmp_path / "Modelfile").stdout
    ours(server, "cp", "desk", "desk2")
    assert behaviour(server, "desk2") == MEANT and server.model("desk2")["version"] == server.model("desk")["version"]
    assert "You are the guard." in ours(server, "show", "desk2").stdout and "desk2" in ours(server, "ls").stdout
    assert "Paris" not in command(server.home, "run", "desk", QUESTION[0]["content"]).stdout
    ours(server, "rm", "mini")
    assert (tmp_path / "b/mini.gguf").read_bytes() == files["mini"].read_bytes()


def test_uploads(server, tiny):
    client = ollama.Client(f"127.0.0.1:{server.port}")
    sent = {path.name: client.create_blob(path) for path in tiny.iterdir()}
    client.create("uploaded", files=sent)
    assert server.model("uploaded")["version"] == server.put("direct", tiny)["version"]
    absent = f"sha256:{hashlib.sha256(b'a').hexdigest()}"
    assert [
        server.http(method, f"/api/blobs/{absent}", body)[0] for method, body in (("POST", b"b"), ("HEAD", None))
    ] == [400, 404]
    assert server.http("POST", "/api/blobs/sha256:..", b"b")[0] == 400 and not list(server.home.glob("blobs/*.part"))
    for given, cause in (
        ({"a.gguf": absent}, "has not been uploaded"),
        ({"../a.onnx": sent["config.json"]}, "cannot be the name"),
    ):
        with pytest.raises(ollama.ResponseError, match=cause):
            client.create("wrong", files=given)


@needs_llama_server
@pytest.mark.long
def test_an_exported_file_answers_in_llama_server_as_it_did(server, tuned):
    ours(server, "export", "tuned", tuned / "whole.gguf", "--merged")
    server.put("far", tuned / "whole.gguf", engine="gguf", context=256)
    (text, logprobs), (expected, expected_logprobs) = scored(server, "far"), scored(server, "tuned")
    assert text == expected and logprobs == pytest.approx(expected_logprobs, abs=0.1)
    assert "exists already" in ours(server, "export", "tuned", tuned / "whole.gguf", check=False).stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("SYSTEM a", "no FROM"),
        ("FROM a\n\nSYTEM b", "line 3: 'SYTEM' is no instruction"),
        ('FROM a\nSYSTEM """b\nc', "line 2: Its quotes are not closed"),
        ("FROM a\nMESSAGE robot b", "needs the role"),
        ("FROM a\nPARAMETER top_k\nSYSTEM b", "line 2: PARAMETER has no value"),
    ],
)
def test_a_modelfiles_fault_is_named_with_its_line(text, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read_modelfile(text, "Modelfile")
