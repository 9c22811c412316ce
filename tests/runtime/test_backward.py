"""The `cpu` back end's backward pass, against PyTorch's autograd through `transformers` and PEFT."""

import numpy as np
import peft
import pytest
import torch

from roundhouse.core.strategy import parse
from roundhouse.generation.inputs.training_labels import Segment
from roundhouse.models.registry import load_architecture
from roundhouse.runtime.cpu.training.backprop import Backprop
from roundhouse.runtime.cpu.training.trained_adapter import TrainedAdapter, trainable
from roundhouse.runtime.stage import StagePlan
from roundhouse.training.text.packing import packs
from roundhouse.weights.packed_weights import PackedWeights
from tests.checkpoints import GEMMA, LONGROPE, host_for, make_model, reference, some_tokens
from tests.families import FAMILIES

STEM = some_tokens(27)
BATCH = [Segment(STEM + some_tokens(size, size), [3, 27, *range(28, 27 + size)]) for size in (1, 9, 70, 35)]
[PACK] = packs([[each] for each in BATCH], 1000)
SLOPES = np.random.default_rng(0).normal(size=len(PACK.rows))
HYBRIDS = ("qwen3-next", "qwen3.5", "lfm")
KINDS = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "dtype": torch.float16}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "gemma3": ("gemma3_text", GEMMA),
    "phi3": ("phi3", LONGROPE | {"original_max_position_embeddings": 24}),
    **{name: each for name, each in FAMILIES.items() if not name.startswith(HYBRIDS)},
}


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


@pytest.mark.parametrize("name", KINDS)
def test_gradients_are_autograds_and_the_same_bits_however_they_are_computed(name, tmp_path, cache):
    folder = make_model(tmp_path, KINDS[name][0], **KINDS[name][1])
    backprop, adapter = opened(folder, cache)
    (found, own), (wanted, theirs) = gradient(backprop, adapter), expected(folder, adapter)
    np.testing.assert_allclose(found, wanted, atol=1e-3)
    assert np.linalg.norm(own - theirs) < 1e-4 * np.linalg.norm(theirs)
    assert gradient(*opened(folder, cache, recomputed=2, threads=3))[1].tobytes() == own.tobytes()


@pytest.mark.parametrize("name", KINDS)
def test_gradients_in_8_bits(name, tmp_path, cache):
    """With weights of the size that real ones have. The larger ones of the other tests magnify any rounding."""
    folder = make_model(tmp_path, KINDS[name][0], gain=0.25, **KINDS[name][1])
    own, exact = (gradient(*opened(folder, cache, each))[1] for each in ("cpu fp32i8", "cpu fp32"))
    print("COS", name, cosine(own, exact))
    assert cosine(own, exact) > 0.99
    assert gradient(*opened(folder, cache, "cpu fp32i8", recomputed=9, threads=2))[1].tobytes() == own.tobytes()


def test_a_real_models_gradient_in_8_bits(small, cache):
    backprop, adapter = opened(small, cache, "cpu fp32i8")
    print("COS real", found := cosine(gradient(backprop, adapter)[1], expected(small, adapter)[1]))
    assert found > 0.99


def test_steps_are_those_of_adamw(tiny, cache):
    backprop, adapter = opened(tiny, cache)
    model, parameters = adapted(tiny, adapter)
    optimizer = torch.optim.AdamW(parameters, 1e-3, weight_decay=0)
    for step, size in enumerate((1, 1e-4, 1), 1):  # the second is too short to be clipped
        backprop.forward(PACK)
        backprop.backward(size * SLOPES)
        log_probabilities(model).backward(torch.tensor(size * SLOPES))
        length = torch.nn.utils.clip_grad_norm_(parameters, 1)
        assert adapter.step(step, 1e-3, 2) == pytest.approx(length.item(), rel=1e-3)
        optimizer.step()
        optimizer.zero_grad()
    np.testing.assert_allclose(backprop.forward(PACK), log_probabilities(model).detach(), atol=2e-3)
