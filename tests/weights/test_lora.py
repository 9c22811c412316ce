import shutil

import numpy as np
import peft
import pytest

from roundhouse.core.errors import ModelError
from roundhouse.runtime.batch import Chunk
from tests.checkpoints import (
    edit,
    files_of,
    make_adapter,
    make_model,
    open_runner,
    reference,
    reference_logits,
    some_tokens,
    with_int16_cache,
)

KINDS = [
    {},
    {"r": 16, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    {"r": 40, "layers_to_transform": [1], "target_modules": ["k_proj", "down_proj", "up_proj"]},
    {"rank_pattern": {"o_proj": 2, r"layers\.0\.mlp\.gate_proj": 9}, "alpha_pattern": {"v_proj": 30}},
]


@pytest.fixture(scope="module")
def kinds(tmp_path_factory, tiny):
    return [make_adapter(tmp_path_factory.mktemp("kind"), tiny, seed=seed, **kind) for seed, kind in enumerate(KINDS)]


@pytest.mark.parametrize(
    ("strategy", "tolerance"),
    [("cpu fp32", 2e-5), ("torch-cpu fp32", 2e-5), ("cpu fp32 *1 -> torch-cpu fp32", 2e-5), ("cpu fp32i8", 0.02)],
)
def test_different_adapters_in_one_batch_agree_with_peft(strategy, tolerance, tiny, kinds, cache):
    runner = with_int16_cache(tiny, cache) if strategy == "cpu fp32i8" else open_runner(tiny, cache, strategy)
    tokens = some_tokens(30)
    adapters = [None, *(runner.attach(*files_of(folder, cache))[0] for folder in kinds)]
    models = [reference(tiny), *(peft.PeftModel.from_pretrained(reference(tiny), folder) for folder in kinds)]
    expected = np.stack([reference_logits(model, tokens) for model in models])
    chunks = [Chunk(tokens, 0, [2 * index, 2 * index + 1], 30, adapter) for index, adapter in enumerate(adapters)]
    errors = np.linalg.norm(runner.forward(chunks).reshape(expected.shape) - expected, axis=(1, 2))
    assert (errors / np.linalg.norm(expected[0]) < tolerance).all()
    assert (
        np.linalg.norm(expected[1:] - expected[0], axis=(1, 2)) > 3 * errors[1:]
    ).all()  # or ignoring one would pass


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"bias": "all"}, "bias"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_feature_that_is_not_implemented_is_refused(settings, named, tiny, tmp_path, cache):
    with pytest.raises(ModelError, match=named):
        open_runner(tiny, cache).attach(*files_of(make_adapter(tmp_path, tiny, **settings), cache))


def test_a_feature_from_a_later_peft_is_refused(tiny, adapters, tmp_path, cache):
    edit(
        shutil.copytree(adapters[0], tmp_path / "new") / "adapter_config.json",
        use_something_new=True,
        unsloth_training_method="qlora",
    )
    with pytest.raises(ModelError, match="use_something_new"):
        open_runner(tiny, cache).attach(*files_of(tmp_path / "new", cache))
    edit(tmp_path / "new" / "adapter_config.json", use_something_new=...)  # a trainer's note is no feature
    assert open_runner(tiny, cache).attach(*files_of(tmp_path / "new", cache))


@pytest.mark.parametrize("settings", [{"intermediate_size": 64}, {"num_hidden_layers": 4}])
def test_an_adapter_of_another_shape_is_refused(settings, tiny, tmp_path, cache):
    adapter = make_adapter(tmp_path / "adapter", make_model(tmp_path / "base", **settings))
    with pytest.raises(ModelError, match="another base"):
        open_runner(tiny, cache).attach(*files_of(adapter, cache))
