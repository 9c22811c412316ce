"""GGUF's names for tensors, and the families' own. `.weight` or `.bias` follows both, unless a name ends in `!`."""

from functools import cache

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_ATTENTION = {
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_out": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks!",
}
_MATRICES = ("gate", "up", "down")


def _mlps(mlp: str, experts: str, router: str, shared: str = "") -> dict[str, str]:
    names = {f"ffn_{each}": f"{mlp}.{each}_proj" for each in _MATRICES} | {"ffn_gate_inp": router}
    names |= {f"ffn_{each}_exps": f"{experts}.{{}}.{each}_proj" for each in _MATRICES}
    return names | {f"ffn_{each}_shexp": f"{shared}.{each}_proj" for each in _MATRICES if shared}


_LAYER = {
    **_ATTENTION,
    **_mlps("mlp", "mlp.experts", "mlp.gate", "mlp.shared_expert"),
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_RWKV = {
    "attn_norm": "ln1",
    "attn_norm_2": "ln2",
    "time_mix_ln": "att.ln_x",
    **{f"time_mix_{each}": f"att.{each}" for each in ("key", "value", "receptance", "gate", "output")},
    **{f"channel_mix_{each}": f"ffn.{each}" for each in ("key", "value", "receptance")},
}
_RWKV_OUTER = {"token_embd": "emb", "token_embd_norm": "blocks.0.ln0", "output_norm": "ln_out", "output": "head"}

_OWN: dict[str | tuple[str, ...], dict[str, str]] = {  # by how their architectures begin
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gemma": _GEMMA,
    "gemma4": {
        **_mlps("mlp", "experts", "router.proj"),
        "ffn_gate_inp.scale": "router.scale!",
        "layer_output_scale": "layer_scalar!",
        **dict.fromkeys(["ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"], "router.per_expert_scale!"),
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm_{each}": f"post_feedforward_layernorm_{each}" for each in "12"},
    },
    "gpt": {"ffn_gate_inp": "mlp.router"},
    "granite": _mlps("mlp", "block_sparse_moe.experts", "block_sparse_moe.router", "shared_mlp"),
    ("qwen35", "qwen3next"): {
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_a": "linear_attn.A_log!",
        "ssm_dt": "linear_attn.dt_bias!",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    },
    "lfm": {
        **_mlps("feed_forward", "feed_forward.experts", "feed_forward.gate"),
        "attn_norm": "operator_norm",
        "ffn_norm": "ffn_norm",
        "exp_probs_b": "feed_forward.expert_bias!",
        "post_attention_norm": "post_operator_norm",
        "post_ffw_norm": "post_ffn_norm",
        **{f"shortconv.{each}": f"conv.{each}" for each in ("conv", "in_proj", "out_proj")},
        "attn_gate": "self_attn.g_proj",
    },
    "rwkv6": {
        **_RWKV,
        **{f"time_mix_lerp_{each}": f"att.time_maa_{each}!" for each in "xwkvrg"},
        **{f"channel_mix_lerp_{each}": f"ffn.time_maa_{each}!" for each in "kr"},
        **{f"time_mix_w{each}": f"att.time_maa_w{each}!" for each in "12"},
        **{f"time_mix_decay_w{each}": f"att.time_decay_w{each}" for each in "12"},
        "time_mix_decay": "att.time_decay!",
        "time_mix_first": "att.time_faaaa!",
    },
    "rwkv7": {
        **_RWKV,
        **{f"time_mix_lerp_{each}": f"att.x_{each}!" for each in "rwkvag"},
        **{f"time_mix_{each}": f"att.{each}!" for each in ("w0", "a0", "v0", "k_k", "k_a", "r_k")},
        **{f"time_mix_{each}{number}": f"att.{each}{number}" for each in "wavg" for number in "12"},
        "channel_mix_lerp_k": "ffn.x_k!",
    },
    ("bert", "nomic-bert"): {
        **{f"attn_{each[0]}": f"attention.self.{each}" for each in ("query", "key", "value")},
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_gate": "intermediate.gate",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    },
}
_OWN_OUTER: dict[str | tuple[str, ...], dict[str, str]] = {
    "lfm2": {"token_embd_norm": "model.norm"},
    "gemma4": {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    "rwkv": _RWKV_OUTER,
    ("bert", "nomic-bert"): {
        "token_embd": "embeddings.word_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
    },
}


@cache
def names_of(architecture: str, *, in_layer: bool) -> dict[str, str]:
    names = dict(_LAYER if in_layer else _OUTER)
    for start, own in (_OWN if in_layer else _OWN_OUTER).items():
        names |= own if architecture.startswith(start) else {}
    return names


def layer_prefix(architecture: str) -> str:
    return (
        "blocks" if architecture.startswith("rwkv") else "encoder.layer" if "bert" in architecture else "model.layers"
    )
