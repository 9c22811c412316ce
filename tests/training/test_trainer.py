import re

import pytest
import torch

from roundhouse.generation.inputs.training_labels import Segment
from roundhouse.training.text.packing import packs
from roundhouse.training.text.torch_trainer.model import load_model, log_probabilities
from tests.checkpoints import files_of, logits_of, make_model, open_runner, some_tokens
from tests.families import FAMILIES, make_mxfp4

STEM = some_tokens(20)
BATCH = [Segment(STEM + some_tokens(size, size), [3, 20, 19 + size]) for size in (2, 9, 30, 5)]
UNITS = [[each] for each in BATCH]
JOB = {"load_in_4bit": False, "gradient_checkpointing": False, "seed": 0, "rank": 4, "alpha": 8, "base": "base"}
KINDS = [
    ("llama", {}),
    ("mistral", {"sliding_window": 7}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    ("gemma3_text", {"head_dim": 16, "sliding_window": 7, "sliding_window_pattern": 2}),
    ("phi3", {"sliding_window": 7}),
    *(FAMILIES[name] for name in ("granite-moe", "granite4", "qwen3-moe", "qwen3-next", "qwen3.5", "lfm2")),
    *(FAMILIES[name] for name in ("gemma2", "gemma4", "gemma4-moe", "gpt-oss", "ministral3")),
]


def summed_loss(model, pack, dtype):
    return -log_probabilities(model, pack, dtype).sum()


def assert_served_as_trained(model, base, cache):
    for name, parameter in model.named_parameters():
        assert not (parameter.requires_grad and re.search(r"\.(experts|router|gate)\.", name))
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(base / "adapter", save_embedding_layers=False)
    runner, tokens = open_runner(base, cache), BATCH[2].tokens
    logits = logits_of(runner, tokens, adapter=runner.attach(*files_of(base / "adapter", cache))[0])
    served = torch.nn.functional.cross_entropy(torch.from_numpy(logits[:-1]), torch.tensor(tokens[1:]), reduction="sum")
    loss = summed_loss(model, next(packs([[Segment(tokens, list(range(1, len(tokens))))]], 512)), torch.float32)
    assert loss.item() == pytest.approx(served.item(), rel=1e-4)


def gradient(model):
    flat = torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])
    model.zero_grad()
    return flat


@pytest.mark.parametrize(("kind", "settings"), KINDS)
@pytest.mark.parametrize(("limit", "recompute"), [(1000, False), (35, True)])
def test_packs_give_the_loss_and_gradient_of_each_example_alone(kind, settings, limit, recompute, tmp_path, cache):
    job = JOB | {"model_dir": make_model(tmp_path, kind, **settings), "gradient_checkpointing": recompute}
    model, expected = load_model(job, torch.device("cpu"), torch.float32), 0
    for each in BATCH:
        labels = [token if index in each.labels else -100 for index, token in enumerate(each.tokens)]
        expected += model(torch.tensor([each.tokens]), labels=torch.tensor([labels])).loss * len(each.labels)
    expected.backward()
    reference = gradient(model)
    loss = sum(summed_loss(model, pack, torch.float32) for pack in packs(UNITS, limit))
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (gradient(model) - reference).norm() < 1e-3 * reference.norm()
    if not recompute:
        assert_served_as_trained(model, tmp_path, cache)


def test_a_base_in_mxfp4_is_trained_as_it_is_served(tmp_path, cache):
    model = load_model(JOB | {"model_dir": make_mxfp4(tmp_path)}, torch.device("cpu"), torch.float32)
    assert_served_as_trained(model, tmp_path, cache)


def test_a_common_start_is_computed_once():
    [pack] = packs(UNITS, 1000)
    assert len(pack.tokens) == 20 + 1 + 8 + 29 + 4


@pytest.mark.parametrize(("dtype", "four_bits"), [(torch.bfloat16, False), (torch.float32, True)])
def test_narrow_bases_train_too(dtype, four_bits, tmp_path):
    job = JOB | {"model_dir": make_model(tmp_path, hidden_size=192, intermediate_size=256), "load_in_4bit": four_bits}
    model = load_model(job, torch.device("cpu"), dtype)
    assert four_bits == any(each.dtype == torch.uint8 for each in model.parameters())
    optimizer, losses = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 3e-3), []
    for _ in range(15):
        losses.append(sum(summed_loss(model, pack, dtype) for pack in packs(UNITS, 1000)))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2
