"""One pack's gradient: from the `cpu` back end, and from PyTorch."""

import numpy as np
import peft
import torch

from roundhouse.core.strategy import parse
from roundhouse.generation.inputs.training_labels import Segment
from roundhouse.models.registry import load_architecture
from roundhouse.runtime.cpu.training.backprop import Backprop
from roundhouse.runtime.cpu.training.trained_adapter import TrainedAdapter, trainable
from roundhouse.runtime.stage import StagePlan
from roundhouse.training.text.packing import packs
from roundhouse.weights.packed_weights import PackedWeights
from tests.checkpoints import host_for, reference, some_tokens

STEM = some_tokens(27)
BATCH = [Segment(STEM + some_tokens(size, size), [3, 27, *range(28, 27 + size)]) for size in (1, 9, 70, 35)]
[PACK] = packs([[each] for each in BATCH], 1000)
SLOPES = np.random.default_rng(0).normal(size=len(PACK.rows))


def opened(folder, cache, strategy="cpu fp32", recomputed=0, threads=1):
    host, digests = host_for(folder, cache, threads=lambda: threads)
    model, checkpoint = load_architecture(host.locate(digests), digests)
    plan = StagePlan(model, checkpoint, parse(strategy)[0], range(len(model.layers) + 1), len(PACK.tokens))
    weights, adapter = (
        PackedWeights(checkpoint, plan.weights(), plan.segment.quantization),
        TrainedAdapter(trainable(model), 5, 8),
    )
    weights.open(host)
    backprop = Backprop(plan, weights, adapter, len(PACK.rows), recomputed)
    backprop.open(host)
    rng = np.random.default_rng(0)
    for _, up in adapter.factors.values():
        up.values[:] = rng.normal(0, 0.05, up.values.shape)
    adapter.begin(0, {})
    return backprop, adapter


def gradient(backprop, adapter):
    found = backprop.forward(PACK)
    backprop.backward(SLOPES)
    return found, np.concatenate([each.gradient.ravel() for pair in adapter.factors.values() for each in pair])


def adapted(folder, adapter):
    """And its factors, in the adapter's order."""
    config = peft.LoraConfig(r=5, lora_alpha=8, target_modules=list(adapter.factors))
    model, parameters = peft.get_peft_model(reference(folder), config), []
    for name, (down, up) in adapter.factors.items():
        layer = model.get_base_model().get_submodule(name)
        parameters += [layer.lora_A["default"].weight, layer.lora_B["default"].weight]
        parameters[-2].data, parameters[-1].data = torch.tensor(down.values), torch.tensor(up.values.T)
    return model, parameters


def log_probabilities(model):
    """Of each example by itself."""
    return torch.cat(
        [
            model(torch.tensor([each.tokens]), use_cache=False)
            .logits[0]
            .log_softmax(-1)[[label - 1 for label in each.labels], [each.tokens[label] for label in each.labels]]
            for each in sorted(BATCH, key=lambda each: len(each.tokens))
        ]
    )


def expected(folder, adapter):
    model, parameters = adapted(folder, adapter)
    (found := log_probabilities(model)).backward(torch.tensor(SLOPES))
    gradients = (each.grad.T if index % 2 else each.grad for index, each in enumerate(parameters))
    return found.detach().numpy(), torch.cat([each.flatten() for each in gradients]).numpy()


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)
