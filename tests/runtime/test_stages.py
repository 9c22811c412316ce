"""What every back end, and every mix of them, must do."""

import numpy as np
import pytest

from roundhouse.core.errors import ModelError
from roundhouse.runtime.batch import INITIAL, Chunk
from tests.checkpoints import (
    INT8_ERROR,
    logits_of,
    open_runner,
    picture_error,
    reference,
    reference_logits,
    some_tokens,
)
from tests.hybrid import hybrid_reference, make_hybrid

STRATEGIES = {
    "cpu fp32": 2e-5,
    "cpu fp32i8": INT8_ERROR,
    "torch-cpu fp32i8 *1+": 0.005,
    "torch-cpu fp32": 2e-5,
    "cpu bf16": 0.08,
    "cpu fp32 *1 -> torch-cpu fp32": 2e-5,
    "torch-cpu fp32 *2 -> cpu fp32": 2e-5,
    "cpu fp32 *1 -> torch-cpu fp32 -> cpu fp32i8 *1": 0.02,
}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_mixed_batch_on_scattered_blocks(strategy, tiny, cache):
    runner, model = open_runner(tiny, cache, strategy), reference(tiny)
    long, short = some_tokens(70, 1), some_tokens(20, 2)
    assert len(runner.forward([Chunk(long[:40], 0, [9, 2, 7], 0), Chunk(short[:19], 0, [4, 0], 0)])) == 0
    logits = runner.forward([Chunk(short[19:], 19, [4, 0], 1), Chunk(long[40:], 40, [9, 2, 7, 1, 300], 5)])
    expected = np.vstack([reference_logits(model, short)[-1:], reference_logits(model, long)[-5:]])
    assert np.linalg.norm(logits - expected) / np.linalg.norm(expected) < STRATEGIES[strategy]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_block_can_be_shared_in_the_step_that_fills_it(strategy, tiny, cache):
    runner, tokens = open_runner(tiny, cache, strategy), some_tokens(40)
    expected = logits_of(runner, tokens)[-1]
    logits = runner.forward([Chunk(tokens[:32], 0, [5, 6], 0), Chunk(tokens[32:], 32, [5, 6, 7], 1)])[0]
    assert np.linalg.norm(logits - expected) / np.linalg.norm(expected) < STRATEGIES[strategy]


@pytest.mark.parametrize(("strategy", "named"), [("cuda:99 fp16", "cuda:99"), ("dml fp16", "DirectML")])
def test_a_strategy_that_cannot_run_says_why(strategy, named, tiny, cache):
    with pytest.raises(ModelError, match=named):
        open_runner(tiny, cache, strategy)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_sequence_holds_blocks_and_a_state_at_once(strategy, tmp_path, cache, monkeypatch):
    """Its last layer is recurrent, so a chunk that wants no logits must still run to the end."""
    model, tokens = hybrid_reference(tmp_path), some_tokens(70)
    runner = open_runner(make_hybrid(tmp_path, monkeypatch, model), cache, strategy)
    runner.forward([Chunk(tokens[:60], 0, [3, 1, 4, 5], 0, window_blocks=[9, 2, 6, 7], state=1, state_source=INITIAL)])
    rest = Chunk(tokens[60:], 60, [3, 1, 4, 5, 0], 10, window_blocks=[-1, -1, 6, 7, 2], state=2, state_source=1)
    assert error(runner.forward([rest]), reference_logits(model, tokens)[60:]) < STRATEGIES[strategy]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_embeddings_and_a_mask_go_in_and_hidden_states_come_out(strategy, tiny, cache):
    assert picture_error(open_runner(tiny, cache, strategy), reference(tiny)) < STRATEGIES[strategy]
