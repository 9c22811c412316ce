"""kohya's keys, folders and captions, and what is planned from them."""

import math
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest
from PIL import Image

from roundhouse.cli.kohya import submission
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.pictures import read_picture
from roundhouse.training.image.buckets import bucket_of, bucket_sizes
from roundhouse.training.image.captions import vary
from roundhouse.training.image.folders import Item, read_folders
from roundhouse.training.image.keys import flatten, sort_keys
from roundhouse.training.image.paths import local_path
from roundhouse.training.image.plan import Plan
from roundhouse.training.image.previews import prompt_lines, read_previews, without_form
from roundhouse.training.image.recipe import KEYS, Recipe
from roundhouse.training.image.results import deliver


def read(**document):
    return Recipe.read(sort_keys(without_form(flatten(document)), KEYS)[0])


def test_keys_as_forms_and_configs_give_them():
    recipe = read(
        model={"v2": False, "reg_data_dir": "", "color_aug": False, "ip_noise_gamma": 0.0, "xformers": True},
        training={"resolution": "512, 768", "unet_lr": "1e-4", "text_encoder_lr": [1e-5, 0], "network_dim": 32.0},
        optimizer_type="adamw8bit",
        optimizer_args=["weight_decay=0.1", "betas=(0.9, 0.99)", "amsgrad=false"],
        sample_sampler="k_euler_a",
        gpu_ids=["0", "1"],
    )
    assert (recipe.resolution, recipe.network_dim, recipe.gpu_ids) == ([512, 768], 32, [0, 1])
    assert (recipe.optimizer_type, recipe.sample_sampler, recipe.reg_data_dir) == ("AdamW8bit", "euler_a", None)
    assert recipe.optimizer_args == {"weight_decay": 0.1, "betas": (0.9, 0.99), "amsgrad": False}
    assert recipe.rates(["unet", "first", "second"]) == {"unet": 1e-4, "first": 1e-5}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"network_dims": 8}, "Not implemented: network_dims. Did you mean network_dim?"),
        ({"masked_loss": True}, "Not implemented: masked_loss"),
        ({"network_module": "lycoris.kohya"}, "network_module = 'lycoris.kohya' is not implemented"),
        ({"network_args": ["algo=loha"]}, "algo in network_args is not implemented"),
        ({"optimizer_type": "os.system"}, "optimizer_type = 'os.system' is not implemented"),
        ({"optimizer_args": ["eps=open('x')"]}, "eps in optimizer_args must be a number"),
        ({"save_model_as": "ckpt"}, "save_model_as"),
        ({"learning_rate": "1,5e-4"}, "learning_rate must be a number"),
        ({"learning_rate": "nan"}, "learning_rate must be a number"),
        ({"shuffle_caption": "no"}, "shuffle_caption must be true or false"),
        ({"resolution": "500,500"}, "multiple of 8"),
        ({"lr_warmup_steps": 10}, "needs a schedule that warms up"),
        ({"a": {"seed": 1}, "b": {"seed": 2}}, "seed is set twice"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(keys, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(**keys)


def test_flags_overrule_a_config_and_a_folder_needs_none(tmp_path):
    (tmp_path / "only-here").mkdir()
    config = {"data": {"train_data_dir": ".\\only-here", "unet_lr": 1, "max_train_epochs": 9}}
    assert submission(config, tmp_path, {"learning_rate": 0.5, "rank": 8}, {"max_train_steps": 3}) == {
        "config": {"train_data_dir": ".\\only-here", "learning_rate": 0.5, "network_dim": 8, "max_train_steps": 3},
        "folder": str(tmp_path),
    }
    recipe = read(**submission(None, tmp_path, {"base": "b", "data": "d", "name": "me/fox:1"}, {})["config"])
    assert (recipe.name, recipe.output_name, recipe.caption_extension) == ("me/fox:1", "me-fox-1", None)
    with pytest.raises(InvalidRequest, match="--sheet is not for a job on pictures"):
        submission(config, tmp_path, {"sheet": "a"}, {})


@pytest.mark.skipif(os.name == "nt", reason="there they are its own paths")
def test_windows_paths(tmp_path, monkeypatch):
    assert local_path("key", ".\\train\\new", tmp_path) == tmp_path / "train" / "new"
    with pytest.raises(InvalidRequest, match="single quotes"):
        local_path("key", "train\new", tmp_path)
    monkeypatch.setattr(Path, "is_dir", lambda path: path == Path("/mnt/d"))
    assert local_path("key", "D:\\lora\\train", tmp_path) == Path("/mnt/d/lora/train")
    with pytest.raises(InvalidRequest, match="key is E:/lora, on a Windows drive"):
        local_path("key", "E:\\lora", tmp_path)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def test_folders_as_users_have_them(tmp_path):
    files = {"A.JPG": b"", "a.TXT": "\ufeff猫, cat\r\n".encode(), "b.v2.png": b"", "._A.JPG": b"", "Thumbs.db": b""}
    files |= {"b.v2.txt": "\r\ndog\r\nmore".encode("utf-16"), "c.WebP": b"", "d.heic": b"", "deep/e.png": b""}
    files = {f"10_my_cat/{name}": content for name, content in files.items()}
    write(tmp_path / "train", files | {"old/x.png": b"", "0_off/x.png": b"", "loose.png": b""})
    listing = read_folders(tmp_path / "train", write(tmp_path / "reg", {"1_cat/r.png": b""}), "txt")
    assert listing.items == [
        Item("10_my_cat/A.JPG", "猫, cat", 10, False),
        Item("10_my_cat/b.v2.png", "dog, more", 10, False),
        Item("10_my_cat/c.WebP", "my_cat", 10, False),
        Item("1_cat/r.png", "cat", 1, True),
    ]
    named = {note.rpartition(": ")[2].removeprefix("10_my_cat/") for note in listing.notes}
    assert named == {"old.", "loose.png.", "0_off.", "c.WebP.", "d.heic.", "deep."}
    with pytest.raises(InvalidRequest, match=r"10_my_cat/A\.JPG has a \.TXT caption"):
        read_folders(tmp_path / "train", None, ".caption")


@pytest.mark.parametrize(("count", "repeats"), [(10, 7), (11, 5), (100, 3), (101, 1)])
def test_loose_pictures_stay_where_they_are(count, repeats, tmp_path):
    write(tmp_path, {f"{index}.png": b"" for index in range(count)})
    assert {each.repeats for each in read_folders(tmp_path, None, ".txt").items} == {repeats}
    assert len(list(tmp_path.glob("*.png"))) == count


@pytest.mark.parametrize(
    ("caption", "cause"),
    [(b" \r\n", "is empty"), ("café".encode("cp1252"), "is not UTF-8"), (b"a" * 20_001, "is over")],
)
def test_a_caption_that_cannot_be_used_is_named(caption, cause, tmp_path):
    with pytest.raises(InvalidRequest, match=f"1_a/x.txt {cause}"):
        read_folders(write(tmp_path, {"1_a/x.png": b"", "1_a/x.txt": caption}), None, ".txt")


def test_pictures_are_turned_and_laid_on_white(tmp_path):
    picture, exif = Image.new("RGBA", (4, 2)), Image.Exif()
    picture.putpixel((0, 0), (255, 0, 0, 255))
    exif[0x0112] = 6  # turn it clockwise
    picture.save(tmp_path / "a.png", exif=exif)
    expected = np.full((4, 2, 3), 255)
    expected[0, 1] = 255, 0, 0
    assert np.array_equal(read_picture((tmp_path / "a.png").read_bytes(), "a"), expected)


def test_buckets():
    recipe = Recipe(enable_bucket=True, min_bucket_reso=256, max_bucket_reso=1024)
    sizes = bucket_sizes(recipe, (512, 512))
    assert all(math.prod(size) <= 512**2 and size[0] % 64 == size[1] % 64 == 0 for size in sizes)
    pictures = [(1000, 1000), (3000, 4000), (1920, 1080), (100, 900), (300, 200)]
    assert [bucket_of(each, sizes, recipe) for each in pictures] == [
        *[(512, 512), (448, 576), (640, 384), (256, 1024), (640, 384)]
    ]
    recipe = replace(recipe, bucket_no_upscale=True)
    sizes = bucket_sizes(recipe, (512, 512))
    assert [bucket_of(each, sizes, recipe) for each in pictures[::2]] == [(512, 512), (640, 384), (256, 192)]
    assert bucket_of((300, 200), bucket_sizes(Recipe(), (512, 768)), Recipe()) == (512, 768)


def test_shuffling_keeps_the_first_tags():
    def seen(caption, epoch=1, **keys):
        return {vary(caption, Recipe(**keys), epoch, Random(seed)) for seed in range(50)}

    assert seen("a,b ,c") == {"a,b ,c"}
    assert seen("a, b, c,", shuffle_caption=True, keep_tokens=1) == {"a, b, c", "a, c, b"}
    assert seen("a, b ||| c, d ||| e", shuffle_caption=True, keep_tokens_separator="|||") == {
        *("a, b, c, d, e", "a, b, d, c, e")
    }
    assert seen("b", caption_prefix="a,", keep_tokens=1, caption_tag_dropout_rate=0.5) == {"a", "a, b"}
    assert seen("a", caption_dropout_rate=0.5) == {"a", ""}
    assert [seen("a", epoch, caption_dropout_every_n_epochs=2) for epoch in (1, 2)] == [{"a"}, {""}]


def test_each_epoch_has_every_repeat_and_as_many_regularisation_pictures():
    items = [Item("", "", repeats, False) for repeats in (5, 3, 3)] + [Item("", "", 1, True)] * 2
    buckets = [(64, 64), (64, 128), (64, 64), (64, 64), (128, 64)]
    recipe = Recipe(max_train_epochs=3, train_batch_size=4, processes=2, save_every_n_epochs=1, save_every_n_steps=8)
    plan = Plan(recipe, items, buckets)
    steps = list(plan.after(0))
    assert (plan.batches, plan.steps, [step for step, _ in steps]) == (7, 12, list(range(1, 13)))
    for epoch in (steps[:4], steps[4:8], steps[8:]):
        batches = [batch.pictures for _, each in epoch for batch in each]
        assert Counter(index for batch in batches for index in batch) == {0: 5, 1: 3, 2: 3, 3: 6, 4: 5}
        assert all(len(batch) <= 4 and len({buckets[index] for index in batch}) == 1 for batch in batches)
    assert len({batch.seed for _, each in steps for batch in each}) == 21
    assert all(list(plan.after(done)) == steps[done:] for done in range(13))
    assert [stem for step in range(1, 13) for stem in plan.saves(step)] == [
        *("last-000001", "last-step00000008", "last-000002", "last")
    ]
    with pytest.raises(InvalidRequest, match="would write 2001 LoRAs"):
        Plan(Recipe(max_train_steps=2001, save_every_n_steps=1), items, buckets).check_outputs(0)


def test_sample_prompts(tmp_path):
    (tmp_path / "p.txt").write_text("# no\r\n\r\na well--lit fox --n blur,  --w 516 --l 7 --d 3\r\n", "utf-8-sig")
    assert read_previews(prompt_lines("p.txt", tmp_path)) == [
        {"prompt": "a well--lit fox", "negative_prompt": "blur,", "width": 512, "guidance_scale": 7, "seed": 3}
    ]
    assert without_form({"enable_preview": False, "positive_prompts": "a", "sample_cfg": 7}) == {}
    for line, cause in [("a --cn x.png", "--cn is not implemented"), ("a --s many", "number"), ("a --s 0", "steps")]:
        with pytest.raises(InvalidRequest, match=f"Prompt 2 of sample_prompts: .*{cause}"):
            read_previews(["fine", line])


def test_txt_captions_and_all_their_lines_are_used(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("a fox\n\nsnow,\nIt sits.\nAt night")
    assert [each.caption for each in read_folders(tmp_path, None, read().caption_extension).items] == [
        "a fox, snow, It sits. At night"
    ]
    with pytest.raises(InvalidRequest, match=r"caption_extension is \.caption\. Set it to \.txt"):
        read_folders(tmp_path, None, ".caption")


def test_two_jobs_results_both_stay_in_one_output_folder(tmp_path):
    for job in ("one", "two", "one"):  # the first again, as after a restart
        for name in ("outputs/last.safetensors", "outputs/last-state/state.pt", "samples/1.png"):
            (tmp_path / job / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / job / name).write_text(job)
        deliver(tmp_path / job, out := tmp_path / "out", "last", job, {})
    assert {path.relative_to(out).as_posix(): path.read_text() for path in out.rglob("*.*")} == {
        **dict.fromkeys(["last.safetensors", "last-state/state.pt", "sample/last_1.png"], "one"),
        **dict.fromkeys(["last-two.safetensors", "last-state-two/state.pt", "sample/last_1-two.png"], "two"),
    }
