"""What the transformer families have in common: the layer, the head, and the sizes in their configs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from roundhouse.core.errors import ModelError
from roundhouse.runtime.ops import Attention, Ops, T
from roundhouse.runtime.rope import Rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Embedding, Linear, Norm, Weight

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
}


class Sizes:
    def __init__(self, config: Config, head_dim: int | None = None, epsilon: float = 1e-6) -> None:
        for key, values in _IMPLEMENTED.items():
            config.only(key, *values)
        self.hidden_size, self.intermediate_size, self.vocab_size = map(
            config.count, ("hidden_size", "intermediate_size", "vocab_size")
        )
        self.heads = config.count("num_attention_heads")
        self.num_kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_dim = config.count("head_dim", head_dim or self.hidden_size // self.heads)
        if self.heads % self.num_kv_heads or self.head_dim % 2:
            raise ModelError("config.json: num_key_value_heads must divide num_attention_heads, and head_dim be even.")
        self.epsilon, self.layers = config.number("rms_norm_eps", epsilon), config.count("num_hidden_layers", most=4096)

    def norm(self, name: str, width: int | None = None) -> Norm:
        return Norm(name, width or self.hidden_size, self.epsilon)

    def head_norms(self, index: int) -> tuple[Norm, Norm]:
        query, key = (self.norm(f"model.layers.{index}.self_attn.{name}_norm", self.head_dim) for name in "qk")
        return query, key

    def layer(
        self, index: int, rope: Rope | None, window: int | None, biases: Sequence[bool] = (False,) * 3
    ) -> "Layer":
        """As Llama has it. The biases are those of attention's inputs, of its output, and of the MLP."""
        prefix, width, inner = f"model.layers.{index}", self.hidden_size, self.intermediate_size
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        heads = {"q": self.heads, "k": self.num_kv_heads, "v": self.num_kv_heads}
        qkv = tuple((f"{attention}.{name}_proj", count * self.head_dim) for name, count in heads.items())
        return Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            qkv=Linear(width, qkv, biases[0], keeps_8_bits=True),
            rope=rope,
            attention=Attention(index, self.heads, self.num_kv_heads, self.head_dim, window),
            out=Linear(self.heads * self.head_dim, ((f"{attention}.o_proj", width),), biases[1]),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            gate_up=Linear(width, ((f"{mlp}.gate_proj", inner), (f"{mlp}.up_proj", inner)), biases[2]),
            down=Linear(inner, ((f"{mlp}.down_proj", width),), biases[2]),
        )


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    rope: Rope | None
    attention: Attention
    out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    head_norms: Sequence[Norm] = ()  # of the queries and the keys
    result_norms: Sequence[Norm] = ()  # of what attention and the MLP add
    gelu: bool = False

    def weights(self) -> list[Weight]:
        norms = [self.attention_norm, self.mlp_norm, *self.head_norms, *self.result_norms]
        return [*norms, self.qkv, self.out, self.gate_up, self.down]

    def forward(self, ops: Ops[T], x: T) -> T:
        def project(x: T, linear: Linear, *widths: int) -> Sequence[T]:
            results = ops.linear(x, linear)
            return results if len(results) > 1 else ops.split(results[0], widths)  # Phi stores them as one

        def add(x: T, y: T, linear: Linear, which: int) -> T:
            [y] = ops.linear(y, linear)
            return ops.add(x, ops.norm(y, self.result_norms[which]) if self.result_norms else y)

        cached = self.attention.num_kv_heads * self.attention.head_dim
        query, key, value = project(ops.norm(x, self.attention_norm), self.qkv, self.out.inputs, cached, cached)
        if self.head_norms:
            query, key = ops.norm(query, self.head_norms[0]), ops.norm(key, self.head_norms[1])
        if self.rope:
            query, key = ops.rope(query, self.rope), ops.rope(key, self.rope)
        x = add(x, ops.attend(query, key, value, self.attention), self.out, 0)
        gate, up = project(ops.norm(x, self.mlp_norm), self.gate_up, self.down.inputs, self.down.inputs)
        return add(x, (ops.geglu if self.gelu else ops.swiglu)(gate, up), self.down, 1)


class Decoder:
    outgrows_half = False

    def __init__(
        self, sizes: Sizes, layers: Sequence[Layer], rope: Rope, checkpoint: Checkpoint, tied: bool, scale: float = 1
    ) -> None:
        # A tied model's files may hold the one matrix under either name, or under both.
        table, head = "model.embed_tokens", "lm_head"
        if tied and f"{head}.weight" not in checkpoint:
            head = table
        elif tied and f"{table}.weight" not in checkpoint:
            table = head
        self.embedding = Embedding(table, sizes.vocab_size, sizes.hidden_size, scale)
        self.context, self.short, self.ropes = rope.context, rope.short, {each.rope for each in layers if each.rope}
        self.slots, self.carried, self.initial = len(layers) + 1, 1, dict[str, Any]()
        self._layers, self._norm = layers, sizes.norm("model.norm")
        self._head = Linear(sizes.hidden_size, ((head, sizes.vocab_size),), keeps_8_bits=True)

    @staticmethod
    def plain_name(name: str) -> str:
        return name

    def weights(self, slot: int) -> Sequence[Weight]:
        return self._layers[slot].weights() if slot < len(self._layers) else [self._norm, self._head]

    def attention(self, slot: int) -> Attention | None:
        return self._layers[slot].attention if slot < len(self._layers) else None

    def states(self, slot: int) -> Mapping[str, int]:
        return {}

    def forward(self, ops: Ops[T], slot: int, xs: Sequence[T]) -> Sequence[T]:
        if slot < len(self._layers):
            return [self._layers[slot].forward(ops, xs[0])]
        return ops.linear(ops.norm(ops.pick(xs[0]), self._norm), self._head)


def sliding_layers(config: Config, usual: list[bool], window: int | None) -> list[int | None]:
    """Each layer's window: as `layer_types` says, if the config has that."""
    if (types := config.get("layer_types")) is not None:
        known = ("full_attention", "sliding_attention") if window else ("full_attention",)
        if not isinstance(types, list) or len(types) != len(usual) or any(name not in known for name in types):
            raise config.unsupported("layer_types")
        usual = [name == "sliding_attention" for name in types]
    return [window if slides else None for slides in usual]
