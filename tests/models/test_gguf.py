"""GGUF files on the own engine, against the models that llama.cpp's converter made them from."""

import asyncio
import json
import os
import random
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from roundhouse.chat.gguf_vocabulary import Vocabulary
from roundhouse.core import limits
from roundhouse.core.errors import ModelError
from roundhouse.core.formats.gguf_header import read_gguf
from roundhouse.core.spec import ModelSpec
from roundhouse.core.tasks import Embed
from roundhouse.engines.encoder.blueprint import EncoderBlueprint
from roundhouse.engines.text.blueprint import TextBlueprint
from roundhouse.generation.inputs.input_processor import load_input_processor
from roundhouse.store.database import Database
from roundhouse.store.files.holds import Hold
from roundhouse.store.home import Home
from roundhouse.store.resolving import sources
from roundhouse.training.text.export_gguf import export_gguf
from roundhouse.weights import repacked_copies
from tests.checkpoints import (
    GEMMA,
    INT8_ERROR,
    LONGROPE,
    edit,
    files_of,
    host_for,
    logits_of,
    make_adapter,
    make_model,
    median_error,
    open_runner,
    some_tokens,
)
from tests.families import DELTA_NET, EXPERTS, FAMILIES, SHARED
from tests.gguf_files import SOURCE, convert_all, needs_llama_server, quantize, rewrite, run_tool
from tests.rwkv_files import make_rwkv
from tests.samples import MINI

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
MROPE = {"rope_parameters": {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25, "rope_theta": 1e7}}
REGULAR = {"layer_types": None, "full_attention_interval": 2, "mtp_num_hidden_layers": 0}


def changed(name, **settings):
    """GGUF has no key for some of what a config can say."""
    return FAMILIES[name][0], FAMILIES[name][1] | settings


CASES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL, "attention_bias": True}),
    "wide": ("llama", WIDE | {"tie_word_embeddings": True}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | ORIGINAL}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "phi3": ("phi3", LONGROPE),
    "gemma2": changed("gemma2", query_pre_attn_scalar=32),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    ),
    "granite-swa": changed("granite-swa", layer_rope_theta=None),
    "granite-moe-swa": changed("granite-moe-swa", shared_intermediate_size=32),
    "gpt-oss": changed("gpt-oss", swiglu_limit=7.0),
    "mixtral": changed("mixtral", sliding_window=None),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3-next": ("qwen3_next", DELTA_NET | SHARED | REGULAR),
    "qwen3.5": ("qwen3_5_text", DELTA_NET | REGULAR | MROPE),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_NET | SHARED | REGULAR | MROPE),
    "lfm2": changed("lfm2", conv_bias=False),
    "lfm2-moe": changed("lfm2-moe", routed_scaling_factor=1.0),
    **{name: FAMILIES[name] for name in ("granite3", "granite-moe", "granite-moe-shared", "olmoe", "lfm3")},
    **{name: FAMILIES[name] for name in ("gemma4", "gemma4-moe", "ministral3")},
}
ROUNDS = 100
ADAPTED = ("llama3", "phi3", "wide")
TOKENS = some_tokens(100)


def as_folder(path, version):
    """A generated RWKV as its ports to `transformers` have it, with a vocabulary of bytes."""
    tensors, names = torch.load(path), {"emb.": "embeddings.", ".ln0.": ".pre_ln.", ".att.": ".attention."}
    if version == 6:
        names, prefix = names | {".ffn.": ".feed_forward."}, "rwkv."
    else:
        names, prefix = names | {".pre_ln.": ".pre_norm.", "ln_out.": "norm.", "head.": "lm_head."}, "model."
    for name in list(tensors):
        new = name
        for each in names.items():
            new = new.replace(*each)
        tensors[prefix * ("head" not in name) + new] = tensors.pop(name).contiguous()
    (folder := path.parent.with_suffix(".hf")).mkdir()
    save_file(tensors, folder / "model.safetensors")
    config = {
        "architectures": [f"Rwkv{version}ForCausalLM"],
        "hidden_size": 64,
        "num_hidden_layers": 4,
        "head_size": 32,
    }
    config |= {"layer_norm_epsilon": 1e-5, "rescale_every": 2, "intermediate_size": 256, "vocab_size": 259}
    config |= {f"lora_rank_{each}": 16 for each in ("decay", "iclr", "value_residual_mix", "gate")}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "rwkv_vocab_v20230424.txt").write_text("".join(f"{i + 1} {bytes([i])!r} 1\n" for i in range(256)))
    return folder


def make_nomic(folder):
    """With the keys of Nomic's own config too, which the converter reads."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    config = transformers.AutoConfig.for_model("nomic_bert", vocab_size=30528, initializer_range=0.1, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MINI).save_pretrained(folder)
    off = dict.fromkeys(
        ["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm", "rotary_emb_interleaved"], False
    )
    own = {"n_positions": 8192, "max_trained_positions": 2048, "rotary_emb_fraction": 1.0, "rotary_emb_base": 1000}
    edit(folder / "config.json", activation_function="swiglu", rotary_emb_scale_base=None, **own, **off)
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Each source in NAME, and its file alone in NAME.gguf/."""
    root, jobs = tmp_path_factory.mktemp("gguf"), []

    def convert(name, source, *flags):
        (root / f"{name}.gguf").mkdir()
        jobs.append([source, root / f"{name}.gguf" / "model.gguf", *flags])

    for name, (kind, settings) in CASES.items():
        convert(
            name,
            make_model(root / name, kind, **settings | {"original": True}),
            *["--no-mtp"] * (name.startswith("qwen3") and "linear_key_head_dim" in settings),
        )
    for version in (6, 7):
        convert(f"rwkv{version}", as_folder(make_rwkv(root / f"rwkv{version}" / "model.pth", version), version))
    for name in ADAPTED:
        convert(f"{name}-lora", make_adapter(root / f"{name}-lora", root / name), "--base", root / name)
    convert("nomic", make_nomic(root / "nomic"))
    convert("split", root / "llama3", "--split-max-tensors", 9)
    convert("fused", root / "llama3", "--fuse-qkv")
    convert("tiled", root / "qwen3.5", "--outtype", "q8_0", "--no-mtp")
    convert_all(*jobs)
    return root


def alone(path, folder):
    folder.mkdir(exist_ok=True)
    path.rename(folder / "model.gguf")
    return folder


@pytest.mark.parametrize("name", [*CASES, "rwkv6", "rwkv7", "split", "fused"])
def test_a_file_computes_what_its_source_does(name, made, cache):
    runner = open_runner(made / f"{name}.gguf", cache, None)
    expected = logits_of(open_runner(made / ("llama3" if name in ("split", "fused") else name), cache), TOKENS)
    np.testing.assert_allclose(logits_of(runner, TOKENS), expected, atol=1e-3)
    tokenizer = load_input_processor(runner.plan.paths, runner.plan.model).tokenizer
    assert tokenizer.decode(tokenizer.encode("naïve\n\t狐 'x\\")) == "naïve\n\t狐 'x\\"


def test_quantised_columns_in_another_order(made, cache):
    runner = open_runner(made / "tiled.gguf", cache, None)
    assert runner.plan.stages[0].checkpoint.gguf_tensor("model.layers.0.linear_attn.out_proj.weight").tiling
    expected = logits_of(open_runner(made / "tiled.gguf", cache, "torch-cpu fp32"), TOKENS)
    assert median_error(expected, logits_of(open_runner(made / "qwen3.5", cache), TOKENS)) < INT8_ERROR
    assert median_error(logits_of(runner, TOKENS), expected) < INT8_ERROR


@needs_llama_server
@pytest.mark.parametrize(
    "kind", ["Q4_K_M", *(pytest.param(each, marks=pytest.mark.long) for each in ("Q5_K_M", "Q2_K", "IQ4_XS"))]
)
def test_a_quantised_file_runs_in_its_own_values_and_size(kind, made, tmp_path, cache):
    folder = alone(quantize(made / "wide.gguf" / "model.gguf", kind), tmp_path / "quantised")
    tensors = {
        each.name: gguf.dequantize(each.data, each.tensor_type)
        for each in gguf.GGUFReader(folder / "model.gguf").tensors
    }
    (tmp_path / "floats").mkdir()
    rewrite(folder / "model.gguf", tmp_path / "floats" / "model.gguf", tensors=lambda name, _: {name: tensors[name]})
    runner = open_runner(folder, cache, None)
    logits = logits_of(runner, TOKENS)
    assert median_error(logits, logits_of(open_runner(tmp_path / "floats", cache, None), TOKENS)) < INT8_ERROR
    assert logits_of(runner, TOKENS, 1).tobytes() == logits.tobytes()
    assert runner._stages[0]._weights.size < (1.2 if kind == "Q2_K" else 1.1) * (folder / "model.gguf").stat().st_size


def test_repacked_copies_stay_within_their_limit(made, home, monkeypatch):
    def load_and_list(name):
        repacked_copies.has_room.cache_clear()
        runner = open_runner(made / f"{name}.gguf", home / "cache")
        return (
            logits_of(runner, TOKENS).tobytes(),
            bool(runner.plan.footprint().shared),
            [*home.glob("cache/*/*/repacked-*.bin")],
        )

    _, _, [first] = load_and_list("llama3")
    monkeypatch.setattr(limits, "REPACKED_BYTES", 1.5 * first.stat().st_size)
    in_memory, shared, copies = load_and_list("qwen2")
    assert (shared, copies) == (False, [first])
    os.utime(first, (0, 0))
    mapped, shared, [second] = load_and_list("qwen2")
    assert (mapped, shared) == (in_memory, True) and second != first


@pytest.mark.parametrize("name", ADAPTED)
@pytest.mark.parametrize("ending", ["", ".gguf"])
def test_adapters_in_either_format(name, ending, made, cache):
    source, runner = open_runner(made / name, cache), open_runner(made / f"{name}.gguf", cache)
    expected = logits_of(source, TOKENS, adapter=source.attach(*files_of(made / f"{name}-lora", cache))[0])
    adapter, _ = runner.attach(*files_of(made / f"{name}-lora{ending}", cache))
    np.testing.assert_allclose(logits_of(runner, TOKENS, adapter=adapter), expected, atol=2e-3)
    assert np.abs(logits_of(runner, TOKENS) - expected).max() > 0.1


def test_an_adapter_for_another_base_is_refused(made, cache):
    for base, cause in (
        ("qwen3.gguf", "of the architecture llama"),
        ("llama3", "is a GGUF file"),
        ("smollm3.gguf", "of the architecture llama"),
        ("wide.gguf", "another base|contradict"),
    ):
        with pytest.raises(ModelError, match=cause):
            open_runner(made / base, cache).attach(*files_of(made / "llama3-lora.gguf", cache))


def exported(base, adapter, folder, *, merged):
    folder.mkdir()
    with Hold(Database(Home(folder.with_suffix(".home")))) as hold:
        found = sources.resolve(hold, str(base), adapter and str(adapter), lambda _: None)
        spec = ModelSpec("text", found.files, adapter=found.adapter)
        export_gguf(hold.home, spec, folder / "model.gguf", lambda _: None, merged=merged)
    return folder


def contents(folder):
    reader = gguf.GGUFReader(folder / "model.gguf")
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}


@pytest.mark.parametrize(
    "name",
    [
        *ADAPTED,
        "smollm3",
        "qwen2",
        "qwen3",
        "gemma2",
        "gemma3",
        "granite3",
        "granite-moe",
        "mixtral",
        "qwen3-moe",
        "olmoe",
    ],
)
def test_an_exported_model_has_the_converters_tensors(name, made, tmp_path, cache):
    folder = exported(made / name, None, tmp_path / "out", merged=True)
    ours, theirs = contents(folder), contents(made / f"{name}.gguf")
    assert ours.keys() == theirs.keys()
    for key, values in theirs.items():
        np.testing.assert_allclose(ours[key], values, atol=np.abs(values).max() / 200, err_msg=key)
    ours, theirs = (read_gguf(each / "model.gguf", "").short_values for each in (folder, made / f"{name}.gguf"))
    for key in (key for key in theirs if key.startswith(theirs["general.architecture"])):
        assert ours.get(key) == pytest.approx(theirs[key]), key


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("llama3", "llama3"),
        ("llama3", "fused.gguf"),
        ("phi3", "phi3"),
        ("mixtral", "mixtral"),
        ("qwen3.5", "qwen3.5.gguf"),
    ],
)
def test_an_exported_adapter_computes_the_same_beside_its_base_or_in_it(name, base, made, tmp_path, cache):
    more = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": ["q_proj"]}
    adapter, source = (
        make_adapter(tmp_path / "lora", made / name, **more if name == "mixtral" else {}),
        open_runner(made / name, cache),
    )
    expected = logits_of(source, TOKENS, adapter=source.attach(*files_of(adapter, cache))[0])
    runner = open_runner(made / f"{base.removesuffix('.gguf')}.gguf", cache)
    attached, _ = runner.attach(*files_of(exported(made / base, adapter, tmp_path / "beside", merged=False), cache))
    np.testing.assert_allclose(logits_of(runner, TOKENS, adapter=attached), expected, atol=2e-3)
    merged = open_runner(exported(made / base, adapter, tmp_path / "in", merged=True), cache, "torch-cpu fp32")
    assert (
        median_error(logits_of(merged, TOKENS), expected)
        < INT8_ERROR
        < median_error(logits_of(source, TOKENS), expected)
    )


def test_what_gguf_cannot_say_is_not_exported(made, tmp_path, cache):
    window = make_model(tmp_path / "window", "mistral", sliding_window=8)
    for source, cause in ((window, "has a setting that"), (made / "lfm2", "of the type lfm2")):
        with pytest.raises(ModelError, match=cause):
            exported(source, None, tmp_path / f"{source.name}-out", merged=True)
        assert not any((tmp_path / f"{source.name}-out").iterdir())


def load(folder, cache):
    host, digests = host_for(folder, cache)
    return TextBlueprint(ModelSpec("text", digests), host).load()


@pytest.mark.parametrize(
    ("values", "change", "cause"),
    [
        ({"general.architecture": "falcon"}, None, "architecture 'falcon'"),
        ({"llama.attention.max_alibi_bias": 8.0}, None, "sets attention.max_alibi_bias to 8.0"),
        ({"llama.block_count": None}, None, "block_count must be a whole number"),
        ({"llama.feed_forward_length": 64}, None, r"blk.0.ffn_gate.weight has the shape \(176, 96\)"),
        ({"llama.attention.key_length": 14, "llama.rope.dimension_count": 14}, None, "blk.0.attn_k.* has the shape"),
        ({"tokenizer.ggml.pre": "new"}, None, "sets tokenizer.ggml.pre to 'new'"),
        ({"tokenizer.ggml.tokens": None}, None, "tokenizer.ggml.tokens is empty"),
        ({}, lambda name, data: {}, "lacks? the tensor .*layers.1.mlp.up_proj"),
        ({}, lambda name, data: {name: data, "blk.1.new.weight": data}, "tensor blk.1.new.weight, for which"),
        ({}, lambda name, data: {name: data + np.inf}, "blk.1.ffn_up.weight holds NaN"),
    ],
)
def test_a_fault_is_named_by_its_key_or_tensor(values, change, cause, made, tmp_path, cache):
    def tensors(name, data):
        return change(name, data) if change and name == "blk.1.ffn_up.weight" else {name: data}

    rewrite(made / "llama3.gguf" / "model.gguf", tmp_path / "model.gguf", values, tensors)
    with pytest.raises(ModelError, match=cause), np.errstate(all="ignore"):
        load(tmp_path, cache)


def test_nomics_bert_computes_what_its_source_does(made, cache):
    host, digests = host_for(made / "nomic.gguf", cache)
    text, model = "The quick brown fox jumps.", transformers.AutoModel.from_pretrained(made / "nomic")
    expected = model(**transformers.AutoTokenizer.from_pretrained(MINI)(text, return_tensors="pt"))[0][0].mean(0)

    async def embed():
        return [each async for each in EncoderBlueprint(ModelSpec("encoder", digests), host).load().run(Embed([text]))]

    [vector] = asyncio.run(embed())[0].rows.tolist()
    np.testing.assert_allclose(vector, (expected / expected.norm()).detach(), atol=1e-4)


def test_a_cut_file_names_where_it_ends(made, tmp_path):
    content, path = (made / "llama3.gguf" / "model.gguf").read_bytes(), tmp_path / "cut.gguf"
    for size, cause in (
        (0, "is empty"),
        (3000, "the key tokenizer.ggml.tokens"),
        (len(content) - 40, "the tensor output_norm"),
    ):
        path.write_bytes(content[:size])
        with pytest.raises(ModelError, match=cause):
            read_gguf(path, "cut.gguf")


@pytest.mark.parametrize("name", ["llama3", "gemma4-moe", "qwen3.5-moe", "rwkv6", "phi3"])
def test_any_damage_to_a_header_is_harmless_or_a_model_error(name, made, tmp_path, cache):
    source, rng, refused = made / f"{name}.gguf" / "model.gguf", random.Random(0), 0
    content = source.read_bytes()
    start = min(each.offset for each in read_gguf(source, "").tensors.values())
    words = range(content.index(b"tokenizer.ggml.tokens") + 60, content.index(b"tokenizer.ggml.token_type") + 1000)
    places = [at for at in range(start) if at not in words or at % 20 == 0]
    for trial in range(ROUNDS):
        damaged = bytearray(content)
        damaged[rng.choice(places)] = rng.choice([0, 1, 2, 7, 255, rng.randrange(256)])
        (folder := tmp_path / str(trial)).mkdir()
        (folder / "model.gguf").write_bytes(damaged)
        try:
            host, digests = host_for(folder, cache)
            TextBlueprint(ModelSpec("text", digests), host)
        except ModelError:
            refused += 1
        (folder / "model.gguf").unlink()
    assert ROUNDS / 4 < refused < ROUNDS


MIXED = (
    "def f(x):\n\tif x >= 12345:  # it's DON'T\r\n        return  {'a':[1.5e-3]}\n\n\n"
    "狐狸跳过了懒狗。こんにちは 안녕 naïve Ünï ½ 🦊👩‍👩‍👧 नमस्ते "
    "<|im_start|>user<s> a</s>b<|end|> c<|eot_id|><bos><|turn> [SEP]   "
)


@needs_llama_server
@pytest.mark.parametrize(
    "name",
    ["llama-spm", "phi-3", "refact", "bert-bge", "qwen2"]
    + [
        pytest.param(each, marks=pytest.mark.long)
        for each in ("llama-bpe", "qwen35", "gemma-4", "gpt-2", "mpt", "command-r", "gpt-neox")
    ],
)
def test_token_ids_equal_llama_cpps(name, tmp_path):
    path, rng = SOURCE / "models" / f"ggml-vocab-{name}.gguf", random.Random(0)
    described = Vocabulary(read_gguf(path, name), 2**24).tokenizer()
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(described))
    text = (
        MIXED
        + "".join(MIXED[(at := rng.randrange(len(MIXED))) : at + rng.randrange(9)] for _ in range(2000))
        + Path(__file__).read_text()
    )
    # Here llama.cpp departs from the models' own tokenizers: it loses parts of letters, and ends at an ordinary token.
    if name == "bert-bge":
        text = re.sub("[안녕\u0900-\u097f]", "", text)
    if name.startswith("qwen"):
        text = text.replace("</s>", "</b>")
    (tmp_path / "text").write_bytes(text.encode())
    expected = json.loads(
        run_tool("tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable")
    )
    assert tokenizer.encode(text).ids == expected
