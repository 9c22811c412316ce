"""Each family against `transformers`, on both back ends; and what must be refused."""

import json
import re
import shutil
from copy import deepcopy
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from roundhouse.core.errors import ModelError
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.pretrained import Pretrained
from roundhouse.generation.memory_plan import MemoryPlan
from roundhouse.store.resolving.kinds import engine_for
from roundhouse.training.text.packing import Segment, packs
from roundhouse.training.text.torch_trainer.model import load_model, log_probabilities
from roundhouse.weights.memory_map import round_up
from roundhouse.weights.packed_weights import PackedWeights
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
    reference,
    reference_logits,
    some_tokens,
    with_int16_cache,
)
from tests.families import EXPERTS, FAMILIES, KEYS_AS_VALUES, make_mxfp4

ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 8.0, **ORIGINAL}
SLIDING = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
CASES = {
    "llama2": ("llama", {"num_key_value_heads": 6, "dtype": torch.float16}),
    "llama2-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama2-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama3-sharded": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "shard": "200KB", "head_dim": 64}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1, "head_dim": 80}),
    "smollm2": ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 30}),
    "mistral": ("mistral", {"sliding_window": 37}),
    "mistral-full": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-sliding": ("qwen2", SLIDING),
    "qwen2.5-yarn": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e6}}),
    "qwen3": ("qwen3", {"head_dim": 128, "dtype": torch.bfloat16}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False}}),
    "qwen3-sliding": ("qwen3", SLIDING | {"head_dim": 32, "attention_bias": True}),
    "gemma3": ("gemma3_text", GEMMA | {"dtype": torch.bfloat16}),
    "gemma3-biases": ("gemma3_text", {"attention_bias": True, "tie_word_embeddings": False, "sliding_window": 9}),
    "phi3": ("phi3", {"sliding_window": 37, "num_key_value_heads": 6}),
    "phi4-mini-long": ("phi3", LONGROPE | {"tie_word_embeddings": True}),
    "phi4-mini-short": ("phi3", LONGROPE | {"original_max_position_embeddings": 150}),
    **FAMILIES,
}
TOKENS = some_tokens(150)


@pytest.mark.parametrize("case", CASES)
def test_logits_agree_with_transformers(case, tmp_path, cache):
    kind, settings = CASES[case]
    expected = reference_logits(reference(make_model(tmp_path, kind, **settings)), TOKENS)
    for strategy in ("cpu fp32", "torch-cpu fp32"):
        np.testing.assert_allclose(logits_of(open_runner(tmp_path, cache, strategy), TOKENS, 47), expected, atol=5e-4)
    assert median_error(logits_of(open_runner(tmp_path, cache, "cpu fp32i8"), TOKENS, 47), expected) < INT8_ERROR
    quantized = logits_of(with_int16_cache(tmp_path, cache), TOKENS, 47)
    errors = np.linalg.norm(quantized - expected, axis=1) / np.linalg.norm(expected, axis=1)
    if "num_experts" in settings or settings.get("num_local_experts"):  # a near tie may choose another expert
        assert np.quantile(errors, 0.8) < 0.01
    else:
        assert np.linalg.norm(quantized - expected) / np.linalg.norm(expected) < 0.01


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0, **ORIGINAL}}),
        ("qwen2", SLIDING),
        (
            "qwen3",
            {"head_dim": 128, "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.88, **ORIGINAL}},
        ),
        ("llama", {"rope_scaling": {"rope_type": "default", "type": "default", "factor": 1.0}}),
        ("gemma3_text", {"rope_theta": 5e5, "rope_local_base_freq": 900, **GEMMA, "head_dim": 256}),
        (
            "phi3",
            {"original_max_position_embeddings": 64, "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}}
            | {"rope_scaling": {"type": "su", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}},
        ),
        ("qwen2", SLIDING | {"use_sliding_window": False}),
    ],
)
def test_configs_as_older_transformers_wrote_them(kind, written, tmp_path, cache):
    edit(
        make_model(tmp_path, kind) / "config.json",
        **dict.fromkeys(["rope_parameters", "layer_types", "head_dim"], ...) | written,
    )
    expected = reference_logits(reference(tmp_path), TOKENS)
    np.testing.assert_allclose(logits_of(open_runner(tmp_path, cache), TOKENS), expected, atol=5e-4)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [1, 2]}}, "mrope_section"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "auto_map"),
        ({"hidden_size": "96"}, "hidden_size must be"),
        ({"num_hidden_layers": 4}, "lack the tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "tensor model.layers.2"),
        ({"intermediate_size": 192}, "shape"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(change, named, tiny, tmp_path, cache):
    edit(shutil.copytree(tiny, tmp_path / "model") / "config.json", **change)
    with pytest.raises(ModelError, match=named):
        open_runner(tmp_path / "model", cache)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 96}
MROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25, "rope_theta": 1e7}


@pytest.mark.parametrize(
    ("kind", "case", "settings"),
    [
        ("gemma3", "gemma3", {"vision_config": VISION | {"image_size": 32}, "mm_tokens_per_image": 4}),
        ("gemma4", "gemma4", {"vision_config": VISION | {"num_key_value_heads": 2, "position_embedding_size": 8}}),
        ("qwen3_5", "qwen3.5", {"vision_config": QWEN_VISION, "tie_word_embeddings": True}),
        ("qwen3_5_moe", "qwen3.5-moe", {"vision_config": QWEN_VISION}),
        ("mistral3", "ministral3", {"vision_config": VISION | {"model_type": "pixtral"}, "tie_word_embeddings": False}),
    ],
)
def test_the_language_model_of_one_that_also_sees(kind, case, settings, tmp_path, cache):
    more = {"rope_parameters": MROPE} if kind.startswith("qwen") else {}
    text = reference(make_model(tmp_path / "text", CASES[case][0], **CASES[case][1], **more))
    config = transformers.AutoConfig.for_model(kind, text_config=text.config, **deepcopy(settings))
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    engine = engine_for("", ["config.json"], lambda name: tmp_path / "whole" / name)
    assert engine == ("transformers" if kind == "mistral3" else "text")
    logits = logits_of(open_runner(tmp_path / "whole", cache), TOKENS)
    np.testing.assert_allclose(logits, reference_logits(whole, TOKENS), atol=5e-4)

    job = {"model_dir": tmp_path / "whole", "seed": 0, "rank": 4, "alpha": 8, "base": "base"}
    model = load_model(
        job | {"load_in_4bit": False, "gradient_checkpointing": False}, torch.device("cpu"), torch.float32
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    runner = open_runner(tmp_path / "whole", cache)
    logits = logits_of(runner, TOKENS, adapter=runner.attach(*files_of(tmp_path / "adapter", cache))[0])
    loss = -log_probabilities(model, next(packs([[Segment(TOKENS, [149])]], 512)), torch.float32)
    assert loss.item() == pytest.approx(-torch.from_numpy(logits[148]).log_softmax(0)[TOKENS[149]].item(), abs=1e-3)


def test_gemma_is_never_given_float16_unasked(tmp_path, tiny, cache, monkeypatch):
    monkeypatch.setattr("roundhouse.core.system.machine.gpu_is_likely", lambda: True)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    for folder, expected in ((make_model(tmp_path, "gemma3_text", **GEMMA), "mps bf16"), (tiny, "mps fp16")):
        host, files = host_for(folder, cache)
        host = replace(host, folder=lambda _, folder=folder: folder)
        assert MemoryPlan(ModelSpec("text", files), host).strategy == expected
        assert Pretrained(ModelSpec("transformers", files), host).strategy == expected


@pytest.mark.parametrize(
    "case", ["gemma3", "phi3", "granite-moe", "mixtral", "qwen3-moe", "qwen3-next", "qwen3.5", "gemma4", "lfm3"]
)
def test_their_adapters_agree_with_peft(case, tmp_path, cache):
    base = make_model(tmp_path / "base", CASES[case][0], **CASES[case][1])
    adapter = make_adapter(tmp_path / "adapter", base)
    expected = reference_logits(peft.PeftModel.from_pretrained(reference(base), adapter), TOKENS)
    for strategy in ("cpu fp32", "torch-cpu fp32"):
        runner = open_runner(base, cache, strategy)
        logits = logits_of(runner, TOKENS, adapter=runner.attach(*files_of(adapter, cache))[0])
        np.testing.assert_allclose(logits, expected, atol=5e-4)


@pytest.mark.parametrize(("case", "stacks"), [("olmoe", ["down_proj"]), ("gpt-oss", ["gate_up_proj", "down_proj"])])
def test_adapters_of_stacked_experts_agree_with_peft(case, stacks, tmp_path, cache):
    base = make_model(tmp_path / "base", CASES[case][0], **CASES[case][1])
    settings = {"target_parameters": [f"mlp.experts.{name}" for name in stacks], "target_modules": ["q_proj"]}
    adapter = make_adapter(tmp_path / "adapter", base, rank_pattern={"experts.down_proj": 3}, **settings)
    expected = reference_logits(peft.PeftModel.from_pretrained(reference(base), adapter), TOKENS)
    for strategy in ("cpu fp32", "torch-cpu fp32"):
        runner = open_runner(base, cache, strategy)
        logits = logits_of(runner, TOKENS, adapter=runner.attach(*files_of(adapter, cache))[0])
        np.testing.assert_allclose(logits, expected, atol=5e-4)


def test_an_adapter_of_separate_experts_agrees_with_merged_weights(tmp_path, cache):
    """As PEFT wrote them while each expert was a module."""
    base, factors = make_model(tmp_path / "base", CASES["mixtral"][0], **CASES["mixtral"][1] | {"shard": "1GB"}), {}
    tensors = load_file(base / "model.safetensors")
    for name in [name for name in tensors if re.search(r"experts\.[03]\.w[12]|moe\.gate", name)]:
        down, up = torch.randn(2, tensors[name].shape[1]) / 10, torch.randn(len(tensors[name]), 2) / 10
        key = f"base_model.model.{name.removesuffix('weight')}lora_"
        factors |= {f"{key}A.weight": down, f"{key}B.weight": up}
        tensors[name] += up @ down * (3 if ".w2." in name else 1)
    save_file(tensors, shutil.copytree(base, tmp_path / "merged") / "model.safetensors")
    (adapter := tmp_path / "adapter").mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 2, "alpha_pattern": {"w2": 6}}')
    runner = open_runner(base, cache)
    logits = logits_of(runner, TOKENS, adapter=runner.attach(*files_of(adapter, cache))[0])
    np.testing.assert_allclose(logits, reference_logits(reference(tmp_path / "merged"), TOKENS), atol=5e-4)


@pytest.mark.parametrize("case", ["gemma4", "qwen3-next"])
@pytest.mark.parametrize("strategy", ["cpu fp32 *2 -> torch-cpu fp32", "torch-cpu fp32 *1 -> cpu fp32 *1 -> cpu fp32"])
def test_layers_that_share_or_hand_on_can_be_split_between_back_ends(case, strategy, tmp_path, cache):
    expected = reference_logits(reference(make_model(tmp_path, CASES[case][0], **CASES[case][1])), TOKENS)
    np.testing.assert_allclose(logits_of(open_runner(tmp_path, cache, strategy), TOKENS, 47), expected, atol=5e-4)


def test_gemma_4_as_the_hub_has_it(tmp_path, cache):
    """Its config names the global heads by themselves, and its files keep projections that sharing leaves unused."""
    settings = CASES["gemma4"][1] | KEYS_AS_VALUES
    expected = reference_logits(reference(make_model(tmp_path, "gemma4_text", **settings)), TOKENS)
    edit(tmp_path / "config.json", per_layer_config=..., global_head_dim=32, **KEYS_AS_VALUES)
    unused = {"model.layers.4.self_attn.k_proj.weight": torch.zeros(32, 96)}
    save_file(load_file(tmp_path / "model.safetensors") | unused, tmp_path / "model.safetensors")
    np.testing.assert_allclose(logits_of(open_runner(tmp_path, cache), TOKENS), expected, atol=5e-4)


def test_mxfp4_experts_are_read_as_they_are_stored(tmp_path, cache):
    model = reference(make_mxfp4(tmp_path), quantization_config=transformers.Mxfp4Config(dequantize=True)).float()
    expected, runners = reference_logits(model, TOKENS), {}
    for strategy in ("cpu fp32", "torch-cpu fp32"):
        runners[strategy] = open_runner(tmp_path, cache, strategy)
        np.testing.assert_allclose(logits_of(runners[strategy], TOKENS), expected, atol=5e-4)
    runner = open_runner(tmp_path, cache, "cpu fp32i8")
    assert median_error(logits_of(runner, TOKENS), expected) < INT8_ERROR
    [stage] = runner.plan.stages
    experts = [each for each in stage.weights() if getattr(each, "experts", 0)]
    values = sum(each.experts * round_up(each.inputs, 64) * round_up(each.outputs, 64) for each in experts)
    assert PackedWeights(stage.checkpoint, experts, "i8").size < 0.62 * values


@pytest.mark.parametrize("tile", [None, [32, 64]])
def test_fp8_weights_are_read_with_their_scales(tile, tmp_path, cache):
    tensors, stored = load_file(make_model(tmp_path / "wide", "qwen3_moe", **EXPERTS) / "model.safetensors"), {}
    for name in [name for name in tensors if "_proj" in name]:
        (height, width), shape = tile or tensors[name].shape, tensors[name].shape
        scales = torch.rand(-(-shape[0] // height), -(-shape[1] // width)) / 100 + 0.002
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: shape[0], : shape[1]]
        stored |= {
            name: (tensors[name] / spread).to(torch.float8_e4m3fn),
            f"{name}_scale_inv": scales if tile else scales[0, 0],
        }
        tensors[name] = stored[name].float() * spread
    save_file(tensors, tmp_path / "wide" / "model.safetensors")
    save_file(tensors | stored, shutil.copytree(tmp_path / "wide", tmp_path / "fp8") / "model.safetensors")
    edit(tmp_path / "fp8" / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": tile})
    expected = reference_logits(reference(tmp_path / "wide"), TOKENS)
    np.testing.assert_allclose(logits_of(open_runner(tmp_path / "fp8", cache), TOKENS), expected, atol=5e-4)


@pytest.mark.parametrize(
    ("config", "engine"),
    [
        ({"model_type": "granitemoehybrid", "layer_types": ["attention"]}, "text"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention", "mamba"]}, "transformers"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "text"),
        ({"model_type": "qwen3_moe", "quantization_config": {"quant_method": "awq"}}, "transformers"),
    ],
)
def test_what_the_text_engine_lacks_stays_with_transformers(config, engine, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["AnyForCausalLM"]}))
    assert engine_for("", ["config.json"], tmp_path.joinpath) == engine


def test_damaged_weights_are_named(tiny, tmp_path, cache):
    path = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    tensors = load_file(tiny / path.name)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = float("nan")
    save_file(tensors, path)
    with pytest.raises(ModelError, match=r"up_proj\.weight holds NaN"):
        open_runner(path.parent, cache, "cpu fp32i8")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"model\.safetensors is damaged"):
        open_runner(path.parent, cache)


def test_a_size_that_the_kernels_lack_names_the_way_out(tmp_path, cache):
    make_model(tmp_path, head_dim=20)
    with pytest.raises(ModelError, match="torch-cpu fp32"):
        open_runner(tmp_path, cache)
    logits = logits_of(open_runner(tmp_path, cache, "torch-cpu fp32"), TOKENS)
    np.testing.assert_allclose(logits, reference_logits(reference(tmp_path), TOKENS), atol=5e-4)
