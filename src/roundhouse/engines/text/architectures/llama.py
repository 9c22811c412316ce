"""Llama and the families that differ from it only in settings: SmolLM, Mistral and Qwen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from roundhouse.core.errors import ModelError
from roundhouse.engines.text.checkpoint import Checkpoint
from roundhouse.engines.text.config import Config
from roundhouse.engines.text.ops import Attention, Embedding, Linear, Norm, Ops, T, Weight
from roundhouse.engines.text.rope import Rope, read_rope


@dataclass(frozen=True)
class Family:
    """A family's class name, and what it assumes where its config is silent."""

    class_name: str
    context: int
    theta: float = 10_000
    tied: bool = False
    head_width: int | None = None


FAMILIES = {
    "llama": Family("LlamaForCausalLM", 2048),
    "mistral": Family("MistralForCausalLM", 131_072),
    "qwen2": Family("Qwen2ForCausalLM", 32_768),
    "qwen3": Family("Qwen3ForCausalLM", 32_768, head_width=128),
    "smollm3": Family("SmolLM3ForCausalLM", 32_768, theta=2_000_000, tied=True),
}

# Configs also carry notes from training and export tools, so unknown keys cannot all be refused.
# These are the ones known to change the computation, with the values that leave it as it is written here.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "quantization": (),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "llama_4_scaling": (),
    "per_layer_config": ({},),
    "auto_map": ({},),
}


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None
    rope: Rope | None
    attention: Attention
    out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear

    def forward(self, ops: Ops[T], x: T) -> T:
        query, key, value = ops.linear(ops.norm(x, self.attention_norm), self.qkv)
        if self.head_norms:
            query, key = ops.norm(query, self.head_norms[0]), ops.norm(key, self.head_norms[1])
        if self.rope:
            query, key = ops.rope(query, self.rope), ops.rope(key, self.rope)
        x = ops.add(x, *ops.linear(ops.attend(query, key, value, self.attention), self.out))
        gate, up = ops.linear(ops.norm(x, self.mlp_norm), self.gate_up)
        return ops.add(x, *ops.linear(ops.swiglu(gate, up), self.down))


class Llama:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        kind = config.get("model_type")
        family = FAMILIES[kind]
        config.only("architectures", [family.class_name], ["LLaMAForCausalLM"])
        for key, values in _IMPLEMENTED.items():
            config.only(key, *values)
        width, inner, vocabulary = map(config.count, ("hidden_size", "intermediate_size", "vocab_size"))
        heads = config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        head_width = config.count("head_dim", family.head_width or width // heads)
        if heads % kv_heads or head_width % 2:
            raise ModelError("config.json: num_key_value_heads must divide num_attention_heads, and head_dim be even.")
        epsilon = config.number("rms_norm_eps", 1e-6)
        out_bias, mlp_bias = config.flag("attention_bias"), config.flag("mlp_bias")
        rope = read_rope(config, head_width, config.count("max_position_embeddings", family.context), family.theta)
        count = config.count("num_hidden_layers", most=4096)
        rotated = _rotated_layers(config, count)
        windows = _windows(config, rotated)

        def layer(index: int) -> Layer:
            prefix = f"model.layers.{index}"
            attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
            sizes = {"q": heads, "k": kv_heads, "v": kv_heads}
            qkv = tuple((f"{attention}.{name}_proj", size * head_width) for name, size in sizes.items())
            query_norm, key_norm = (Norm(f"{attention}.{name}_norm", head_width, epsilon) for name in "qk")
            return Layer(
                attention_norm=Norm(f"{prefix}.input_layernorm", width, epsilon),
                qkv=Linear(width, qkv, out_bias or kind == "qwen2"),
                head_norms=(query_norm, key_norm) if kind == "qwen3" else None,
                rope=rope if rotated[index] else None,
                attention=Attention(index, heads, kv_heads, head_width, windows[index]),
                out=Linear(heads * head_width, ((f"{attention}.o_proj", width),), out_bias),
                mlp_norm=Norm(f"{prefix}.post_attention_layernorm", width, epsilon),
                gate_up=Linear(width, ((f"{mlp}.gate_proj", inner), (f"{mlp}.up_proj", inner)), mlp_bias),
                down=Linear(inner, ((f"{mlp}.down_proj", width),), mlp_bias),
            )

        # A tied model's files may hold the one matrix under either name, or under both.
        table, head = "model.embed_tokens", "lm_head"
        if config.flag("tie_word_embeddings", family.tied):
            if f"{head}.weight" not in checkpoint:
                head = table
            elif f"{table}.weight" not in checkpoint:
                table = head
        self.embedding = Embedding(table, vocabulary, width)
        self.context = rope.context
        self.slots, self.carried, self.initial = count + 1, 1, dict[str, Any]()
        self._layers = [layer(index) for index in range(count)]
        self._norm = Norm("model.norm", width, epsilon)
        self._head = Linear(width, ((head, vocabulary),))

    def weights(self, slot: int) -> Sequence[Weight]:
        if slot == len(self._layers):
            return [self._norm, self._head]
        layer = self._layers[slot]
        norms = [layer.attention_norm, layer.mlp_norm, *(layer.head_norms or ())]
        return [*norms, layer.qkv, layer.out, layer.gate_up, layer.down]

    def attention(self, slot: int) -> Attention | None:
        return self._layers[slot].attention if slot < len(self._layers) else None

    def states(self, slot: int) -> Mapping[str, int]:
        return {}

    def forward(self, ops: Ops[T], slot: int, xs: Sequence[T]) -> Sequence[T]:
        if slot < len(self._layers):
            return [self._layers[slot].forward(ops, xs[0])]
        return ops.linear(ops.norm(ops.pick(xs[0]), self._norm), self._head)


def _rotated_layers(config: Config, count: int) -> list[bool]:
    if config.get("model_type") != "smollm3":
        config.only("no_rope_layers")
        return [True] * count
    interval = config.count("no_rope_layer_interval", 4)
    flags = config.get("no_rope_layers", [(index + 1) % interval for index in range(count)])
    if not isinstance(flags, list) or len(flags) < count:
        raise config.wrong("no_rope_layers", f"a list of {count} flags")
    return [bool(flag) for flag in flags[:count]]  # despite the key's name, 1 means that the layer rotates


def _windows(config: Config, rotated: list[bool]) -> list[int | None]:
    """Each layer's sliding window. Every family says in its own way which layers have one."""
    kind, count = config.get("model_type"), len(rotated)
    if kind == "llama":
        config.only("sliding_window")
    enabled = kind in ("mistral", "smollm3") or config.flag("use_sliding_window")
    unset = config.values.get("sliding_window", None if kind in ("llama", "smollm3") else 4096) is None
    window = config.count("sliding_window", 4096) if enabled and not unset else None
    if kind == "mistral":
        sliding = [True] * count
    elif kind == "smollm3":
        sliding = [config.flag("use_sliding_window") and not rotates for rotates in rotated]
    else:
        sliding = [index >= config.count("max_window_layers", 28, least=0) for index in range(count)]
    if (types := config.get("layer_types")) is not None:
        known = ("full_attention", "sliding_attention") if window else ("full_attention",)
        if not isinstance(types, list) or len(types) != count or any(name not in known for name in types):
            raise config.unsupported("layer_types")
        sliding = [name == "sliding_attention" for name in types]
    return [window if slides else None for slides in sliding]
