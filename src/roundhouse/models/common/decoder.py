"""What the decoders of `transformers` have in common: the sizes in their configs, and the names of their tensors."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np

from roundhouse.core.errors import ModelError
from roundhouse.models.common.layers import GatedMlp, Mixer, MixtureOfExperts, Mlp, PreNormLayer, SelfAttention
from roundhouse.runtime.architecture import Architecture, Head, Layer
from roundhouse.runtime.cache import KVCache
from roundhouse.runtime.ops import Attention, Convolution, Routing
from roundhouse.runtime.rope import Rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Embedding, Linear, Norm, Vector

# Configs also carry notes from training and export tools, so unknown keys cannot all be refused.
# These are the ones known to change the computation, with the values that leave it as it is written here.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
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
    "clip_qkv": (),
}


class DecoderConfig:
    def __init__(self, config: Config) -> None:
        for key, values in _IMPLEMENTED.items():
            config.only(key, *values)
        self.config, self.hidden_size = config, config.count("hidden_size")
        self.vocab_size, self.num_layers = config.count("vocab_size"), config.count("num_hidden_layers", most=4096)
        self.num_heads = config.count("num_attention_heads")
        self.num_kv_heads = config.count("num_key_value_heads", self.num_heads)
        self.head_dim = config.count("head_dim", self.hidden_size // self.num_heads)
        if self.num_heads % self.num_kv_heads or self.head_dim % 2:
            raise ModelError("config.json: num_key_value_heads must divide num_attention_heads, and head_dim be even.")
        self.rms_norm_eps = config.number("rms_norm_eps", 1e-6)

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
        **settings: Any,
    ) -> SelfAttention:
        """The `settings` are those of `Attention`."""
        prefix = f"model.layers.{index}.self_attn"
        heads = {"q": self.num_heads, "k": self.num_kv_heads, "v": self.num_kv_heads}
        qkv = tuple((f"{prefix}.{name}_proj", count * self.head_dim) for name, count in heads.items())
        query_norm, key_norm = (self.norm(index, f"self_attn.{name}_norm", self.head_dim) for name in "qk")
        return SelfAttention(
            qkv=Linear(self.hidden_size, qkv, qkv_bias, keeps_6_bits=True),
            out=Linear(self.num_heads * self.head_dim, ((f"{prefix}.o_proj", self.hidden_size),), out_bias),
            attention=Attention(self.num_heads, KVCache(index, self.num_kv_heads, self.head_dim, window), **settings),
            rope=rope,
            head_norms=(query_norm, key_norm) if head_norms else None,
        )

    def sinks(self, index: int) -> Vector:
        return Vector(f"model.layers.{index}.self_attn.sinks", self.num_heads)

    def mlp(self, index: int, name: str = "mlp", size: int = 0, *, bias: bool = False, experts: int = 0) -> GatedMlp:
        prefix, size = f"model.layers.{index}.{name}", size or self.config.count("intermediate_size")
        gate_up = ((f"{prefix}.gate_proj", size), (f"{prefix}.up_proj", size))
        # Of an MLP, 4 bits cost most in `down`, and most of all in the first and last layers.
        wide = min(index, self.num_layers - 1 - index) < self.num_layers // 8 or index % 7 in (0, 3)
        return GatedMlp(
            gate_up=Linear(self.hidden_size, gate_up, bias, experts=experts),
            down=Linear(size, ((f"{prefix}.down_proj", self.hidden_size),), bias, keeps_6_bits=wide, experts=experts),
        )

    def mixture(
        self, index: int, router: str, size: int, name: str = "mlp.experts", *, bias: bool = False, **routing: Any
    ) -> MixtureOfExperts:
        """The `routing` is that of `Routing`."""
        config = self.config
        count = config.count("num_local_experts" if config.get("num_local_experts") else "num_experts", most=4096)
        top_k = config.count("top_k_experts" if config.get("top_k_experts") else "num_experts_per_tok", most=count)
        return MixtureOfExperts(
            Linear(self.hidden_size, ((f"model.layers.{index}.{router}", count),), bias, exact=True),
            Routing(top_k, **routing),
            self.mlp(index, f"{name}.{{}}", size, bias=bias, experts=count),
        )

    def is_sparse(self, index: int) -> bool:
        """As Qwen's configs say which layers have experts."""
        dense, step = self.config.counts("mlp_only_layers", least=0), self.config.count("decoder_sparse_step", 1)
        return index not in dense and (index + 1) % step == 0

    def layer(self, index: int, mixer: Mixer, mlp: Mlp) -> PreNormLayer:
        return PreNormLayer(
            self.norm(index, "input_layernorm"), mixer, self.norm(index, "post_attention_layernorm"), mlp
        )

    def layer_types(self, usual: Sequence[str], *known: str) -> Sequence[str]:
        types = self.config.get("layer_types", list(usual))
        if not isinstance(types, list) or len(types) != self.num_layers or any(each not in known for each in types):
            raise self.config.changed(layer_types=types).unsupported("layer_types")
        return types

    def windows(self, slides: Callable[[int], object], window: int | None) -> list[int | None]:
        """Each layer's: as `layer_types` says, if the config has that."""
        known = ["full_attention", *["sliding_attention"] * bool(window)]
        types = self.layer_types([known[-1 if slides(index) else 0] for index in range(self.num_layers)], *known)
        return [window if each == "sliding_attention" else None for each in types]


class Decoder(Architecture):
    spellings: ClassVar[Mapping[str, str]] = {}  # patterns in the names of its files' tensors, and what they become

    def __init__(
        self,
        config: DecoderConfig,
        layers: Sequence[Layer],
        ropes: Sequence[Rope],
        checkpoint: Checkpoint,
        *,
        embedding_scale: float = 1,
        **head_settings: Any,
    ) -> None:
        """The first of the `ropes` sets the context."""
        checkpoint.rename(self.tensor_name)
        # A tied model's files may hold the one matrix under either name, or under both.
        table, head, tied = "model.embed_tokens", "lm_head", config.config.flag("tie_word_embeddings")
        if tied and f"{head}.weight" not in checkpoint:
            head = table
        elif tied and f"{table}.weight" not in checkpoint:
            table = head
        embedding = Embedding(table, config.vocab_size, config.hidden_size, embedding_scale)
        projection = Linear(config.hidden_size, ((head, config.vocab_size),), keeps_6_bits=True)
        norm = Norm("model.norm", config.hidden_size, config.rms_norm_eps)
        super().__init__(embedding, layers, Head(norm, projection, **head_settings), ropes[0].context)
        self.ropes, self.short_context = {*ropes, *(each.without_growth for each in ropes)}, ropes[0].short
        self.queries_per_kv_head = config.num_heads // config.num_kv_heads
        stacks = [each for each in self.weights() if isinstance(each, Linear) and each.experts]
        for linear in stacks:
            checkpoint.unstack(linear)
        if stacks:
            chosen = config.config.get("top_k_experts") or config.config.get("num_experts_per_tok")
            self.experts = stacks[0].experts, chosen
        self.has_triton_kernels = not (stacks or self.is_recurrent)

    def tensor_name(self, name: str) -> str:
        name = without_wrapper(name)
        for pattern, replacement in self.spellings.items():
            name = re.sub(pattern, replacement, name)
        return name

    def add_one_to_norms(self, checkpoint: Checkpoint, but: tuple[str, ...] = ()) -> None:
        """For a family that stores them as differences from 1, `but` for those whose names end so."""
        for weight in () if checkpoint.gguf else self.weights():  # whose converter has added it
            if isinstance(weight, Norm) and not weight.name.endswith(but):
                name, shape = next(weight.tensors())
                checkpoint.derive(name, shape, {name: shape}, lambda stored: stored + 1)


def without_wrapper(name: str) -> str:
    """Each version of `transformers` saves the language model of one that can see under a prefix of its own."""
    return name.replace("language_model.", "", 1).replace("text_model.", "", 1)


def read_convolution(
    checkpoint: Checkpoint, name: str, widths: Sequence[int], taps: int, *, bias: bool = False
) -> list[Convolution]:
    """One for each stretch of a stored one's channels."""
    total = sum(widths)
    sources = {f"{name}.weight": (total, 1, taps), **({f"{name}.bias": (total,)} if bias else {})}
    checkpoint.derive(
        name, (taps + 1, total), sources, lambda kernel, bias=(0,) * total: np.vstack([kernel[:, 0].T, bias])
    )
    whole, convolutions = checkpoint.take(name), []
    for stop, width in zip(accumulate(widths), widths, strict=True):
        kernel, columns = Vector(f"{name}.{stop}", (taps + 1) * width), slice(stop - width, stop)
        checkpoint.define(kernel.name, (kernel.size,), partial(lambda columns: whole()[:, columns].ravel(), columns))
        convolutions.append(Convolution(kernel, width))
    return convolutions
