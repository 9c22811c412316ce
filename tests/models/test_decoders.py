"""Each family against `transformers`, on both back ends; and what must be refused."""

import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from roundhouse.core.errors import ModelError
from roundhouse.training.text.trainer.model import load_model, summed_loss
from roundhouse.training.text.trainer.packing import Segment, packs
from tests.checkpoints import (
    GEMMA,
    LONGROPE,
    edit,
    files_of,
    logits_of,
    make_adapter,
    make_model,
    open_runner,
    reference,
    reference_logits,
    some_tokens,
)
from tests.families import FAMILIES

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
    quantized = logits_of(open_runner(tmp_path, cache, "cpu fp32i8"), TOKENS, 47)
    assert np.linalg.norm(quantized - expected) / np.linalg.norm(expected) < 0.01


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0, **ORIGINAL}}),
        ("qwen2", SLIDING),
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


def test_the_language_model_of_a_gemma_that_also_sees(tmp_path, cache):
    text = reference(make_model(tmp_path / "text", "gemma3_text", **GEMMA))
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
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
    loss = summed_loss(model, next(packs([Segment(TOKENS, [149])], 512)), torch.float32)
    assert loss.item() == pytest.approx(-torch.from_numpy(logits[148]).log_softmax(0)[TOKENS[149]].item(), abs=1e-3)


def test_gemma_is_never_given_float16_unasked(tmp_path, tiny, cache, monkeypatch):
    monkeypatch.setattr("roundhouse.generation.memory_plan.default_strategy", lambda: ("torch-cpu fp16", ""))
    folders = (make_model(tmp_path, "gemma3_text", **GEMMA), tiny)
    assert [open_runner(each, cache, None).plan.strategy for each in folders] == ["torch-cpu bf16", "torch-cpu fp16"]


@pytest.mark.parametrize("case", ["gemma3", "phi3"])
def test_their_adapters_agree_with_peft(case, tmp_path, cache):
    base = make_model(tmp_path / "base", CASES[case][0], **CASES[case][1])
    adapter = make_adapter(tmp_path / "adapter", base)
    expected = reference_logits(peft.PeftModel.from_pretrained(reference(base), adapter), TOKENS)
    for strategy in ("cpu fp32", "torch-cpu fp32"):
        runner = open_runner(base, cache, strategy)
        logits = logits_of(runner, TOKENS, adapter=runner.attach(*files_of(adapter, cache))[0])
        np.testing.assert_allclose(logits, expected, atol=5e-4)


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
