"""Settings for a small model of each family with experts, recurrent layers or other unusual parts."""

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit, make_model

GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.1, "logits_scaling": 1.5}
LOCAL = {"num_local_experts": 5, "num_experts_per_tok": 2}
EXPERTS = {"num_experts": 18, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
DELTA_NET = {
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 32}
GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 21,
    "final_logit_softcapping": 3.0,
}
PER_LAYER = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 259}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 48}
GPT_OSS = LOCAL | {"head_dim": 16, "intermediate_size": 64, "sliding_window": 21, "swiglu_limit": 2.0}
CONVOLVED = {"layer_types": ["conv", "full_attention", "conv"]}
QUERY_SCALING = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32, "rope_theta": 1e6}
QUERY_SCALING |= {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0, "max_position_embeddings": 512}

FAMILIES = {
    "granite3": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "granite4": (
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope", "mamba_n_heads": 4}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 64},
    ),
    "granite-moe": ("granitemoe", GRANITE | LOCAL | {"dtype": torch.bfloat16}),
    "granite-moe-shared": ("granitemoeshared", GRANITE | LOCAL | {"shared_intermediate_size": 32, "original": False}),
    "granite-swa": ("granite_swa", GRANITE | {"sliding_window": 21, "layer_rope_theta": [0, 500.0, 1e4]}),
    "granite-moe-swa": ("granitemoe_swa", GRANITE | LOCAL | {"sliding_window": 21}),
    "mixtral": ("mixtral", LOCAL | {"sliding_window": 37, "shard": "400KB"}),
    "mixtral-stacked": ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 1, "original": False}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1], "head_dim": 32}),
    "qwen3-moe-stacked": ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2, "original": False}),
    "olmoe": ("olmoe", {"num_experts": 16, "num_experts_per_tok": 8, "intermediate_size": 32}),
    "qwen3-next": ("qwen3_next", DELTA_NET | SHARED | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "qwen3.5": ("qwen3_5_text", DELTA_NET | {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_NET | SHARED | {"attention_bias": True}),
    "gemma2": (
        "gemma2",
        {"head_dim": 32, "query_pre_attn_scalar": 48, "sliding_window": 21}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma4": ("gemma4_text", GEMMA4 | PER_LAYER | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4-moe": ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS | KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0}),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | KEYS_AS_VALUES | {"num_kv_shared_layers": 1}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "ministral": ("ministral", {"sliding_window": 21, "head_dim": 16}),
    "ministral3": ("ministral3", {"head_dim": 32, "rope_parameters": QUERY_SCALING}),
    "lfm2": ("lfm2", CONVOLVED | {"block_multiple_of": 32, "conv_bias": True}),
    "lfm2-moe": ("lfm2_moe", CONVOLVED | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5}),
    "lfm3": (
        "lfm3",
        {"layer_types": ["conv", "full_attention", "sliding_attention"], "sliding_window": 21, "head_dim": 32},
    ),
}


def make_family(folder, name, **settings):
    return make_model(folder, FAMILIES[name][0], **FAMILIES[name][1] | settings)


def make_mxfp4(folder):
    """gpt-oss with its experts as they are published."""
    tensors = load_file(make_family(folder, "gpt-oss") / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder
