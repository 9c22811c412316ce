"""The config that a GGUF file's keys and tensors amount to, as llama.cpp's converter or Ollama's wrote it."""

from collections.abc import Callable, Mapping
from typing import Any

from roundhouse.core.errors import ModelError
from roundhouse.core.formats.gguf_header import GgufHeader
from roundhouse.weights.gguf_tensors import GgufTensor
from roundhouse.weights.json_config import Config

Values = dict[str, Any]

MODEL_TYPES = {  # by `general.architecture`
    **{each: each for each in ("llama", "smollm3", "qwen2", "qwen3", "olmoe", "phi3", "gemma2", "lfm2", "lfm3")},
    **{each: each for each in ("granite", "granite_swa", "rwkv6", "rwkv7", "bert")},
    "mistral3": "ministral3",
    "granitemoe": "granitemoe",
    "qwen3moe": "qwen3_moe",
    "lfm2moe": "lfm2_moe",
    "qwen3vl": "qwen3_vl_text",
    "qwen3vlmoe": "qwen3_vl_moe_text",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3next": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "gptoss": "gpt_oss",
    "nomic-bert": "nomic_bert",
}
COUNTS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
NUMBERS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_YARN = {  # llama.cpp's spellings, then Ollama's
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_log_multiplier": "mscale_all_dim",
    "yarn_attn_factor": "attention_factor",
    "attn_factor": "attention_factor",
    **{each: each for each in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")},
}
# What the tensors' shapes say too, and what concerns only pictures, sound or other engines.
_REDUNDANT = (
    *("vocab_size", "attention.value_length", "rope.dimension_count_swa", "rope.dimension_sections", "mrope_sections"),
    *("rope.mrope_section", "rope.mrope_interleaved", "rope.scaling.finetuned", "rope.scaling.extrapolation_factor"),
    *("expert_shared_feed_forward_length", "leading_dense_block_count", "full_attention_interval", "ssm.inner_size"),
    *("attention.recurrent_layers", "attention.value_length_swa", "rope.partial_rotary_factor", "ssm.v_head_reordered"),
    *("time_mix_extra_dim", "time_decay_extra_dim", "rescale_every_n_layers", "wkv.head_size", "normalize_embeddings"),
    *("image_token", "vision", "audio", "mm.", "spatial_merge_size", "attention.decay_lora", "attention.iclr_lora"),
    *("attention.value_residual_mix_lora", "attention.gate_lora", "attention.head_dim"),
)


def read_config(header: GgufHeader, tensors: Mapping[str, GgufTensor]) -> Config:
    """A key that is not known here may change the computation, so it is refused."""
    if header.is_adapter:
        raise ModelError(f"{header.name} is an adapter. Give its base as the source, and it as the adapter.")
    if header.architecture not in MODEL_TYPES:
        raise ModelError(f"{header.name} has the architecture {header.architecture!r:.80}, which Roundhouse lacks.")
    file = _File(header, tensors)
    for prefixes, adjust in _FAMILIES.items():
        if header.architecture.startswith(prefixes):
            adjust(file, file.values)
    keys = file.keys
    keys.only("attention.causal", "bert" not in header.architecture)
    keys.only("pooling_type", *range(4 if "bert" in header.architecture else 1))
    keys.refuse_unread(key for key, value in keys.values.items() if not value or key.startswith(_REDUNDANT))
    return Config(header.name, file.values)


class _File:
    def __init__(self, header: GgufHeader, tensors: Mapping[str, GgufTensor]) -> None:
        self.architecture, self._tensors, prefix = header.architecture, tensors, f"{header.architecture}."
        own = {key.removeprefix(prefix): each for key, each in header.short_values.items() if key.startswith(prefix)}
        self.keys = keys = Config(header.name, own)
        self.layers = keys.count("block_count", most=4096) - keys.count("nextn_predict_layers", 0, least=0)
        for key in ("context_length", "embedding_length"):
            keys.count(key)
        self.values: Values = {
            name: each for key, name in COUNTS.items() if (each := max(self.by_layer(key), default=0))
        }
        self.values |= {name: keys.number(key) for key, name in NUMBERS.items() if keys.get(key)}
        self.values |= {
            "model_type": MODEL_TYPES[header.architecture],
            "num_hidden_layers": self.layers,
            "vocab_size": self.rows("token_embd.weight"),
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": self.has("attn_output.bias") or self.has("attn_out.bias"),
            "mlp_bias": self.has("ffn_down.bias"),
            "sliding_window": self.values.get("sliding_window"),
        }
        if heads := self.values.get("num_attention_heads"):
            size = self.values.setdefault("head_dim", self.values["hidden_size"] // heads) or 1
            self.values.setdefault("num_key_value_heads", heads)
            self.values["rope_parameters"] = self._rope(size)
        elif not header.architecture.startswith("rwkv"):
            raise keys.wrong("attention.head_count", "a positive number")

    def by_layer(self, key: str) -> list[int]:
        """Of a key that has a number for each layer, or one for all."""
        if isinstance(self.keys.get(key), list):
            if len(values := self.keys.counts(key, least=0)) < self.layers:
                raise self.keys.wrong(key, f"a list of {self.layers} numbers")
            return values[: self.layers]
        return [self.keys.count(key, 0, least=0)] * self.layers

    def flags(self, key: str, usual: Callable[[int], object]) -> list[bool]:
        if (given := self.keys.get(key)) is None:
            return [bool(usual(index)) for index in range(self.layers)]
        if not isinstance(given, list):
            return [bool((index + 1) % self.keys.count(key)) for index in range(self.layers)]
        if len(given) < self.layers:
            raise self.keys.wrong(key, f"a list of {self.layers} flags")
        return [bool(each) for each in given[: self.layers]]

    def has(self, name: str, layer: int | None = None) -> bool:
        return any(
            f"blk.{index}.{name}" in self._tensors for index in (range(self.layers) if layer is None else [layer])
        )

    def rows(self, name: str) -> int:
        if name not in self._tensors:
            raise ModelError(f"{self.keys.name} lacks the tensor {name}.")
        return self._tensors[name].shape[0]

    def inputs(self, name: str) -> int:
        """In the first layer that has it, or 0."""
        found = (self._tensors.get(f"blk.{index}.{name}.weight") for index in range(self.layers))
        return next((each.shape[-1] for each in found if each), 0)

    def factors(self, name: str) -> list[float] | None:
        if (tensor := self._tensors.get(f"{name}.weight")) is None:
            return None
        if tensor.type != "F32" or len(tensor.shape) > 1 or tensor.shape[0] > 4096:
            raise ModelError(f"{self.keys.name} is damaged: the tensor {name}.weight is not a short list of numbers.")
        return list(tensor.read().tolist())

    def layer_types(self, period: int) -> list[str]:
        """Without a list, the last of every so many layers has no window."""
        slides = self.flags("attention.sliding_window_pattern", lambda index: (index + 1) % period)
        return ["sliding_attention" if each and self.values["sliding_window"] else "full_attention" for each in slides]

    def _rope(self, head_dim: int) -> Values:
        keys = self.keys
        rope: Values = {"rope_theta": keys.number("rope.freq_base", 10_000), "divisors": self.factors("rope_freqs")}
        if (rotated := keys.count("rope.dimension_count", head_dim)) != head_dim:
            rope["partial_rotary_factor"] = (rotated + 0.5) / head_dim  # which is rounded down again
        factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear")
        if (kind := keys.get("rope.scaling.type", "linear")) != "none" and factor:
            rope |= {"rope_type": kind, "factor": factor}
        rope |= {name: each for key, name in _YARN.items() if (each := keys.get(f"rope.scaling.{key}"))}
        rope["original_max_position_embeddings"] = keys.get("rope.scaling.original_context_length") or None
        rope["truncate"] = keys.get("rope.scaling.yarn_truncate")
        keys.only("rope.scaling.yarn_ext_factor", 1)
        return {"mscale": 1} | {name: each for name, each in rope.items() if each is not None}

    def ropes_by_layer(self, usual_theta: float = 10_000) -> None:
        keys, full = self.keys, self.values["rope_parameters"]
        local = keys.number("rope.freq_base_swa", keys.number("rope.local.freq_base", usual_theta))
        self.values["rope_parameters"] = {"full_attention": full, "sliding_attention": {"rope_theta": local}}


def _llama(file: _File, values: Values) -> None:
    if values.get("num_experts"):
        values["model_type"] = "mixtral"
    if file.architecture == "llama":
        values["sliding_window"] = None  # llama.cpp has none for it
    if beta := file.keys.get("attention.temperature_scale") or file.keys.get("rope.scaling_beta"):
        values["rope_parameters"]["llama_4_scaling_beta"] = beta


def _smollm3(file: _File, values: Values) -> None:
    values["no_rope_layers"] = file.flags("attention.rope_pattern", lambda index: (index + 1) % 4)


def _qwen3_vl(file: _File, values: Values) -> None:
    """The tower says which layers get more of a picture."""
    file.keys.get("n_deepstack_layers")
    for key in ("rope.dimension_sections", "mrope_sections", "rope.mrope_section"):
        if isinstance(sections := file.keys.get(key), list):
            values["rope_parameters"]["mrope_section"] = sections[:3]


def _qwen3_moe(file: _File, values: Values) -> None:
    values["norm_topk_prob"] = file.keys.flag("norm_top_k_prob", True)
    values.setdefault("moe_intermediate_size", file.inputs("ffn_down_exps"))


def _qwen3_next(file: _File, values: Values) -> None:
    kinds = ("full_attention", "linear_attention")
    values["layer_types"] = [kinds[file.has("ssm_out.weight", index)] for index in range(file.layers)]
    values["linear_value_head_dim"] = file.keys.count("ssm.inner_size") // file.keys.count("ssm.time_step_rank")
    values["shared_expert_intermediate_size"] = file.inputs("ffn_down_shexp")
    file.keys.only("norm_top_k_prob", True)


def _phi(file: _File, values: Values) -> None:
    values["sliding_window"] = None  # llama.cpp passes over it, and files have wrong ones
    if long := file.factors("rope_factors_long"):
        short = file.factors("rope_factors_short")
        values["rope_parameters"] |= {"rope_type": "longrope", "long_factor": long, "short_factor": short}
    else:
        values["rope_parameters"].pop("attention_factor", None)


def _gemma(file: _File, values: Values) -> None:
    """Only the models of 27B, with these depths, scale their scores by anything but the size of a head."""
    two, keys = file.architecture == "gemma2", file.keys
    own_scale = file.layers == (46 if two else 62)
    values["query_pre_attn_scalar"] = (
        values["hidden_size"] // values["num_attention_heads"] if own_scale else values["head_dim"]
    )
    if two:
        values["sliding_window"] = values["sliding_window"] or 4096
    else:
        if keys.get("rope.local.freq_base") or not keys.get("rope.freq_base"):
            _ollamas_gemma3(file, values)
        file.ropes_by_layer()
    values["layer_types"] = file.layer_types(2 if two else 6)


def _ollamas_gemma3(file: _File, values: Values) -> None:
    """Its files leave out the scaling of the long models' rope, and give the 1B a soft cap that it does not have."""
    keys, rope = file.keys, values["rope_parameters"]
    rope["rope_theta"] = keys.number("rope.freq_base", keys.number("rope.global.freq_base", 1e6))
    if values["max_position_embeddings"] >= 131_072:
        values["rope_parameters"] = {"rope_type": "linear", "factor": 8} | rope
    if file.layers == 26:
        values["final_logit_softcapping"] = None


def _gemma4(file: _File, values: Values) -> None:
    keys, types = file.keys, file.layer_types(6)
    sliding, heads = keys.count("attention.key_length_swa"), file.by_layer("attention.head_count_kv")
    sizes, full = file.by_layer("feed_forward_length"), values["rope_parameters"]
    if "divisors" not in full:  # Ollama's
        full |= {"rope_type": "proportional", "partial_rotary_factor": full.get("partial_rotary_factor", 0.25)}
    file.ropes_by_layer()
    layers = {
        str(index): {
            "head_dim": values["head_dim"] if kind == "full_attention" else sliding,
            "num_key_value_heads": count,
        }
        for index, (kind, count) in enumerate(zip(types, heads, strict=True))
    }
    last_own = file.layers - values.get("num_kv_shared_layers", 0)
    values |= {
        "layer_types": types,
        "per_layer_config": layers,
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0, least=0),
        "attention_k_eq_v": not all(file.has("attn_v.weight", index) for index in range(last_own)),
        "enable_moe_block": "num_experts" in values,
    }


def _gpt_oss(file: _File, values: Values) -> None:
    values |= {"layer_types": file.layer_types(2), "intermediate_size": file.inputs("ffn_down_exps")}
    if "factor" in (rope := values["rope_parameters"]):
        values["rope_parameters"] = {"truncate": False} | rope | {"rope_type": "yarn"}


def _granite(file: _File, values: Values) -> None:
    keys, theta = file.keys, values["rope_parameters"]["rope_theta"]
    values |= {name: keys.number(key) for key, name in GRANITE_SCALES.items() if keys.get(key)}
    values.setdefault("attention_multiplier", values["head_dim"] ** -0.5)
    rotated = file.flags("attention.rope_pattern", lambda _: keys.flag("rope.scaling.finetuned", True))
    values["layer_rope_theta"] = [theta * each for each in rotated]
    if file.architecture == "granite_swa":
        values["layer_types"] = file.layer_types(4)
    if count := values.get("num_experts"):
        values["model_type"] = "granitemoe_swa" if file.architecture == "granite_swa" else "granitemoe"
        values |= {"num_local_experts": count, "shared_intermediate_size": file.inputs("ffn_down_shexp")}


def _lfm(file: _File, values: Values) -> None:
    attending = file.layer_types(1)
    values |= {
        "layer_types": [
            kind if file.has("attn_output.weight", index) else "conv" for index, kind in enumerate(attending)
        ],
        "norm_eps": values.get("rms_norm_eps"),
        "intermediate_size": file.inputs("ffn_down"),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": sum(file.has("ffn_down.weight", index) for index in range(file.layers)),
        "use_expert_bias": file.has("exp_probs_b.bias"),
        "routed_scaling_factor": file.keys.get("expert_weights_scale") or None,
        "use_attention_gate": file.has("attn_gate.weight"),
        "use_sandwich_norm": file.has("post_ffw_norm.weight"),
    }
    file.keys.only("expert_gating_func", 2)
    if file.architecture == "lfm3":
        file.ropes_by_layer()


def _rwkv(_: _File, values: Values) -> None:
    values["layer_norm_epsilon"] = values.get("layer_norm_eps")


def _bert(file: _File, values: Values) -> None:
    values["type_vocab_size"] = file.rows("token_types.weight")
    if file.architecture == "bert":
        values["max_position_embeddings"] = file.rows("position_embd.weight")


_FAMILIES: dict[str | tuple[str, ...], Callable[[_File, Values], None]] = {  # by how their architectures begin
    ("llama", "mistral3"): _llama,
    "smollm3": _smollm3,
    ("qwen3vl", "qwen35"): _qwen3_vl,
    ("qwen3moe", "qwen3vlmoe"): _qwen3_moe,
    ("qwen35", "qwen3next"): _qwen3_next,
    "phi3": _phi,
    ("gemma2", "gemma3"): _gemma,
    "gemma4": _gemma4,
    "gpt": _gpt_oss,
    "granite": _granite,
    "lfm": _lfm,
    "rwkv": _rwkv,
    ("bert", "nomic-bert"): _bert,
}
