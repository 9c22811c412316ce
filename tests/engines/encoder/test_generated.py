"""Every pooling, prompt and architecture, on generated checkpoints saved by the libraries that they are held to."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from roundhouse.core.errors import ModelError
from roundhouse.core.spec import ModelSpec
from roundhouse.core.tasks import Classify, Embed, Pair, Rerank
from roundhouse.engines.encoder.blueprint import EncoderBlueprint
from roundhouse.engines.encoder.pooling import Recipe
from roundhouse.engines.encoder.text_inputs import Texts, read_tokenizer
from roundhouse.engines.encoder.transformers_backend import by_length
from tests.checkpoints import INT8_ERROR, edit, host_for, median_error
from tests.samples import MINI, sentences

pytestmark = pytest.mark.anyio
TEXTS = [each[:150] for each in sentences(7)]
MODERN = {"local_attention": 8, "num_hidden_layers": 4, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
MODERN |= {"cls_token_id": 101, "sep_token_id": 102}
QWEN = {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
GEMMA = QWEN | {"sliding_window": 8, "sliding_window_pattern": 2, "use_bidirectional_attention": True}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MINI)


def make(folder, tokenizer, kind="bert", auto=transformers.AutoModel, **settings):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": len(tokenizer)}
    sizes |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 80, "max_position_embeddings": 130}
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **sizes | settings))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm.weight" in name.lower()), 0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def load(folder, cache, strategy=None, **options):
    host, digests = host_for(folder, cache)
    return EncoderBlueprint(
        ModelSpec("encoder", digests, strategy, options=options), replace(host, folder=lambda _: folder)
    ).load()


async def first(engine, request):
    return await anext(engine.run(request))


@pytest.mark.parametrize(
    "mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ("max", "cls")]
)
async def test_pooling_prompts_and_dense_layers_follow_the_files(tmp_path, cache, tokenizer, mode):
    make(tmp_path / "base", tokenizer)
    pooling = modules.Pooling(64, mode, include_prompt=False)
    steps = [modules.Transformer(str(tmp_path / "base"), max_seq_length=20), pooling]
    steps += [modules.Dense(pooling.get_embedding_dimension(), 24), modules.Normalize()]
    prompts = {"query": "Find this: ", "other": "Some words "}
    expected = SentenceTransformer(modules=steps, prompts=prompts, default_prompt_name="other")
    expected.save(str(tmp_path / "model"), create_model_card=False)
    engine = load(tmp_path / "model", cache)
    for name in (None, "query"):
        vectors = await first(engine, Embed(TEXTS, prompt_name=name, truncate=-1))
        np.testing.assert_allclose(vectors.rows.tolist(), expected.encode(TEXTS, prompt_name=name), atol=2e-5)


@pytest.mark.parametrize(
    ("kind", "settings", "strategy", "backend"),
    [
        *((kind, {}, None, "cpu") for kind in ("bert", "roberta", "xlm-roberta", "distilbert")),
        ("bert", {}, "torch-cpu fp32", "torch"),
        ("bert", {"hidden_act": "relu"}, "cpu fp32i8", "torch"),
        ("mpnet", {}, None, "cpu"),
        ("modernbert", MODERN, None, "cpu"),
        ("modernbert", MODERN | {"classifier_pooling": "mean", "norm_bias": True, "mlp_bias": True}, None, "cpu"),
        ("qwen3", QWEN, None, "cpu"),
        ("electra", {}, None, "torch"),
    ],
)
async def test_classifiers_equal_transformers(tmp_path, cache, tokenizer, kind, settings, strategy, backend):
    auto = transformers.AutoModelForSequenceClassification
    model = make(tmp_path, tokenizer, kind, auto, num_labels=3, problem_type="multi_label_classification", **settings)
    engine = load(tmp_path, cache, strategy)
    assert engine.info.backend.startswith(backend)
    assert ("i8 is not implemented" in engine.info.reason) == (strategy == "cpu fp32i8")
    labels = await first(engine, Classify([Pair(TEXTS[0], each) for each in TEXTS]))
    for text, item in zip(TEXTS, labels.items, strict=True):
        with torch.no_grad():
            expected = model(**tokenizer(TEXTS[0], text, return_tensors="pt")).logits[0].sigmoid().tolist()
        assert [each["score"] for each in sorted(item["scores"], key=lambda each: each["label"])] == pytest.approx(
            expected, abs=2e-5
        )
    assert (await first(engine, Classify(["word " * 999], truncate=-1))).truncated == [1001 - engine.info.context]


@pytest.mark.parametrize(
    ("kind", "settings", "pooling"),
    [
        ("mpnet", {}, "mean"),
        ("nomic_bert", {}, "mean"),
        ("modernbert", MODERN, "mean"),
        ("qwen3", QWEN, "lasttoken"),
        ("gemma3_text", GEMMA, "mean"),
    ],
)
async def test_todays_embedders_run_on_the_own_kernels(tmp_path, cache, tokenizer, kind, settings, pooling):
    make(tmp_path / "base", tokenizer, kind, **settings, max_position_embeddings=400)
    steps = [modules.Transformer(str(tmp_path / "base"), max_seq_length=350), modules.Pooling(64, pooling)]
    (model := SentenceTransformer(modules=steps)).save(str(folder := tmp_path / "model"), create_model_card=False)
    texts = [*TEXTS, " ".join(sentences(40))]
    engine, expected = load(folder, cache), model.encode(texts)
    found = (await first(engine, Embed(texts, truncate=-1))).rows.tolist()
    assert (
        engine.info.backend.startswith("cpu") and (await first(engine, Embed(texts[2:3]))).rows.tolist() == found[2:3]
    )
    np.testing.assert_allclose(found, expected, atol=2e-4)
    narrow = await first(load(folder, cache, "cpu fp32i8"), Embed(texts, truncate=-1))
    assert median_error(np.array(narrow.rows.tolist()), expected) < INT8_ERROR


@pytest.mark.long
@pytest.mark.parametrize("name", ["sentence-transformers/all-mpnet-base-v2", "nomic-ai/modernbert-embed-base"])
async def test_real_embedders(name, cache):
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    texts = [*TEXTS, " ".join(sentences(30))]
    engine, expected = load(folder, cache), SentenceTransformer(str(folder)).encode(texts)
    assert engine.info.backend.startswith("cpu")
    np.testing.assert_allclose((await first(engine, Embed(texts, truncate=-1))).rows.tolist(), expected, atol=1e-4)


@pytest.mark.parametrize("strategy", [None, "torch-cpu fp32"])
async def test_a_decoder_reranks_by_yes_and_no(tmp_path, cache, tokenizer, strategy):
    make(tmp_path / "base", tokenizer, "qwen3", transformers.AutoModelForCausalLM, **QWEN)
    template = TEMPLATE.replace("TEXT", "m.content") + "{{ ' so' if add_generation_prompt }}"
    edit(tmp_path / "base/tokenizer_config.json", chat_template=template)
    model = CrossEncoder(str(tmp_path / "base"), prompts={"query": "Judge this."}, default_prompt_name="query")
    model.save(str(tmp_path / "model"), create_model_card=False)
    expected = model.predict([("Why?", each) for each in TEXTS], activation_fn=torch.nn.Sigmoid())
    relevance = await first(load(tmp_path / "model", cache, strategy), Rerank("Why?", TEXTS))
    np.testing.assert_allclose(relevance.scores, expected, atol=1e-4)


async def test_a_decoder_embeds_its_last_token_and_bert_its_pooler(tmp_path, cache, tokenizer):
    make(tmp_path / "qwen", tokenizer, "qwen3", transformers.AutoModelForCausalLM, num_key_value_heads=2, head_dim=16)
    SentenceTransformer(str(tmp_path / "qwen")).save(str(tmp_path / "saved"), create_model_card=False)
    vectors = await first(load(tmp_path / "saved", cache), Embed(TEXTS))
    np.testing.assert_allclose(
        vectors.rows.tolist(), SentenceTransformer(str(tmp_path / "saved")).encode(TEXTS), atol=1e-4
    )
    model = make(tmp_path / "bert", tokenizer)
    vectors = await first(load(tmp_path / "bert", cache, pooling="pooler"), Embed(TEXTS[:1]))
    expected = model(**tokenizer(TEXTS[0], return_tensors="pt")).pooler_output.detach()
    np.testing.assert_allclose(vectors.rows.tolist(), expected, atol=2e-5)


@pytest.mark.parametrize("side", ["right", "left"])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(tmp_path, side):
    rng, tokenizer = random.Random(0), transformers.AutoTokenizer.from_pretrained(MINI, truncation_side=side)
    tokenizer.save_pretrained(tmp_path)
    paths = {path.name: path for path in tmp_path.iterdir()}
    texts = Texts(read_tokenizer(paths), 512, 10**6, 2, Recipe(paths, {}, False))
    for _ in range(300):
        a, b = (" ".join(rng.choices("abcdefg", k=rng.randint(1, 20))) for _ in range(2))
        room = rng.randint(5, 40)
        expected, text = tokenizer(a, b, truncation=True, max_length=room), texts.encode(Pair(a, b), "", room)
        assert (text.ids, text.types) == (expected.input_ids, expected.token_type_ids)


TEMPLATE = "[CLS]{% for m in messages %}{{ m.role }} : {{ TEXT }} [SEP]{% endfor %} the end"


@pytest.mark.parametrize("strategy", [None, "torch-cpu fp32"])
@pytest.mark.parametrize(
    "settings",
    [
        {"truncation_side": "left"},
        {"do_lower_case": False},
        {"split_special_tokens": True},
        {"chat_template": TEMPLATE.replace("TEXT", "m.content")},
        {"chat_template": TEMPLATE.replace("TEXT", "m.content[0].text"), "truncation_side": "left"},
    ],
    ids=lambda settings: "+".join(settings),
)
async def test_the_tokenizers_settings_and_template_are_honoured(tmp_path, cache, tokenizer, settings, strategy):
    make(tmp_path / "base", tokenizer)
    edit(tmp_path / "base/tokenizer_config.json", **settings)
    model = SentenceTransformer(str(tmp_path / "base"), prompts={"other": "Find this: "})
    model.max_seq_length = 24
    model.save(str(folder := tmp_path / "model"), create_model_card=False)
    shutil.copy(tmp_path / "base/tokenizer.json", folder)  # which knows nothing of the settings
    assert ("message" in (folder / "sentence_bert_config.json").read_text()) == ("chat_template" in settings)
    engine, texts = load(folder, cache, strategy), [*TEXTS, "Short [SEP] Text"]
    for name in (None, "other"):
        vectors = await first(engine, Embed(texts, prompt_name=name, truncate=-1))
        expected = SentenceTransformer(str(folder)).encode(texts, prompt_name=name)
        np.testing.assert_allclose(vectors.rows.tolist(), expected, atol=2e-5)


async def test_a_reranker_with_a_template_scores_from_0_to_1(tmp_path, cache, tokenizer):
    make(tmp_path / "base", tokenizer, auto=transformers.AutoModelForSequenceClassification, num_labels=1)
    edit(tmp_path / "base/tokenizer_config.json", chat_template=TEMPLATE.replace("TEXT", "m.content"))
    model = CrossEncoder(str(tmp_path / "base"), activation_fn=torch.nn.Identity())
    model.save(str(tmp_path / "model"), create_model_card=False)
    expected = torch.tensor(model.predict([("Why?", each) for each in TEXTS])).sigmoid()
    relevance = await first(load(tmp_path / "model", cache), Rerank("Why?", TEXTS))
    np.testing.assert_allclose(relevance.scores, expected, atol=2e-5)


def test_padded_batches_hold_similar_lengths():
    assert by_length([10, 500, 11, 480, 9, 100], 0.2) == [[1, 3], [5], [2, 0, 4]]


def test_what_cannot_be_honoured_is_refused(tmp_path, cache, tokenizer):
    make(tmp_path / "whole", tokenizer)

    def refusal(change, **options):
        shutil.copytree(tmp_path / "whole", folder := tmp_path / str(len(list(tmp_path.iterdir()))))
        change(folder)
        with pytest.raises(ModelError) as failure:
            load(folder, cache, **options)
        return str(failure.value)

    def cut_short(folder):
        (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])

    def deeper(folder):
        edit(folder / "config.json", num_hidden_layers=3)

    listed = json.dumps([{"type": "sentence_transformers.models.LSTM", "path": "1_LSTM"}])
    assert "model.safetensors is damaged" in refusal(cut_short)
    assert "lack the tensor encoder.layer.2" in refusal(deeper)
    assert "lack the tensor encoder.layer.2" in refusal(deeper, strategy="torch-cpu fp32")
    assert "has a LSTM" in refusal(lambda folder: (folder / "modules.json").write_text(listed))
    for key, value in (("transformer_task", "fill-mask"), ("model_args", {"a": 1}), ("modality_config", {"image": {}})):
        text = json.dumps({key: value})
        assert key in refusal(lambda folder, text=text: (folder / "sentence_bert_config.json").write_text(text))
    assert "Did you mean batch_size?" in refusal(lambda _: None, batchsize=3)
    assert "one device" in refusal(lambda _: None, strategy="cpu fp32 *1 -> cpu fp32")
