"""GGUF files as Ollama's own converter writes them, against the models that it made them from.

Left out is what it converts wrongly or not at all: Mixtral, Qwen 3 without a tower, Llama's biases, Qwen 2's YaRN,
and Phi's partial rope.
"""

import asyncio
import json
import shutil

import numpy as np
import pytest
import transformers
from huggingface_hub import snapshot_download

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.spec import ModelSpec
from roundhouse.core.tasks import Embed
from roundhouse.engines.encoder.blueprint import EncoderBlueprint
from tests.checkpoints import edit, host_for, logits_of, make_model, median_error, open_runner, reference, some_tokens
from tests.families import make_mxfp4
from tests.gguf_files import rewrite
from tests.models.test_gguf import CASES
from tests.models.test_vision import WIDE, answer, asking, error_of, load
from tests.ollama_program import create_in_ollama, needs_ollama
from tests.samples import MINI
from tests.vision_files import SEEING, make_seeing

pytestmark = needs_ollama
TOKENS = some_tokens(100)
FACTORS = {"rope_type": "longrope", "short_factor": [1, 1.1, 1, 1.5, 1, 2, 1, 1], "long_factor": [*range(1, 9)]}
TEXT = {
    **{name: CASES[name] for name in ("gemma2", "qwen3-next", "ministral3", "lfm2", "lfm2-moe")},
    "llama3": ("llama", CASES["llama3"][1] | {"attention_bias": False}),
    "qwen2": ("qwen2", {}),
    "phi3": ("phi3", {"original_max_position_embeddings": 64, "rope_parameters": FACTORS}),
    "gemma3-1b": ("gemma3_text", CASES["gemma3"][1] | {"rope_scaling": None, "num_hidden_layers": 26}),
}
# It knows Gemma 3's heads by its depth.
GEMMA_4B = {"num_hidden_layers": 34, "num_attention_heads": 8, "num_key_value_heads": 4}
TOWERS = {name: {} for name in SEEING if name != "idefics3"} | {"gemma3": GEMMA_4B | {"max_position_embeddings": 2**17}}
LANGUAGE_MODELS = [*TEXT, *TOWERS, "gpt-oss", "mistral3"]


def make_mistral3(folder, source):
    text, tower = reference(source), {"model_type": "pixtral", "hidden_size": 32, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model("mistral3", text_config=text.config, vision_config=tower)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)


def as_published(folder):
    """With the keys that the makers' own configs have, which the converter reads."""
    whole = json.loads((folder / "config.json").read_text())
    text = whole.get("text_config", whole)
    rope = text["rope_parameters"].get("full_attention", text["rope_parameters"])
    text |= {"rope_theta": rope["rope_theta"], "initial_context_length": rope.get("original_max_position_embeddings")}
    text |= {"experts_per_token": text.get("num_experts_per_tok")}
    text.setdefault("num_experts", text.get("num_local_experts"))
    if rope["rope_type"] != "default" or "mrope_section" in rope:
        text["rope_scaling"] = rope | {"type": rope["rope_type"]}
    for full in text.get("per_layer_config", {}).values():
        text |= {"global_head_dim": full["head_dim"], "num_global_key_value_heads": full.get("num_key_value_heads")}
    (folder / "config.json").write_text(json.dumps(whole))
    return folder


def without_subfolders(folder):
    """Its command does not send them to the converter."""
    edit(folder / "config.json", **json.loads((folder / "1_Pooling/config.json").read_text()))
    (folder / "modules.json").write_text((folder / "modules.json").read_text().replace("1_Pooling", "."))
    shutil.rmtree(folder / "1_Pooling")
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Each source in NAME, and its file alone in NAME.gguf/."""
    root = tmp_path_factory.mktemp("ollama")
    for name, (kind, settings) in TEXT.items():
        make_model(root / name, kind, **settings)
    for name, changes in TOWERS.items():
        make_seeing(root / name, name, **changes)
    edit(make_mxfp4(root / "gpt-oss") / "config.json", swiglu_limit=7.0)
    make_mistral3(root / "mistral3", root / "ministral3")
    sources = {name: as_published(shutil.copytree(root / name, root / "hub" / name)) for name in LANGUAGE_MODELS}
    shutil.copytree(snapshot_download(MINI), root / "mini")
    sources["mini"] = without_subfolders(shutil.copytree(root / "mini", root / "hub" / "mini"))
    create_in_ollama(root, {name: f"FROM {source}" for name, source in sources.items()})
    for name in sources:
        manifest = json.loads((root / f".ollama/models/manifests/registry.ollama.ai/library/{name}/latest").read_text())
        [digest] = [each["digest"] for each in manifest["layers"] if each["mediaType"].endswith(".model")]
        (root / f"{name}.gguf").mkdir()
        (root / ".ollama/models/blobs" / digest.replace(":", "-")).rename(root / f"{name}.gguf/model.gguf")
    return root


def error_in_logits(folder, source, cache):
    """The converter rounds every matrix to 16 bits."""
    return median_error(*(logits_of(open_runner(each, cache, "torch-cpu fp32"), TOKENS) for each in (folder, source)))


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_file_computes_what_its_source_does(name, made, cache):
    assert error_in_logits(made / f"{name}.gguf", made / name, cache) < 0.01


def test_the_librarys_gemma_3_1b_has_a_soft_cap_that_the_model_lacks(made, tmp_path, cache):
    keys = {"final_logit_softcapping": 3.0, "rope.freq_base": None, "rope.global.freq_base": 1e6}
    rewrite(made / "gemma3-1b.gguf/model.gguf", tmp_path / "model.gguf", {f"gemma3.{key}": keys[key] for key in keys})
    assert error_in_logits(tmp_path, made / "gemma3-1b", cache) < 0.01


@pytest.mark.parametrize("name", TOWERS)
def test_the_tower_in_a_file_sees_what_transformers_does(name, made, cache):
    """The file does not say how many tokens Gemma 4's pictures get."""
    engine = load(made / f"{name}.gguf", cache, options={"picture_tokens": 70} if "gemma4" in name else None)
    assert error_of(engine, made / name, name) < 0.02


def test_a_tower_that_is_lacking_is_named(made, cache):
    with pytest.raises(InvalidRequest, match="lacks the vision tower of mistral3"):
        asyncio.run(answer(load(made / "mistral3.gguf", cache), asking(WIDE)))


def test_a_real_embedder(made, cache):
    async def vector(folder):
        host, digests = host_for(folder, cache)
        engine = EncoderBlueprint(ModelSpec("encoder", digests, "cpu fp32"), host).load()
        events = [each async for each in engine.run(Embed(["The quick brown fox, naïvely."]))]
        return np.array(events[0].rows.tolist()[0])

    assert asyncio.run(vector(made / "mini.gguf")) @ asyncio.run(vector(made / "mini")) > 0.9999
