"""The `cpu` back end's backward pass, against PyTorch's autograd through `transformers` and PEFT."""

import numpy as np
import pytest
import torch

from tests.checkpoints import GEMMA, LONGROPE, make_model
from tests.families import FAMILIES
from tests.gradients import PACK, SLOPES, adapted, cosine, expected, gradient, log_probabilities, opened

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
    """With weights of the size that real ones have. The larger ones of the other tests magnify any rounding.

    A random router has near ties, which rounding turns. Gemma 4 normalises its experts' sum, so that would decide the
    cosine: there, every token takes every expert.
    """
    settings = KINDS[name][1] | ({"top_k_experts": 6} if name == "gemma4-moe" else {})
    folder = make_model(tmp_path, KINDS[name][0], gain=0.25, **settings)
    own, exact = (gradient(*opened(folder, cache, each))[1] for each in ("cpu fp32i8", "cpu fp32"))
    assert cosine(own, exact) > 0.99
    assert gradient(*opened(folder, cache, "cpu fp32i8", recomputed=9, threads=2))[1].tobytes() == own.tobytes()


def test_a_real_models_gradient_in_8_bits(small, cache):
    backprop, adapter = opened(small, cache, "cpu fp32i8")
    assert cosine(gradient(backprop, adapter)[1], expected(small, adapter)[1]) > 0.99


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
