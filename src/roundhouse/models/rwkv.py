"""RWKV 4, 5, 6 and 7. The version and all sizes come from the weights, since a `.pth` file has no config."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

import numpy as np

from roundhouse.core.errors import ModelError
from roundhouse.models import rwkv_tensor_names
from roundhouse.runtime.architecture import Architecture, ChatDefaults, Floats, Head, States
from roundhouse.runtime.cache import RecurrentState
from roundhouse.runtime.ops import Activation, Ops, Recurrence, T
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Embedding, LayerNorm, Linear, Vector, Weight

_CONTEXT = 2**17  # a state has no limit of its own, but a request must
_LANES = 16  # to which the small matrices' ranks are padded


# As RWKV's models are trained: a blank line ends a turn, so within one it becomes a single line break.
_TEMPLATE = (
    "{% for message in messages %}{{ NAMES[message.role] }}: "
    "{{ message.content.strip().replace('\\r\\n', '\\n').split('\\n') | select | join('\\n') "
    "if message.role != 'assistant' else message.content.strip() }}{{ '\\n\\n' }}{% endfor %}"
    "{{ NAMES.assistant ~ ':' if add_generation_prompt }}"
)


class Rwkv(Architecture):
    stays_in_float32 = True  # its sums outgrow float16

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        checkpoint.rename(rwkv_tensor_names.official)
        if (
            "emb.weight" not in checkpoint
            or "blocks.0.att.key.weight" not in checkpoint
            or len(checkpoint.shape("emb.weight")) != 2
        ):
            raise ModelError("The weights are not RWKV's: they lack emb.weight or blocks.0.att.key.weight.")
        config.only("quantization_config")
        self._version = version = _version(checkpoint)
        embedding = Embedding("emb", *checkpoint.shape("emb.weight"))
        size, vocab_size = embedding.hidden_size, embedding.num_embeddings
        count = 1 + max(int(match[1]) for name in checkpoint if (match := re.match(r"blocks\.(\d{1,3})\.", name)))
        epsilon = config.number("layer_norm_epsilon" if "norm_eps" not in config.values else "norm_eps", 1e-5)
        self._layers = [_Layer(checkpoint, version, index, size, epsilon) for index in range(count)]
        head = Head(LayerNorm("ln_out", size, epsilon), Linear(size, (("head", vocab_size),), keeps_6_bits=True))
        super().__init__(embedding, self._layers, head, _CONTEXT)
        self.has_triton_kernels = version != 4
        self.initial_states, self.state_vector = self.tuned_states(checkpoint), self._state_vector()
        if version == 4:  # the running maximum of the keys
            start = np.array([0, 0, -1e30], np.float32)
            self.initial_states = {
                each.recurrence.name: np.repeat(start, each.recurrence.width) for each in self._layers
            }
        names = rwkv_tensor_names.speakers(vocab_size)
        template, turn_starts = f"{{% set NAMES = {names} %}}{_TEMPLATE}", [f"\n\n{name}:" for name in names.values()]
        self.chat_defaults = ChatDefaults("rwkv", template, [0], turn_starts)
        self.details = {"rwkv": version, "speakers": names}
        # The first layer has no earlier value to mix in.
        checkpoint.forget({f"blocks.0.att.v{each}{ending}" for each in "012" for ending in ("", ".weight")})

    def carried(self, layer: int) -> list[int]:
        return [self.embedding.hidden_size] * (2 if self._version == 7 else 1)

    def tensor_name(self, name: str) -> str:
        return rwkv_tensor_names.official(name)

    def tuned_states(self, tensors: Checkpoint) -> States:
        """Initial states, by name. A file holds each head's as values by keys, and a back end the other way round."""
        states = {}
        for layer in self._layers:
            name, each = f"{layer.prefix}.att.time_state", layer.recurrence
            if name in tensors:
                if self._version == 4 or tensors.shape(name) != (each.num_heads, each.head_dim, each.head_dim):
                    raise ModelError(f"The state is for another model: {name} has the shape {tensors.shape(name)}.")
                states[each.name] = tensors.read(name).transpose(0, 2, 1).reshape(-1)
                tensors.forget([name])
        if states and len(states) != len(self._layers):
            raise ModelError(f"The state is for another model: it has {len(states)} layers of {len(self._layers)}.")
        return states

    def _state_vector(self) -> tuple[str, Callable[[Floats], Floats]]:
        """The part of the state that RWKV-Runner gives as a text's vector: the rwkv package's `state[-11]`."""
        if self._version == 4:
            return f"{self._layers[max(-3, -len(self._layers))].prefix}.ffn", lambda state: state
        each = self._layers[max(-4, -len(self._layers))].recurrence
        axes = (0, 2, 1) if self._version == 7 else (0, 1, 2)
        return each.name, lambda state: state.reshape(each.num_heads, each.head_dim, -1).transpose(axes).reshape(-1)


def _version(checkpoint: Checkpoint) -> int:
    marks = {7: "r_k", 6: "time_maa_x", 5: "ln_x.weight"}
    version = next((version for version, mark in marks.items() if f"blocks.0.att.{mark}" in checkpoint), 4)
    decay = checkpoint.shape("blocks.0.att.time_decay") if "blocks.0.att.time_decay" in checkpoint else ()
    if version == 5 and ("blocks.0.att.gate.weight" not in checkpoint or len(decay) < 2 or decay[1] == 1):
        raise ModelError("The weights are of RWKV 5.0 or 5.1. Roundhouse runs 4, 5.2, 6 and 7.")
    return version


class _Layer:
    """Its weights are kept by their names within the layer, and brought to the forms that the operations take."""

    def __init__(self, checkpoint: Checkpoint, version: int, index: int, hidden_size: int, epsilon: float) -> None:
        self._checkpoint, self._version, self._first, self._hidden_size = checkpoint, version, index == 0, hidden_size
        self.prefix = f"blocks.{index}"
        self._weights: dict[str, Weight] = {}
        for name in ("ln0", "ln1", "ln2")[index > 0 :]:
            self._weights[name] = LayerNorm(f"{self.prefix}.{name}", hidden_size, epsilon)
        attention_size, heads = self._shape("att.key.weight")[0], 0
        for name in ("receptance", "key", "value", *(["gate"] if version in (5, 6) else [])):
            self._linear(f"att.{name}", hidden_size, attention_size)
        self._linear("att.output", attention_size, hidden_size, outgrows_half=True)
        self._linear("ffn.key", hidden_size, intermediate_size := self._shape("ffn.key.weight")[0])
        self._linear("ffn.value", intermediate_size, hidden_size, outgrows_half=True)
        if version < 7:
            self._linear("ffn.receptance", hidden_size, hidden_size)
        if version < 6:  # these say how much of the token itself to keep, and the later ones how much of the last
            for name in (
                *(f"att.time_mix_{each}" for each in "kvrg"[: version - 1]),
                "ffn.time_mix_k",
                "ffn.time_mix_r",
            ):
                self._vector(name[:4] + name[-1], hidden_size, [name], lambda mix: 1 - mix)
        if version == 4:
            self._vector(
                "settings",
                attention_size,
                ["att.time_decay", "att.time_first"],
                lambda w, u: np.concatenate([-np.exp(w), u]),
            )
            # Its channels are independent, so heads only share out the work.
            heads = attention_size // math.gcd(attention_size, 64)
        elif version < 7:
            heads = self._shape("att.time_faaaa")[0]
            self._vector("settings", attention_size, ["att.time_faaaa", "att.ln_x.weight", "att.ln_x.bias"])
            self._read_five(attention_size) if version == 5 else self._read_six(attention_size)
        else:
            heads = self._shape("att.r_k")[0]
            self._read_seven(attention_size)
        if not heads or attention_size % heads:
            raise ModelError(f"{self.prefix} has {heads} heads, which do not divide its {attention_size} channels.")
        settings = self._weights["settings"]
        assert isinstance(settings, Vector)
        self.recurrence = Recurrence(f"{self.prefix}.wkv", version, heads, attention_size // heads, settings)

        shifted = {f"{self.prefix}.{name}": hidden_size for name in ("att", "ffn")}
        self.cache = RecurrentState(shifted | {self.recurrence.name: self.recurrence.size})

    def weights(self) -> Sequence[Weight]:
        return list(self._weights.values())

    def _read_five(self, attention_size: int) -> None:
        self._vector("decay", attention_size, ["att.time_decay"], lambda w: np.exp(-np.exp(w)))

    def _read_six(self, attention_size: int) -> None:
        for name in ("att.time_maa_x", "ffn.time_maa_k", "ffn.time_maa_r"):
            self._vector(name[:4] + name[-1], self._hidden_size, [name])
        rank = min(self._shape("att.time_maa_w2")[1], self._shape("att.time_maa_w1")[1])
        dtype = self._checkpoint.dtype(f"{self.prefix}.att.time_maa_w2")
        down, up = (self._checkpoint.take(f"{self.prefix}.att.time_maa_w{each}") for each in "12")
        for at, name in enumerate("wkvrg"):
            factors = lambda at=at: down()[:, at * rank : (at + 1) * rank], lambda at=at: up()[at]
            self._low_rank(f"mix.{name}", rank, self._hidden_size, *factors, bias=f"att.time_maa_{name}", dtype=dtype)
        self._factors("w", "att.time_decay_w", attention_size, "att.time_decay")

    def _read_seven(self, attention_size: int) -> None:
        for name in (*(f"att.x_{each}" for each in "rwkvag"), "ffn.x_k"):
            self._vector(name[:4] + name[-1], self._hidden_size, [name])
        for name in "wag" if self._first else "wagv":
            self._factors(name, f"att.{name}", attention_size, None if name == "g" else f"att.{name}0")
        self._vector("settings", attention_size, ["att.r_k", "att.ln_x.weight", "att.ln_x.bias", "att.k_k", "att.k_a"])

    def _shape(self, name: str) -> tuple[int, ...]:
        if f"{self.prefix}.{name}" not in self._checkpoint:
            raise ModelError(f"The weights lack the tensor {self.prefix}.{name}, which RWKV {self._version} has.")
        return (*self._checkpoint.shape(f"{self.prefix}.{name}"), 0, 0)

    def _linear(self, name: str, inputs: int, outputs: int, outgrows_half: bool = False) -> None:
        self._weights[name] = Linear(inputs, ((f"{self.prefix}.{name}", outputs),), outgrows_half=outgrows_half)

    def _flat(self, name: str, width: int) -> Callable[[], Floats]:
        if math.prod(self._shape(name)[:-2]) != width:
            raise ModelError(
                f"The tensor {self.prefix}.{name} has the shape {self._shape(name)[:-2]}, not {width} values."
            )
        read = self._checkpoint.take(f"{self.prefix}.{name}")
        return lambda: read().reshape(-1)

    def _vector(self, key: str, width: int, names: Sequence[str], make: Callable[..., Floats] | None = None) -> None:
        parts, join = [self._flat(name, width) for name in names], make or (lambda *each: np.concatenate(each))
        self._weights[key] = vector = Vector(f"{self.prefix}.{key}.made", width * len(names))
        self._checkpoint.define(vector.name, (vector.size,), lambda: join(*(part() for part in parts)))

    def _factors(self, key: str, stem: str, outputs: int, bias: str | None) -> None:
        turned = f"{self.prefix}.{stem}1.weight" in self._checkpoint
        names = [f"{stem}{each}{'.weight' * turned}" for each in "12"]
        rank, dtype = self._shape(names[0])[not turned], self._checkpoint.dtype(f"{self.prefix}.{names[0]}")
        down, up = (self._checkpoint.take(f"{self.prefix}.{name}") for name in names if self._shape(name))
        self._low_rank(
            key, rank, outputs, *((lambda: down().T, lambda: up().T) if turned else (down, up)), bias=bias, dtype=dtype
        )

    def _low_rank(
        self,
        key: str,
        rank: int,
        outputs: int,
        down: Callable[[], Floats],
        up: Callable[[], Floats],
        *,
        bias: str | None,
        dtype: np.dtype[Any],
    ) -> None:
        """`x @ down`, and then `@ up + bias`. Zeros in `up` cancel whatever the padding of `down` gives."""
        padded, name, define = rank + -rank % _LANES, f"{self.prefix}.{key}.made", self._checkpoint.define
        define(
            f"{name}1.weight",
            (padded, self._hidden_size),
            lambda: np.pad(down().T, ((0, padded - rank), (0, 0))),
            dtype,
        )
        define(f"{name}2.weight", (outputs, padded), lambda: np.pad(up().T, ((0, 0), (0, padded - rank))), dtype)
        if bias:
            define(f"{name}2.bias", (outputs,), self._flat(bias, outputs), dtype)
        self._weights[f"{key}1"] = Linear(self._hidden_size, ((f"{name}1", padded),), exact=True)
        self._weights[f"{key}2"] = Linear(padded, ((f"{name}2", outputs),), bool(bias), exact=True)

    def forward(self, ops: Ops[T], xs: Sequence[T]) -> Sequence[T]:
        """Version 7 also hands on the first layer's values."""
        run = _Run(ops, self._weights)
        x = run.norm(xs[0], "ln0") if self._first else xs[0]
        mixed, handed_on = self._time_mix(run, run.norm(x, "ln1"), xs[1:])
        x = ops.add(x, run.linear(mixed, "att.output"))
        return [ops.add(x, self._channel_mix(run, run.norm(x, "ln2"))), *handed_on]

    def _time_mix(self, run: "_Run[T]", now: T, handed_on: Sequence[T]) -> tuple[T, Sequence[T]]:
        """The mixer."""
        last = run.ops.shift(now, f"{self.prefix}.att")
        if self._version < 7:
            return self._time(run, now, last), ()
        mixed, first_value = self._time_seven(run, now, last, None if self._first else handed_on[0])
        return mixed, [first_value]

    def _channel_mix(self, run: "_Run[T]", now: T) -> T:
        """The MLP, which also sees the token before."""
        ops = run.ops
        last = ops.shift(now, f"{self.prefix}.ffn")
        key = ops.activate(run.linear(run.mix(now, last, "ffn.k"), "ffn.key"), "squared_relu")
        out = run.linear(key, "ffn.value")
        if self._version == 7:
            return out
        return ops.multiply(out, ops.activate(run.linear(run.mix(now, last, "ffn.r"), "ffn.receptance"), "sigmoid"))

    def _time(self, run: "_Run[T]", now: T, last: T) -> T:
        ops, version = run.ops, self._version
        guide = run.mix(now, last, "att.x") if version == 6 else now

        def mixed(name: str) -> T:
            if version < 6:
                return run.mix(now, last, f"att.{name}")
            return ops.mix(now, last, run.low_rank(guide, f"mix.{name}", "tanh"))

        r, k, v = (run.linear(mixed(name[0]), f"att.{name}") for name in ("receptance", "key", "value"))
        if version == 4:
            return ops.multiply(ops.recur(self.recurrence, k, v), ops.activate(r, "sigmoid"))
        w = run.constant("decay") if version == 5 else ops.activate(run.low_rank(mixed("w"), "w", "tanh"), "decay6")
        return ops.swiglu(run.linear(mixed("g"), "att.gate"), ops.recur(self.recurrence, r, k, v, w))

    def _time_seven(self, run: "_Run[T]", now: T, last: T, first_value: T | None) -> tuple[T, T]:
        ops, mixed = run.ops, {name: run.mix(now, last, f"att.{name}") for name in "rwkvag"}
        r, k, v = (run.linear(mixed[name[0]], f"att.{name}") for name in ("receptance", "key", "value"))
        if first_value is not None:
            v = ops.mix(v, first_value, ops.activate(run.low_rank(mixed["v"], "v", None), "sigmoid"))
        w = ops.activate(run.low_rank(mixed["w"], "w", "tanh"), "decay7")
        a = ops.activate(run.low_rank(mixed["a"], "a", None), "sigmoid")
        out = ops.multiply(ops.recur(self.recurrence, r, k, v, w, a), run.low_rank(mixed["g"], "g", "sigmoid"))
        return out, v if first_value is None else first_value


class _Run(Generic[T]):
    """Operations, with a layer's weights by name."""

    def __init__(self, ops: Ops[T], weights: Mapping[str, Any]) -> None:
        self.ops, self._weights = ops, weights

    def norm(self, x: T, name: str) -> T:
        return self.ops.layer_norm(x, self._weights[name])

    def linear(self, x: T, name: str) -> T:
        return self.ops.linear(x, self._weights[name])[0]

    def constant(self, name: str) -> T:
        return self.ops.constant(self._weights[name])

    def mix(self, x: T, y: T, name: str) -> T:
        return self.ops.mix(x, y, self.constant(name))

    def low_rank(self, x: T, name: str, between: Activation | None) -> T:
        inner = self.linear(x, f"{name}1")
        return self.linear(self.ops.activate(inner, between) if between else inner, f"{name}2")
