"""Pictures on the text engine, against `transformers` and its processors."""

import asyncio
import json
import random
import shutil

import pytest
import transformers

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.events import Delta, Usage
from roundhouse.core.messages import Image, Message
from roundhouse.core.requests import Generate, Sampling, Stops
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.text.blueprint import TextBlueprint
from roundhouse.models.vision import tiling
from roundhouse.models.vision.registry import TOWERS
from roundhouse.store.resolving.kinds import NATIVE_VISION, engine_for
from roundhouse.store.resolving.model_files import single_file
from tests.checkpoints import edit, host_for, median_error
from tests.gguf_files import convert_all, needs_llama_server
from tests.samples import file_of, photo
from tests.vision_files import SEEING, make_seeing, reference_log_probabilities

PICTURES = [photo().resize((170, 110)), photo().resize((30, 90)).rotate(180)]
WIDE, TALL = (Image(file_of(each)) for each in PICTURES)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}
    return lambda name: made.get(name) or made.setdefault(name, make_seeing(tmp_path_factory.mktemp("seeing"), name))


def load(folder, cache, strategy="cpu fp32", **spec):
    host, digests = host_for(folder, cache)
    return TextBlueprint(ModelSpec("text", digests, strategy, **spec), host).load()


def asking(*parts, **more):
    settings = {
        "max_tokens": 4,
        "top_logprobs": 5,
        "sampling": Sampling(temperature=0),
        "stops": Stops(ignore_eos=True),
    }
    return Generate([Message("user", list(parts))], **settings | more)


async def answer(engine, request):
    """Each token with its likeliest others, and the usage."""
    events = [each async for each in engine.run(request)]
    return [one for each in events if isinstance(each, Delta) for one in each.logprobs], events[-1]


def error_of(engine, folder, name, pictures=PICTURES):
    request = asking("Is", *(part for each in pictures for part in (Image(file_of(each)), " this one?")))
    [prompt] = engine._processors[None].prepare(request, 272, 1024).prompts
    found, _ = asyncio.run(answer(engine, request))
    tokens = prompt.tokens + [each.token for each in found[:-1]]
    expected = reference_log_probabilities(folder, name, tokens, prompt.tiles, pictures)[-4:]
    return max(abs(one.logprob - row[one.token]) for each, row in zip(found, expected, strict=True) for one in each.top)


@pytest.mark.parametrize("name", SEEING)
@pytest.mark.parametrize("strategy", ["cpu fp32", pytest.param("torch-cpu fp32", marks=pytest.mark.long)])
def test_each_family_sees_what_transformers_does(name, strategy, folders, cache):
    assert engine_for("", ["config.json"], folders(name).joinpath) == "text" and set(NATIVE_VISION) == set(TOWERS)
    engine = load(folders(name), cache, strategy)
    assert "vision" in engine.info.abilities
    assert error_of(engine, folders(name), name) < 1e-3


@pytest.mark.parametrize("name", SEEING)
def test_each_tower_in_8_bits(name, folders, cache):
    exact, narrow = (load(folders(name), cache, each)._runner for each in ("cpu fp32", "cpu fp32i4"))
    tile = exact.plan.tower.tiling.cut(PICTURES[0])[0]
    assert 0 < median_error(narrow.pictures.encode(tile), exact.pictures.encode(tile)) < 0.05


@needs_llama_server
@pytest.mark.long
def test_each_family_as_gguf_files(folders, cache, tmp_path):
    """A projector does not say how small Qwen's pictures may be, or how many tokens Gemma 4's get."""
    for name in SEEING:
        (tmp_path / name).mkdir()
    convert_all(
        *(
            [folders(name), tmp_path / name / "model.gguf", *["--no-mtp"] * name.startswith("qwen3.5")]
            for name in SEEING
        ),
        *([folders(name), tmp_path / name / "mmproj.gguf", "--mmproj"] for name in SEEING),
    )
    errors = {}
    for name in SEEING:
        source = shutil.copytree(folders(name), tmp_path / f"{name}-reference")
        if name.startswith("qwen"):
            edit(source / "preprocessor_config.json", size={"shortest_edge": 70 * 144, "longest_edge": 70 * 144})
        engine = load(tmp_path / name, cache, options={"picture_tokens": 70})
        errors[name] = error_of(engine, source, name)
    assert max(errors.values()) < 0.02, errors


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3.5"])
def test_pictures_share_steps_and_the_cache_but_are_never_confused(name, folders, cache, monkeypatch):
    other = Image(file_of(PICTURES[0].rotate(180)))
    requests = [asking(WIDE, "What is it?"), asking(other, "What is it?"), asking(TALL, WIDE), asking("Only text")]
    requests += [asking(WIDE, "Where is that?", n=2), asking(WIDE, "What is it?", bulk=True)]
    alone = [asyncio.run(answer(load(folders(name), cache), each))[0] for each in requests]
    assert alone[0] != alone[1]
    engine, encoded = load(folders(name), cache), []
    encode = engine._runner.pictures.encode
    monkeypatch.setattr(engine._runner.pictures, "encode", lambda pixels: encoded.append(1) or encode(pixels))

    async def run():
        together = await asyncio.gather(*(answer(engine, each) for each in requests))
        assert [each for each, _ in together[:4]] == alone[:4] and together[5][0] == alone[5]
        assert sorted(together[4][0], key=repr) == sorted(alone[4], key=repr)
        count, (_, usage) = len(encoded), await answer(engine, asking(WIDE, "And now?"))
        assert len(encoded) == count and usage.cached_tokens > usage.prompt_tokens - 64
        _, usage = await answer(engine, asking(WIDE, "And now?", cache_owner="another key"))
        assert len(encoded) > count and isinstance(usage, Usage) and not usage.cached_tokens

    asyncio.run(run())


def test_a_crowd_of_pictures_ends_with_little_room_for_them(folders, cache, monkeypatch):
    monkeypatch.setattr("roundhouse.generation.picture_encoder.kept_bytes", lambda tower: 2 * 4 * 144 * 96)
    requests = [asking("x" * n, Image(file_of(PICTURES[0].rotate(9 * n))), max_tokens=30) for n in range(1, 13)]
    roomy, tight = load(folders("gemma3"), cache), load(folders("gemma3"), cache, kv_cache=1_400_000)

    async def run(engine):
        return [each for each, _ in await asyncio.gather(*(answer(engine, each) for each in requests))]

    assert asyncio.run(run(tight)) == asyncio.run(run(roomy))


def test_refusals_name_their_cause_and_a_failure_ends_one_request(folders, cache, tmp_path, monkeypatch):
    folder = shutil.copytree(folders("idefics3"), tmp_path / "model")
    engine = load(folder, cache)

    async def run():
        for request, cause in [
            (asking(WIDE, Image(WIDE.data[:900])), "Picture 2 is a damaged picture"),
            (asking(WIDE, truncate_prompt_tokens=9), "cannot be truncated"),
            (asking(*[WIDE] * 20), "The prompt is too long"),
        ]:
            with pytest.raises(InvalidRequest, match=cause):
                await answer(engine, request)
        assert await answer(engine, asking(WIDE, truncate_prompt_tokens=-1))  # as `truncation: auto` asks
        spelt, plain = [(await answer(engine, asking(WIDE, text)))[1].prompt_tokens for text in ("<image>", "1234567")]
        assert spelt == plain
        turns = [
            Message(role, [TALL] if role == "user" else ["So"]) for _ in range(20) for role in ("user", "assistant")
        ]
        assert (await answer(engine, Generate(turns[:-1], max_tokens=1, drops_turns=True)))[1].truncated_tokens
        monkeypatch.setattr(engine._runner.pictures, "encode", lambda _: 1 / 0)
        fresh = asking(Image(file_of(PICTURES[0].rotate(5))))
        failed, kept = await asyncio.gather(answer(engine, fresh), answer(engine, asking(WIDE)), return_exceptions=True)
        assert isinstance(failed, ZeroDivisionError) and len(kept[0]) == 4

    asyncio.run(run())
    with pytest.raises(InvalidRequest, match=r"reads only text.*option vision is false"):
        asyncio.run(answer(load(folder, cache, options={"vision": False}), asking(WIDE)))
    plain = load(folder, cache, template="{% for m in messages %}{{ m.content }}|{% endfor %}")
    assert asyncio.run(answer(plain, asking(WIDE)))[1].prompt_tokens > 5 * 9
    config = json.loads((folder / "config.json").read_text())
    edit(folder / "config.json", vision_config=config["vision_config"] | {"hidden_act": "relu"})
    with pytest.raises(InvalidRequest, match=r"tower does not run here.*hidden_act"):
        asyncio.run(answer(load(folder, cache), asking(WIDE)))


def test_sizes_are_the_reference_processors():
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    rng, idefics = random.Random(0), transformers.Idefics3ImageProcessorPil()
    sizes = [[round(2 ** rng.uniform(4.5, 12)) for _ in "wh"] for _ in range(2000)]
    for width, height in [*sizes, (1, 1), (200, 1), (1, 200), (640, 480), (1920, 1080)]:
        [found] = tiling.Bounded(32, 0, 64, 2048).sizes((width, height))
        assert found[::-1] == smart_resize(height, width, 32, 64 * 1024, 2048 * 1024)
        [found] = tiling.Filling(48, 0, 280).sizes((width, height))
        assert found[::-1] == get_aspect_ratio_preserving_size(height, width, 16, 2520, 3)
        count = len(tiling.Grid(364, 0, 4 * 364, True).sizes((width, height)))
        assert count == idefics.get_number_of_image_patches(height, width, {})[0]


@pytest.mark.parametrize(
    ("others", "taken"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "Eye-3B-UD-Q8_K.gguf"], "mmproj-F16.gguf"),
        (["mmproj-F16.gguf", "Other-Q8_0.gguf"], None),
        (["mmproj-other-f16.gguf", "mmproj-eye-3b-Q8_0.gguf", "Other-Q8_0.gguf"], "mmproj-eye-3b-Q8_0.gguf"),
    ],
)
def test_a_file_brings_only_its_own_projector(others, taken):
    name = "Eye-3B-Q4_K_M.gguf"
    assert single_file("", name, [name, *others]) == [name, *filter(None, [taken])]
