import hashlib
import json
import shutil
import struct
from types import SimpleNamespace

import pytest
import transformers

from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.spec import ModelSpec
from roundhouse.store import garbage
from roundhouse.store.database import Database
from roundhouse.store.files import blobs
from roundhouse.store.files.holds import Hold
from roundhouse.store.home import Home
from roundhouse.store.resolving import hub, modules, sources
from roundhouse.workers.cluster.actors import NodeAgent
from tests.checkpoints import REAL, SMALL, edit
from tests.samples import MINI


@pytest.fixture
def database(home):
    return Database(Home(home))


def resolve(database, source, adapter=None):
    with Hold(database) as hold:
        return sources.resolve(hold, str(source), adapter and str(adapter), lambda _: None)


def test_a_pulled_model_needs_no_network(database, monkeypatch):
    pulled = resolve(database, SMALL)
    assert "model.safetensors" in pulled.files and "vocab.json" not in pulled.files
    monkeypatch.delattr(hub, "pull")
    assert resolve(database, SMALL) == pulled


def test_an_adapter_that_names_another_hub_model_is_refused(database, adapters, tmp_path):
    edit(shutil.copytree(adapters[0], tmp_path / "a") / "adapter_config.json", base_model_name_or_path=REAL)
    with pytest.raises(ModelError, match=f"names {REAL}, not {SMALL}"):
        resolve(database, SMALL, tmp_path / "a")


@pytest.mark.parametrize("suffix", ["-bnb-4bit", "-unsloth-bnb-4bit"])
def test_an_adapter_for_a_quantised_copy_is_for_the_model_itself(database, adapters, tmp_path, suffix):
    config = shutil.copytree(adapters[0], tmp_path / "adapter") / "adapter_config.json"
    edit(config, base_model_name_or_path=f"unsloth/{SMALL.split('/')[1].lower()}{suffix}")
    assert resolve(database, SMALL, config.parent).source == SMALL
    with pytest.raises(ModelError, match="another base"):
        resolve(database, REAL, config.parent)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no config.json"),
        ({"config.json": "{}", "pytorch_model.bin": ""}, "Pickled"),
        ({"adapter_config.json": "{}", "adapter_model.bin": ""}, "Pickled"),
        ({"adapter_config.json": "{}", "adapter_model.safetensors": ""}, "is an adapter"),
        ({"config.json": "{}", "model.safetensors.index.json": "[]"}, "weight_map"),
        (
            {
                "config.json": "{}",
                "model.safetensors.index.json": json.dumps({"weight_map": {"a": "../x.safetensors"}}),
            },
            "lacks",
        ),
    ],
)
def test_a_folder_that_is_no_model_says_why(database, tmp_path, files, cause):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ModelError, match=cause):
        resolve(database, tmp_path)


@pytest.mark.parametrize(
    "source", ["", "./absent", "one-word", "a/b/c", "a\0b", "x" * 5000, "~nobody-at-all/x"], ids=range(7)
)
def test_what_is_no_source_says_so(database, source):
    with pytest.raises(ModelError, match="neither a folder, a file"):
        resolve(database, sources.anchored(source))


def test_files_that_are_being_loaded_are_not_collected(database, tiny):
    with Hold(database) as hold:
        spec = ModelSpec("text", sources.resolve(hold, str(tiny), None, lambda _: None).files)
        assert garbage.collect(database) == 0
        blobs.locate(database.home, spec.files)
    assert garbage.collect(database) == sum((tiny / name).stat().st_size for name in spec.files)
    assert resolve(database, tiny).files == spec.files and blobs.locate(database.home, spec.files)


def test_code_beside_weights_is_not_taken_for_a_module(tmp_path, tiny, adapters):
    shutil.copytree(adapters[0], folder := tmp_path / "clone")
    (folder / "module.py").touch()
    found = sources.resolve(Hold(Database(Home(tmp_path))), str(folder), None, lambda _: None)
    assert (found.engine, "module.py" in found.adapter) == ("text", False)


def test_a_pipeline_keeps_its_files_however_its_folder_is_spelled(database, tmp_path):
    for name in ("flow", "other"):
        (tmp_path / name).mkdir()
    for name in ("flow/config.yml", "flow/notes", "outside.yml"):
        (tmp_path / name).touch()
    (tmp_path / "flow/a.py").write_text('read("config.yml", "../outside.yml")\nPipeline("a", last, files=["notes"])')
    assert resolve(database, tmp_path / "other/../flow/a.py").files.keys() == {"a.py", "config.yml", "notes"}


def test_a_script_is_not_parsed_in_the_servers_process(database, tmp_path, monkeypatch):
    """In Python 3.11, a parse can break the one that another thread is making as it imports."""
    (tmp_path / "a.py").write_text("import helper")
    (tmp_path / "helper.py").touch()
    with monkeypatch.context() as patch:
        patch.delattr("ast.parse")
        files = resolve(database, tmp_path / "a.py").files
    assert files.keys() == {"a.py", "helper.py"}


def test_files_are_held_from_the_moment_that_they_are_stored(database, tiny, monkeypatch):
    add = blobs.add
    monkeypatch.setattr(blobs, "add", lambda *args, **more: (add(*args, **more), garbage.collect(database))[0])
    assert blobs.verified(database.home, resolve(database, tiny).files)


def test_an_adapter_beside_whole_weights_is_for_those(database, other, adapters, tmp_path):
    shutil.copytree(other, folder := tmp_path / "both")
    shutil.copytree(adapters[0], folder, dirs_exist_ok=True)
    found, adapter = resolve(database, folder), resolve(database, adapters[0]).adapter
    assert (found.files, found.adapter) == (resolve(database, other).files, adapter)
    with pytest.raises(ModelError, match="has an adapter of its own"):
        resolve(database, folder, adapters[1])


def test_an_adapter_brings_the_revision_of_its_base_that_it_names(database, adapters, small, tmp_path):
    shutil.copytree(adapters[0], folder := tmp_path / "a")
    edit(folder / "adapter_config.json", base_model_name_or_path=SMALL, revision=small.name)
    assert resolve(database, folder).source == f"{SMALL}@{small.name}"


def test_a_changed_blob_is_named_and_storing_it_again_mends_it(database, tiny):
    files = resolve(database, tiny).files
    with blobs.path_of(database.home, files["model.safetensors"]).open("r+b") as file:
        file.seek(-9, 2)
        file.write(b"rot")
    with pytest.raises(ModelError, match=r"model\.safetensors is damaged"):
        blobs.verified(database.home, files)
    assert blobs.verified(database.home, resolve(database, tiny).files)


def test_a_modules_version_never_changes(database):
    first = modules.install(database, "shout", "1.0", "", {"a/module.py": "11"})
    assert modules.install(database, "shout", "1.0", "", {"renamed/module.py": "11"}) == first
    with pytest.raises(InvalidRequest, match=r"differs from this folder in module\.py"):
        modules.install(database, "shout", "1.0", "", {"a/module.py": "22"})
    assert modules.read(database) == [first]


def test_a_paddle_config_names_its_models_in_any_spelling_of_yaml(database, tmp_path):
    (tmp_path / "service.py").write_text("config = 'config.yml'")
    config = (
        "# model_config: old.onnx\nbase: &name 'a, #1.onnx'\nop:\n  a: {model_config: *name}\n  b:\n    model_config:\n"
    )
    (tmp_path / "config.yml").write_text(f"{config}      b.onnx\n", "utf-16")
    for name in ("old.onnx", "a, #1.onnx", "b.onnx"):
        (tmp_path / name).touch()
    assert set(resolve(database, tmp_path / "service.py").files) == {"service.py", "config.yml", "a, #1.onnx", "b.onnx"}


REPOSITORY = {
    *(
        "config.json",
        "mmproj-F16.gguf",
        "M-F16.gguf",
        "M-BF16.gguf",
        "M-Q4_K_M.gguf",
        "M-UD-Q4_K_M.gguf",
        "m.q8_0.gguf",
    ),
    *("Q6_K/M-Q6_K-00001-of-00002.gguf", "Q6_K/M-Q6_K-00002-of-00002.gguf"),
}


@pytest.mark.parametrize(
    ("source", "name", "files"),
    [
        ("org/m", "org/m", ["M-Q4_K_M.gguf"]),
        ("hf.co/org/m:latest", "org/m", ["M-Q4_K_M.gguf"]),
        ("org/m:Q8_0", "org/m:Q8_0", ["m.q8_0.gguf"]),
        ("huggingface.co/org/m:f16@main", "org/m:f16", ["M-F16.gguf"]),
        ("org/m:UD-Q4_K_M", "org/m:UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("org/m/M-BF16.gguf", "M-BF16", ["M-BF16.gguf"]),
        ("hf.co/org/m:Q6_K", "org/m:Q6_K", sorted(each for each in REPOSITORY if "Q6_K" in each)),
    ],
)
def test_a_tag_chooses_a_repositorys_gguf_file(database, tmp_path, monkeypatch, source, name, files):
    """Only the hub's listing and its downloads are stood in for."""
    (tmp_path / "file").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 0))
    listing = SimpleNamespace(sha="0" * 40, siblings=[SimpleNamespace(rfilename=each) for each in REPOSITORY])
    monkeypatch.setattr(hub.HfApi, "model_info", lambda _, repository, **__: {"org/m": listing}[repository])
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: tmp_path / "file")
    found = resolve(database, source)
    assert (sources.default_name(source), list(found.files)) == (name, [*files, "mmproj-F16.gguf"])
    assert found.source == ("org/m:Q4_K_M" if source == "org/m" else source)
    with pytest.raises(ModelError, match="It has BF16, F16, Q4_K_M, Q6_K, q8_0"):
        resolve(database, "org/m:Q3_K_S")


def test_a_pulled_model_is_found_offline_by_other_libraries_until_it_is_removed(database, tmp_path, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    resolve(database, MINI)
    assert (
        transformers.AutoModel.from_pretrained(MINI, cache_dir=tmp_path, local_files_only=True).config.hidden_size
        == 384
    )
    assert not hub.scan_cache_dir(tmp_path).warnings
    garbage.collect(database)
    assert not list(tmp_path.glob("models--*"))


def test_a_file_that_the_cache_shares_under_its_xet_hash_has_its_true_digest(database, tmp_path):
    sha256, xet = hashlib.sha256(b"weights").hexdigest(), "ab" * 32
    (tmp_path / xet).write_bytes(b"weights")
    (tmp_path / sha256).symlink_to(xet)
    (tmp_path / "model.safetensors").symlink_to(sha256)
    with Hold(database) as hold:
        assert blobs.add_from_hub(hold, tmp_path / "model.safetensors", lambda _: None) == sha256


def test_a_blob_that_an_earlier_release_named_by_its_xet_hash_passes_a_nodes_check(database, tmp_path):
    home, xet = database.home, "ab" * 32
    home.aliases.mkdir()
    (home.aliases / xet).touch()
    blobs.path_of(home, xet).write_bytes(b"weights")
    agent = object.__new__(NodeAgent)
    agent._home = Home(tmp_path)
    agent._home.make_private()
    agent.write("transfer", 0, b"weights")
    assert agent.finish("transfer", xet, blobs.sha256_of(home, xet)) and agent.missing([xet]) == []
