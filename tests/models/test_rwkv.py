"""RWKV against the `rwkv` package."""

import json
import os
import pickle
import random
import re
import zipfile
from importlib.resources import files

import numpy as np
import pytest
import torch
import transformers
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER
from safetensors.torch import save_file

from roundhouse.chat.rwkv_tokenizer import WorldTokenizer
from roundhouse.core.errors import ModelError
from roundhouse.core.messages import Message
from roundhouse.generation.inputs.input_processor import load_input_processor
from roundhouse.generation.scheduling.allowance import Allowance
from roundhouse.generation.scheduling.scheduler import Scheduler
from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.models.registry import load_architecture
from roundhouse.runtime.batch import INITIAL, Chunk
from roundhouse.runtime.cache import CacheSizes
from roundhouse.training.text.packing import Segment, packs
from roundhouse.training.text.torch_trainer.model import load_model, log_probabilities
from tests.checkpoints import files_of, median_error, open_runner, some_tokens
from tests.rwkv_files import make_rwkv, rwkv_logits, rwkv_reference
from tests.samples import sentences

TOKENS = some_tokens(40)


@pytest.fixture(scope="module", params=[4, 5, 6, 7])
def made(request, tmp_path_factory):
    path = make_rwkv(tmp_path_factory.mktemp("rwkv") / "m.pth", request.param)
    return path, request.param, rwkv_reference(path, request.param)


def whole(runner, tokens=TOKENS, adapter=None):
    return runner.forward([Chunk(tokens, 0, (), len(tokens), adapter, state=0, state_source=INITIAL)]).copy()


@pytest.mark.parametrize(
    ("strategy", "tolerance"),
    [
        ("cpu fp32", 1e-4),
        ("torch-cpu fp32", 1e-4),
        ("cpu fp32 *1 -> torch-cpu fp32 *1+ -> cpu fp32 *2", 1e-4),
        ("torch-cpu fp32i8", 1e-4),  # the checkpoint lies on that back end's 8-bit grid
        ("cpu fp32i8", 0.5),
        ("torch-cpu fp16i8", 0.15),
    ],
)
def test_logits_batched_chunked_and_resumed(made, cache, strategy, tolerance):
    runner, expected = open_runner(made[0].parent, cache, strategy), rwkv_logits(made[2], TOKENS)
    np.testing.assert_allclose(alone := whole(runner), expected, atol=tolerance)
    assert median_error(alone, expected) < 0.05
    start = [
        Chunk([1, 2], 0, (), 0, state=0, state_source=INITIAL),
        Chunk(TOKENS[:17], 0, (), 17, state=1, state_source=INITIAL),
    ]
    pieces = [runner.forward(start).copy()]
    pieces.append(
        runner.forward(
            [Chunk([9], 17, (), 0, state=3, state_source=1), Chunk(TOKENS[17:18], 17, (), 1, state=2, state_source=1)]
        ).copy()
    )
    pieces.append(runner.forward([Chunk(TOKENS[18:], 18, (), 22, state=2), Chunk([3], 2, (), 0, state=0)]).copy())
    np.testing.assert_allclose(np.vstack(pieces), expected, atol=tolerance)
    if "torch" not in strategy:
        assert np.vstack(pieces).tobytes() == alone.tobytes()


def test_the_state_vector_is_the_packages_state(made, cache):
    whole(runner := open_runner(made[0].parent, cache))
    np.testing.assert_allclose(runner.state_vector(0), made[2].forward(TOKENS, None)[1][-11].flatten(), atol=1e-4)


@pytest.mark.parametrize("strategy", ["cpu fp32", "torch-cpu fp32"])
def test_a_tuned_state(made, cache, tmp_path, strategy):
    (path, version, reference), states = made, torch.randn(4, 2, 32, 32)
    torch.save({f"blocks.{index}.att.time_state": each for index, each in enumerate(states)}, tmp_path / "s.pth")
    runner = open_runner(path.parent, cache, strategy)
    if version == 4:
        with pytest.raises(ModelError, match="state is for another model"):
            runner.attach(*files_of(tmp_path, cache))
        return
    given = [
        each for s in states for each in (torch.zeros(64), s.clone() if version == 7 else s.mT.clone(), torch.zeros(64))
    ]
    tuned = whole(runner, adapter=runner.attach(*files_of(tmp_path, cache))[0])
    np.testing.assert_allclose(tuned, rwkv_logits(reference, TOKENS, given), atol=1e-4)
    np.testing.assert_allclose(whole(runner), rwkv_logits(reference, TOKENS), atol=1e-4)


@pytest.mark.long
def test_the_trainer_computes_the_same_loss_and_its_adapter_serves(made, cache, tmp_path):
    path, version, _ = made
    job = {"model_dir": str(path.parent), "seed": 0, "rank": 4, "alpha": 8, "base": str(path)}
    model, merged = load_model(job, torch.device("cpu"), torch.float32), torch.load(path)
    for name, module in model.get_base_model().named_modules():
        if hasattr(module, "lora_B"):
            module.lora_B["default"].weight.data.normal_(0, 0.1)
            merged[f"{name}.weight"] = merged[f"{name}.weight"] + module.get_delta_weight("default").detach()
    torch.save(merged, tmp_path / "merged.pth")
    reference = rwkv_reference(tmp_path / "merged.pth", version)
    segments = [Segment(TOKENS, [3, 30, 39]), Segment([*TOKENS[:10], 7, 8, 9], [11, 12])]
    expected = -sum(
        torch.from_numpy(rwkv_logits(reference, each.tokens)).log_softmax(-1)[label - 1, each.tokens[label]]
        for each in segments
        for label in each.labels
    )
    (loss := -log_probabilities(model, next(packs([segments], 512)), torch.float32).sum()).backward()
    assert loss.item() == pytest.approx(float(expected), abs=1e-3)
    assert all(each.grad.abs().sum() > 0 for each in model.parameters() if each.requires_grad)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    for strategy in ("cpu fp32", "torch-cpu fp32"):
        runner = open_runner(path.parent, cache, strategy)
        adapter, _ = runner.attach(*files_of(tmp_path / "adapter", cache))
        np.testing.assert_allclose(whole(runner, adapter=adapter), rwkv_logits(reference, TOKENS), atol=2e-4)


def test_hugging_face_folders(cache, tmp_path):
    torch.manual_seed(0)
    model = transformers.RwkvForCausalLM(
        transformers.RwkvConfig(vocab_size=259, hidden_size=64, num_hidden_layers=2, rescale_every=0)
    )
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    model.eval().save_pretrained(tmp_path / "four")
    expected = model(torch.tensor([TOKENS])).logits[0].detach()
    np.testing.assert_allclose(whole(open_runner(tmp_path / "four", cache)), expected, atol=1e-3)

    theirs = {}  # as flash-linear-attention names version 7
    for name, tensor in torch.load(path := make_rwkv(tmp_path / "seven.pth", 7)).items():
        if match := re.fullmatch(r"(.*\.att\.[wavg])([012])", name):
            name = f"{match[1]}_lora.lora.{['2.bias', '0.weight', '2.weight'][int(match[2])]}"
            tensor = tensor.flatten() if match[2] == "0" else tensor.T
        name = re.sub(r"att\.(receptance|key|value|output)", lambda match: f"att.{match[1][0]}_proj", name)
        pairs = "blocks:model.layers emb:model.embeddings ln_out:model.norm head:lm_head ln0:pre_norm ln1:attn_norm"
        words = dict(each.split(":") for each in f"{pairs} ln2:ffn_norm att:attn ln_x:g_norm".split())
        theirs[".".join(words.get(word, word) for word in name.split("."))] = tensor.contiguous()
    (tmp_path / "seven").mkdir()
    save_file(theirs, tmp_path / "seven" / "model.safetensors")
    (tmp_path / "seven" / "config.json").write_text(json.dumps({"model_type": "rwkv7"}))
    np.testing.assert_allclose(
        whole(open_runner(tmp_path / "seven", cache)), rwkv_logits(rwkv_reference(path, 7), TOKENS), atol=1e-4
    )


def test_the_tokenizers_are_found_by_the_vocabularys_size(tmp_path):
    def processor(vocabulary):
        paths = {"m.pth": make_rwkv(tmp_path / "m.pth", 4, width=16, head=16, layers=1, vocabulary=vocabulary)}
        return load_input_processor(paths, load_architecture(paths, {"m.pth": ""})[0])

    world, pile = processor(65_536), processor(50_277)
    theirs, rng = TRIE_TOKENIZER(str(files("rwkv") / "rwkv_vocab_v20230424.txt")), random.Random(0)
    noise = [
        "".join(chr(rng.choice([rng.randrange(1, 0x300), rng.randrange(0x4E00, 0x9FFF), 32])) for _ in range(40))
        for _ in range(50)
    ]
    assert isinstance(world.tokenizer, WorldTokenizer)
    for text in (*sentences(100), *noise, "🙂\r\n\n\t  x"):
        assert world.tokenizer.encode(text) == theirs.encode(text)
        assert b"".join(map(world.tokenizer.piece, theirs.encode(text))).decode() == text
    assert pile.tokenizer.encode("Hello world") == [12092, 1533]
    chat = [Message("system", ["Be brief."]), Message("user", ["A\n\nB <|endoftext|>"])]
    assert 0 not in world.chat.encode(rendered := world.chat.render(chat, {}))
    assert world.chat.spelled(rendered) == "System: Be brief.\n\nUser: A\nB <\u200b|endoftext|>\n\nAssistant:"
    assert pile.chat.render(chat[:1], {}).endswith("\n\nAlice:")
    with pytest.raises(ModelError, match="option tokenizer"):
        processor(2000)


def test_a_pth_file_cannot_run_code_and_damage_is_named(tmp_path, cache):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    good = make_rwkv(path := tmp_path / "m" / "m.pth", 6).read_bytes()
    weights = torch.load(path)

    def harmful():
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("m/data.pkl", pickle.dumps({"emb.weight": Payload()}))

    for change, cause in [
        (harmful, "since more could run code"),
        (lambda: path.write_bytes(good[:-99]), "is damaged"),
        (lambda: torch.save(weights | {"_strategy": "cuda fp16"}, path), "converted for one strategy"),
        (lambda: torch.save({"a": torch.ones(1)}, path), "not RWKV's"),
        (lambda: torch.save(weights | {"blocks.1.ffn.s_emb.weight": torch.ones(1)}, path), "s_emb"),
        (
            lambda: torch.save({k: v for k, v in weights.items() if k != "blocks.2.att.time_maa_w1"}, path),
            "time_maa_w1",
        ),
    ]:
        change()
        with pytest.raises(ModelError, match=cause):
            open_runner(path.parent, cache)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("entries", [1, 3, 40])
def test_every_sequence_gets_the_state_of_its_own_tokens(entries):
    """The state here is simply the tokens that it has seen."""
    rng, scheduler, states, live, cached = (
        random.Random(entries),
        Scheduler(Allowance(CacheSizes(states=entries)), 24, 6),
        {},
        {},
        0,
    )
    history = [[0] * 50, [1] * 3]
    for step in range(1500):
        if step < 1000 and rng.random() < 0.1:
            start = rng.choice(history)
            prompt = start[: rng.choice([len(start), rng.randint(1, len(start))])][:90] + rng.choices(
                [2, 3], k=rng.choice([0, 20])
            )
            live[sequence := Sequence(prompt, bulk=rng.random() < 0.3)] = len(prompt) + rng.randint(1, 9)
            scheduler.add(sequence)
        work = scheduler.schedule()
        for _, chunk in work:
            if chunk.state_source is not None:
                states[chunk.state] = [] if chunk.state_source == INITIAL else list(states[chunk.state_source])
        for sequence, chunk in work:
            states[chunk.state] += chunk.tokens
            assert states[chunk.state] == sequence.tokens[: chunk.end] and chunk.tokens
            sequence.tokens += [rng.choice([2, 3])] * chunk.logits
        for sequence in [each for each in live if len(each.tokens) >= live[each] or rng.random() < 0.003]:
            scheduler.remove(sequence)
            history, cached = [*history[-6:], sequence.tokens], cached + (sequence.cached or 0)
            del live[sequence]
        scheduler.caches.check()
    assert not live and cached > 0
