"""A toy family whose layers go: full attention, a recurrence, windowed attention, a recurrence."""

from dataclasses import dataclass

import torch
from safetensors.torch import save_file

from roundhouse.models.common.decoder import Decoder, DecoderConfig
from roundhouse.models.common.rope_config import read_rope
from roundhouse.models.registry import ARCHITECTURES
from roundhouse.runtime.cache import RecurrentState
from roundhouse.runtime.ops import Recurrence
from roundhouse.weights.parameters import Linear, Vector
from tests.checkpoints import edit, make_model, on_int8_grid, reference

SIZE, WINDOW = 96, 21


@dataclass(frozen=True)
class Averaging:
    """A mixer: RWKV 4's running average, of each token added to the one before it."""

    kv: Linear
    recurrence: Recurrence

    @property
    def cache(self):
        return RecurrentState({self.recurrence.name: self.recurrence.size, f"{self.recurrence.name}.last": SIZE})

    def weights(self):
        return [self.kv, self.recurrence.settings]

    def forward(self, ops, x):
        key, value = ops.linear(ops.add(x, ops.shift(x, f"{self.recurrence.name}.last")), self.kv)
        return ops.recur(self.recurrence, key, value)


def read(config, checkpoint):
    sizes = DecoderConfig(config)
    rope = read_rope(config, sizes.head_dim, config.count("max_position_embeddings"), 10_000)

    def mixer(index):
        if index % 2 == 0:
            return sizes.attention(index, rope, WINDOW if index else None, qkv_bias=True)
        name = f"model.layers.{index}.self_attn"
        kv = Linear(SIZE, ((f"{name}.key", SIZE), (f"{name}.value", SIZE)))
        return Averaging(kv, Recurrence(name, 4, 3, SIZE // 3, Vector(f"{name}.settings", 2 * SIZE)))

    layers = [sizes.layer(index, mixer(index), sizes.mlp(index)) for index in range(sizes.num_layers)]
    return Decoder(sizes, layers, [rope], checkpoint)


class Reference(torch.nn.Module):
    """The same mixer as a softmax over all earlier tokens, with no state."""

    def __init__(self):
        super().__init__()
        self.key, self.value = (torch.nn.Linear(SIZE, SIZE, bias=False) for _ in range(2))
        for each in (self.key, self.value):
            each.weight.data = on_int8_grid(torch.randn(SIZE, SIZE) * 0.1, 1 / 256)
        self.settings = torch.nn.Parameter(torch.cat([-torch.rand(SIZE), torch.randn(SIZE)]))

    def forward(self, hidden_states, **_):
        x = hidden_states[0] + torch.nn.functional.pad(hidden_states[0], (0, 0, 1, -1))
        (decay, bonus), age = self.settings.chunk(2), (torch.arange(len(x))[:, None] - torch.arange(len(x)))[..., None]
        scores = (self.key(x) + torch.where(age == 0, bonus, (age - 1) * decay)).masked_fill(age < 0, -torch.inf)
        return (scores.softmax(1) * self.value(x)).sum(1)[None], None


def hybrid_reference(folder):
    windows = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2}
    model = reference(make_model(folder, "qwen2", num_hidden_layers=4, **windows))
    for layer in model.model.layers[1::2]:
        layer.self_attn = Reference()
    return model


def make_hybrid(folder, monkeypatch, model=None):
    monkeypatch.setitem(ARCHITECTURES, "toy", read)
    tensors = (model or hybrid_reference(folder)).state_dict()
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    edit(folder / "config.json", model_type="toy")
    return folder
