"""kohya's dataset files, and the JSON of kohya_ss's form."""

import json
from random import Random

import pytest

from roundhouse.core.errors import InvalidRequest
from roundhouse.training.image.captions import vary
from roundhouse.training.image.form import from_form
from roundhouse.training.image.inputs import Inputs
from roundhouse.training.image.keys import flatten, sort_keys
from roundhouse.training.image.plan import Plan
from roundhouse.training.image.recipe import KEYS, Recipe

CONFIG = """
[general]
shuffle_caption = true
[[datasets]]
batch_size = 2
resolution = [64, 128]
  [[datasets.subsets]]
  image_dir = ".\\own"
  class_tokens = "zxq bicycle"
  num_repeats = 3
  keep_tokens = 1
  [[datasets.subsets]]
  image_dir = "others"
  class_tokens = "bicycle"
  is_reg = true
[[datasets]]
shuffle_caption = false
  [[datasets.subsets]]
  image_dir = "own"
  metadata_file = "meta.json"
"""


@pytest.fixture
def folder(tmp_path):
    for name in ("own/a.png", "own/b.JPG", "others/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "own/a.txt").write_text("red,\nold")
    (tmp_path / "meta.json").write_text(
        json.dumps({"a": {"caption": "A bike", "tags": "x"}, "D:\\b.JPG": {"tags": "y"}})
    )
    return tmp_path


def found(folder, text, name="set.toml"):
    (folder / name).write_text(text)
    return Inputs.find(Recipe(dataset_config=name), folder)


def test_each_subset_has_its_own_settings_and_no_batch_mixes_datasets(folder):
    inputs = found(folder, CONFIG)
    items = inputs.listing.items
    assert [each.caption for each in items] == ["red, old", "zxq bicycle", "bicycle", "A bike, x", "y"]
    plan = Plan(Recipe(max_train_epochs=1), items, [(64, 64)] * 5, [each.keys for each in inputs.subsets])
    assert plan.repeats == [3, 3, 6, 1, 1]
    assert [(each.shuffle_caption, each.keep_tokens) for each in plan.recipes[1:4]] == [
        (True, 1),
        (True, 0),
        (False, 0),
    ]
    assert [each.resolution for each in plan.recipes[2:4]] == [[64, 128], None]
    batches = sorted([items[index].dataset for index in batch.pictures] for _, [batch] in plan.after(0))
    assert batches == [[0, 0]] * 6 + [[1]] * 2
    as_json = {"datasets": [{"subsets": [{"image_dir": "own", "enable_wildcard": True}]}]}
    assert [each.caption for each in found(folder, json.dumps(as_json), "set.json").listing.items] == ["red,\nold", ""]
    assert len(Inputs.find(Recipe(in_json="meta.json", train_data_dir="own"), folder).listing.items) == 2


def test_a_dataset_files_faults_come_together(folder):
    text = CONFIG.replace("is_reg", "alpha_mask").replace("= 3", "= 'many'").replace("meta.json", "gone.json")
    with pytest.raises(InvalidRequest, match=r"set\.toml: .*repeats must be.*alpha_mask.*metadata_file: there is no"):
        found(folder, text)
    (folder / "own/a.png").unlink()
    with pytest.raises(InvalidRequest, match=r"names pictures that are not in .*: a\."):
        found(folder, CONFIG)


def test_wildcards_and_the_second_separator():
    recipe = Recipe(enable_wildcard=True, secondary_separator=";;;")
    seen = {vary("a {red|old} {{x}}\nb;;;c", recipe, 1, Random(seed)) for seed in range(30)}
    assert seen == {"a red {x}", "a old {x}", "b,c"}


def test_the_forms_fields_become_the_trainers_keys():
    def read(**saved):
        return Recipe.read(sort_keys(from_form(flatten(saved)), KEYS)[0])

    recipe = read(
        LoRA_type="Kohya LoCon",
        conv_dim=4,
        max_resolution="512,650",
        optimizer="Prodigy",
        seed="",
        optimizer_args='"decouple=True" betas=0.9,0.99',
        epoch=2,
        max_train_steps=0,
        lr_warmup=10,
        noise_offset_type="Multires",
        noise_offset=0.1,
        multires_noise_iterations=6,
        LyCORIS_preset="full",
        additional_parameters="--network_train_unet_only --max_grad_norm=0 --network_dim 8",
    )
    assert (recipe.resolution, recipe.network_args, recipe.network_dim) == ([512, 648], {"conv_dim": 4}, 8)
    assert recipe.optimizer_args == {"decouple": True, "betas": (0.9, 0.99)} and recipe.network_train_unet_only
    assert (recipe.max_train_epochs, recipe.lr_warmup_steps, recipe.noise_offset, recipe.max_grad_norm) == (
        2,
        0.1,
        0,
        0,
    )
    with pytest.raises(InvalidRequest, match="Not implemented: LoRA_type"):
        read(LoRA_type="LyCORIS/LoKr")
    assert flatten({"metadata": {"name": "A preset"}, "data": {"resolution": "768,768"}}) == {"resolution": "768,768"}
