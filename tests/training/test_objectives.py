"""The losses and their slopes, against PyTorch's."""

import numpy as np
import pytest
import torch

from roundhouse.generation.inputs.training_labels import Segment
from roundhouse.training.text.objectives import cross_entropy, dpo
from roundhouse.training.text.packing import packs, units_of


@pytest.mark.parametrize("limit", [1, 1000])
def test_dpo_is_the_papers_loss_however_its_pairs_are_packed(limit):
    """Each token is its own number, so it finds its log-probability. One margin would overflow a plain sigmoid."""
    answers = {
        (pair, sign): range(20 * pair + 5 + 5 * sign, 20 * pair + 9 + 4 * sign + pair)
        for pair in range(3)
        for sign in (1, -1)
    }
    segments = [
        Segment([98, 99, *tokens], list(range(2, 2 + len(tokens))), weights=[sign] * len(tokens), pair=pair)
        for (pair, sign), tokens in answers.items()
    ]
    values, reference = torch.tensor(-np.random.default_rng(0).random(100), requires_grad=True), {0: 1, 1: -2, 2: 9000}
    gains = [values[answers[pair, 1]].sum() - values[answers[pair, -1]].sum() - reference[pair] for pair in range(3)]
    (expected := -torch.nn.functional.logsigmoid(0.3 * torch.stack(gains)).mean()).backward()
    loss, slopes = 0, np.zeros(100)
    for pack in packs(units_of(segments), limit):
        share, slopes[pack.targets] = dpo(0.3, reference, 3, pack, values.detach().numpy()[pack.targets])
        loss += share
    assert loss == pytest.approx(expected.item())
    np.testing.assert_allclose(slopes, values.grad, atol=1e-12)


def test_an_anchored_answer_is_held_where_it_was_and_others_are_made_likelier():
    anchors = [-0.5, -2.0, -1.0]
    segments = [Segment([9, 0, 1], [1, 2], weights=[1, 3]), Segment([9, 2, 3, 4], [1, 2, 3], anchors=anchors)]
    values = torch.tensor([-0.7, -4.0, -0.5, -0.1, -6.0], dtype=torch.float64, requires_grad=True)
    ratios = (values[2:] - torch.tensor(anchors)).exp()
    (expected := ((ratios - ratios.log() - 1).sum() - values[0] - 3 * values[1]) / 5).backward()
    [pack] = packs(units_of(segments), 100)
    loss, slopes = cross_entropy(5, pack, values.detach().numpy())
    assert loss == pytest.approx(expected.item()) and list(np.sign(slopes)) == [-1, -1, 0, 1, -1]
    np.testing.assert_allclose(slopes, values.grad, atol=1e-12)
