import json

import pytest

from roundhouse.core.errors import ModelError
from roundhouse.core.requests import Sampling
from roundhouse.generation.inputs.generation_config import GenerationConfig


@pytest.fixture
def defaults(tmp_path):
    def read(**config):
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        return GenerationConfig({"generation_config.json": tmp_path / "generation_config.json"})

    return read


def test_the_model_fills_what_the_request_leaves_open(defaults):
    model = defaults(do_sample=True, temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.1, eos_token_id=[4, 5])
    filled = model.fill(Sampling(top_p=0.5, seed=3), 1)
    assert filled == Sampling(temperature=0.7, top_k=20, top_p=0.5, repetition_penalty=1.1, seed=3)
    assert model.end_tokens == [4, 5]
    assert model.fill(Sampling(), 1).seed != model.fill(Sampling(), 1).seed


def test_a_greedy_model_samples_when_the_request_needs_it(defaults):
    asks = [(Sampling(), 1), (Sampling(), 2), (Sampling(top_p=0.9), 1), (Sampling(temperature=0, seed=1), 2)]
    assert [defaults().fill(*ask).temperature for ask in asks] == [0, 1, 1, 0]


@pytest.mark.parametrize("setting", [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"temperature": "hot"}])
def test_what_is_not_implemented_is_refused(defaults, setting):
    with pytest.raises(ModelError, match=next(iter(setting))):
        defaults(**setting)
