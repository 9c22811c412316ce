"""What the decoders of `transformers` have in common: the sizes in their configs, and the names of their tensors."""

from collections.abc import Sequence

from roundhouse.core.errors import ModelError
from roundhouse.models.common.layers import GatedMlp, Mixer, Mlp, PreNormLayer, SelfAttention
from roundhouse.runtime.architecture import Architecture, Head
from roundhouse.runtime.cache import KVCache
from roundhouse.runtime.ops import Attention
from roundhouse.runtime.rope import Rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Embedding, Linear, Norm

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


class DecoderConfig:
    def __init__(self, config: Config, head_dim: int | None = None, rms_norm_eps: float = 1e-6) -> None:
        for key, values in _IMPLEMENTED.items():
            config.only(key, *values)
        self.hidden_size, self.intermediate_size = config.count("hidden_size"), config.count("intermediate_size")
        self.vocab_size, self.num_layers = config.count("vocab_size"), config.count("num_hidden_layers", most=4096)
        self.num_heads = config.count("num_attention_heads")
        self.num_kv_heads = config.count("num_key_value_heads", self.num_heads)
        self.head_dim = config.count("head_dim", head_dim or self.hidden_size // self.num_heads)
        if self.num_heads % self.num_kv_heads or self.head_dim % 2:
            raise ModelError("config.json: num_key_value_heads must divide num_attention_heads, and head_dim be even.")
        self.rms_norm_eps = config.number("rms_norm_eps", rms_norm_eps)

    def norm(self, index: int, name: str, size: int | None = None) -> Norm:
        return Norm(f"model.layers.{index}.{name}", size or self.hidden_size, self.rms_norm_eps)

    def attention(
        self,
        index: int,
        rope: Rope | None,
        window: int | None,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norms: bool = False,
        divisor: float | None = None,
    ) -> SelfAttention:
        prefix = f"model.layers.{index}.self_attn"
        heads = {"q": self.num_heads, "k": self.num_kv_heads, "v": self.num_kv_heads}
        qkv = tuple((f"{prefix}.{name}_proj", count * self.head_dim) for name, count in heads.items())
        query_norm, key_norm = (self.norm(index, f"self_attn.{name}_norm", self.head_dim) for name in "qk")
        return SelfAttention(
            qkv=Linear(self.hidden_size, qkv, qkv_bias, keeps_8_bits=True),
            out=Linear(self.num_heads * self.head_dim, ((f"{prefix}.o_proj", self.hidden_size),), out_bias),
            attention=Attention(self.num_heads, KVCache(index, self.num_kv_heads, self.head_dim, window), divisor),
            rope=rope,
            head_norms=(query_norm, key_norm) if head_norms else None,
        )

    def mlp(self, index: int, *, bias: bool = False) -> GatedMlp:
        prefix, size = f"model.layers.{index}.mlp", self.intermediate_size
        return GatedMlp(
            gate_up=Linear(self.hidden_size, ((f"{prefix}.gate_proj", size), (f"{prefix}.up_proj", size)), bias),
            down=Linear(size, ((f"{prefix}.down_proj", self.hidden_size),), bias),
        )

    def layer(self, index: int, mixer: Mixer, mlp: Mlp) -> PreNormLayer:
        return PreNormLayer(
            self.norm(index, "input_layernorm"), mixer, self.norm(index, "post_attention_layernorm"), mlp
        )


class Decoder(Architecture):
    def __init__(
        self,
        config: DecoderConfig,
        layers: Sequence[PreNormLayer],
        ropes: Sequence[Rope],
        checkpoint: Checkpoint,
        *,
        tied: bool,
        embedding_scale: float = 1,
    ) -> None:
        """The first of the `ropes` sets the context."""
        # A tied model's files may hold the one matrix under either name, or under both.
        table, head = "model.embed_tokens", "lm_head"
        if tied and f"{head}.weight" not in checkpoint:
            head = table
        elif tied and f"{table}.weight" not in checkpoint:
            table = head
        embedding = Embedding(table, config.vocab_size, config.hidden_size, embedding_scale)
        projection = Linear(config.hidden_size, ((head, config.vocab_size),), keeps_8_bits=True)
        norm = Norm("model.norm", config.hidden_size, config.rms_norm_eps)
        super().__init__(embedding, layers, Head(norm, projection), ropes[0].context)
        self.ropes, self.short_context = ropes, ropes[0].short
        self.queries_per_kv_head = config.num_heads // config.num_kv_heads


def sliding_layers(config: Config, usual: list[bool], window: int | None) -> list[int | None]:
    """Each layer's window: as `layer_types` says, if the config has that."""
    if (types := config.get("layer_types")) is not None:
        known = ("full_attention", "sliding_attention") if window else ("full_attention",)
        if not isinstance(types, list) or len(types) != len(usual) or any(name not in known for name in types):
            raise config.unsupported("layer_types")
        usual = [name == "sliding_attention" for name in types]
    return [window if slides else None for slides in usual]
