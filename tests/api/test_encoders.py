"""Embeddings, reranking and classification on real models, against their own libraries."""

import base64
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.samples import BERT, E5, MINI, MOOD, NAMES, RERANKER, RESNET, data_uri, file_of, photo, sentences
from tests.servers import Server

TEXTS = [*sentences(10), "", "  Ünïcödé, 北京 and 🙂 ", "[SEP] spelled out"]
LONG = " ".join(sentences(40, 1))


@pytest.fixture(scope="module")
def server(new_home):
    with Server(new_home(), f"mini={MINI}", f"rerank={RERANKER}", f"mood={MOOD}") as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(MINI)


def embed(server, texts, model="mini", **options):
    return np.array(
        [each.embedding for each in server.client.embeddings.create(model=model, input=texts, **options).data]
    )


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.parametrize("source", [MINI, E5, pytest.param(BERT, marks=pytest.mark.long)])
def test_vectors_are_those_of_sentence_transformers(server, source):
    model, expected = server.put("each", source), SentenceTransformer(source)
    assert (model["engine"], model["strategy"], model["tasks"]) == ("encoder", "cpu fp32", ["embed"])
    assert model["context"] == expected.max_seq_length
    ours = embed(server, [*TEXTS, LONG], "each", extra_body={"truncate": True})
    [ollamas] = server.ok("POST", "/api/embed", {"model": "each", "input": TEXTS[0]})["embeddings"]
    np.testing.assert_allclose(ollamas, ours[0] / np.linalg.norm(ours[0]), atol=1e-6)
    np.testing.assert_allclose(ours, expected.encode([*TEXTS, LONG], batch_size=4), atol=2e-5)


@pytest.mark.long
def test_eight_bits_stay_close(server, reference):
    assert server.put("small", MINI, strategy="cpu fp32i8")["strategy"] == "cpu fp32i8"
    assert cosines(embed(server, TEXTS, "small"), reference.encode(TEXTS)).min() > 0.998


def test_base64_is_the_float_answer(server):
    floats = server.ok("POST", "/v1/embeddings", {"model": "mini", "input": TEXTS})["data"]
    packed = server.ok("POST", "/v1/embeddings", {"model": "mini", "input": TEXTS, "encoding_format": "base64"})["data"]
    assert [np.frombuffer(base64.b64decode(each["embedding"]), "<f4").tolist() for each in packed] == [
        each["embedding"] for each in floats
    ]


def test_every_dialect_gives_the_same_vector(server, reference):
    [vector] = embed(server, "Hello, world").tolist()
    ids = reference.tokenizer("Hello, world").input_ids
    own = {"extra_body": {"own_token_ids": True}}
    assert embed(server, ids, **own).tolist() == embed(server, [ids], **own).tolist() == [vector]
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embed(server, [[9906, 11, 1917]])  # as LangChain sends it
    assert server.predict("mini", texts=["Hello, world"])["results"] == [vector]
    server.put("bert_service", MINI)
    padded = {"token_ids": [*ids, 0], "sentence_type_ids": [0] * 6, "position_ids": [*range(5), 0]}
    body = {"instances": [padded | {"input_masks": [1.0] * 5 + [0.0]}], "max_seq_len": 6, "feed_var_names": "a;b"}
    assert server.ok("POST", "/BertService/inference", body) == {"instances": [{"instances": [{"values": vector}]}]}


def test_no_batch_changes_a_vector_and_a_bad_item_fails_alone(server):
    texts = sentences(60, 2)
    alone = embed(server, texts)

    def ask(index):
        try:
            return embed(server, [texts[index], LONG] if index % 7 == 0 else texts[index])[0].tolist()
        except openai.BadRequestError as error:
            return error.param

    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(ask, range(60))) == ["input[1]" if i % 7 == 0 else alone[i].tolist() for i in range(60)]


def test_dimensions_keep_unit_length(server, reference):
    expected = reference.encode(TEXTS)[:, :64]
    np.testing.assert_allclose(
        embed(server, TEXTS, dimensions=64), expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-5
    )


def test_long_input_is_refused_or_its_cut_is_reported(server, reference):
    size, body = len(reference.tokenizer(LONG).input_ids), {"model": "mini", "input": ["Hi", LONG]}
    assert f"input[1] has {size} tokens, but the model reads 256" in server.refused("/v1/embeddings", body)
    for options, kept in (({"truncate": True}, 256), ({"truncate_prompt_tokens": 20}, 20)):
        answer = server.ok("POST", "/v1/embeddings", body | options)
        assert [each.get("truncated_tokens") for each in answer["data"]] == [None, size - kept]
        assert answer["usage"]["prompt_tokens"] == 3 + kept
        assert answer["usage"]["prompt_tokens_details"] == {"truncated_tokens": size - kept}


def test_rerank_scores_are_the_cross_encoders(server):
    query, documents = "How are exceptions handled?", [*sentences(6), "Use try and except to handle exceptions.", LONG]
    expected = CrossEncoder(RERANKER).predict(
        [(query, each) for each in documents], batch_size=4, activation_fn=torch.sigmoid
    )
    url = f"http://127.0.0.1:{server.port}"
    results = cohere.ClientV2("none", base_url=url).rerank(model="rerank", query=query, documents=documents).results
    assert [each.index for each in results] == np.argsort(-expected).tolist()
    np.testing.assert_allclose([each.relevance_score for each in results], np.sort(expected)[::-1], rtol=1e-4)
    options = {"top_n": 1, "return_documents": True}
    [best] = (
        cohere.Client("none", base_url=url).rerank(model="rerank", query=query, documents=documents, **options).results
    )
    assert best.document.text == documents[6]

    body = {"model": "rerank", "query": query, "documents": [{"text": LONG}]}
    assert server.ok("POST", "/v1/rerank", body)["results"][0]["truncated_tokens"] > 0
    assert "the model reads 512" in server.refused("/v1/rerank", body | {"truncate": False})
    short = server.ok("POST", "/v1/rerank", body | {"max_tokens_per_doc": 10})
    assert short["usage"]["prompt_tokens"] == 3 + 5 + 10


def test_text_scores_are_the_pipelines(server):
    inputs = ["A wonderful film.", "Dull, and far too long.", {"text": "Was it good?", "text_pair": "Not at all."}]
    expected = transformers.pipeline("text-classification", MOOD, top_k=None)(inputs)
    data = server.ok("POST", "/v1/classify", {"model": "mood", "input": inputs})["data"]
    assert [each["scores"] for each in data] == [[pytest.approx(each, abs=1e-5) for each in row] for row in expected]
    assert [each["label"] for each in data] == ["POSITIVE", "NEGATIVE", "NEGATIVE"]
    assert server.predict("mood", data=[[inputs[0]]])["results"] == {"data": [{"POSITIVE": data[0]["score"]}]}


@pytest.mark.long
def test_entities_are_the_pipelines(server):
    text = "The Zürich office of the United Nations Environment Programme moved to New York City."
    server.put("each", NAMES)
    [found] = server.ok("POST", "/v1/classify", {"model": "each", "input": text})["data"]
    expected = transformers.pipeline("token-classification", NAMES, aggregation_strategy="simple")(text)
    assert [(each["label"], each["start"], each["end"], each["score"]) for each in found["entities"]] == [
        (each["entity_group"], each["start"], each["end"], pytest.approx(each["score"], abs=1e-4)) for each in expected
    ]
    assert found["entities"][-1]["text"] == "New York City"


@pytest.mark.long
def test_pictures(server):
    server.put("each", RESNET)
    pictures = [photo("flower.jpg"), photo("china.jpg")]
    files = [file_of(each) for each in pictures]
    expected = transformers.pipeline("image-classification", RESNET)(pictures)
    data = server.ok(
        "POST", "/v1/classify", {"model": "each", "input": [data_uri(files[0]), {"image": data_uri(files[1])}]}
    )
    assert [each["scores"] for each in data["data"]] == [[pytest.approx(e, abs=1e-4) for e in row] for row in expected]
    answer = server.predict("each", images=[base64.b64encode(files[0]).decode()], top_k=2)
    assert list(answer["results"]["data"][0]) == [each["label"] for each in expected[0][:2]]
    for bad, cause in [
        (data_uri(files[0][:5000]), "input[1] is a damaged picture"),
        (data_uri(b"%!PS-Adobe-3.0 EPSF-3.0"), "input[1] is not a picture"),
        (data_uri(file_of(Image.new("1", (9000, 9000)))), "more than the limit of 64000000 pixels"),
        (data_uri(file_of(Image.new("1", (1, 9000)))), "200 times as long"),
        ("data:image/png;base64,@@@", "input[1] is not valid base64"),
        ({"image": "http://127.0.0.1:9/cat.png"}, "No address is ever fetched"),
        ("a cat", "input[1] is text, but this model classifies pictures"),
    ]:
        assert cause in server.refused("/v1/classify", {"model": "each", "input": [data_uri(files[0]), bad]})


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "is for embeddings, not for chat"),
        ("rerank", {"query": "a", "documents": ["b"]}, "is for embeddings, not for reranking"),
        ("audio/speech", {"input": "a"}, "not for speech"),
        ("embeddings", {"model": "mood", "input": "a"}, "is for classification, not for embeddings"),
        ("classify", {"model": "mood", "input": data_uri(b"x")}, "input[0] is a picture"),
        ("classify", {"model": "mood", "input": [{"txt": "a"}]}, "Did you mean text?"),
        ("classify", {"model": "mood", "input": [data_uri(b"x")] * 65}, "may have 64 pictures"),
        ("embeddings", {"input": ["a"] * 2049}, "1 to 2048 items"),
        ("embeddings", {"input": ["a", None]}, "input[1] must be text"),
        ("embeddings", {"input": "a" * 1_000_001, "truncate": True}, "the limit is 1000000"),
        ("embeddings", {"input": [99_999], "own_token_ids": True}, "this model's ids end at 30521"),
        ("embeddings", {"input": [[1, "a"]], "own_token_ids": True}, "not a token id"),
        ("embeddings", {"input": "a", "dimensions": 385}, "the model has 384"),
        ("embeddings", {"input": "a", "prompt_name": "title"}, "no prompt 'title'"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "its 2 special ones"),
        ("rerank", {"model": "rerank", "query": "a", "documents": [3]}, "documents[0] must be text"),
    ],
)
def test_bad_requests_name_their_cause(server, path, body, cause):
    assert cause in server.refused(f"/v1/{path}", {"model": "mini"} | body)


def test_an_encoder_is_swapped_and_counted_like_any_model(server, tiny):
    before = server.metric("requests_total", model="mini", outcome="ok")
    server.put("live", MINI)
    with ThreadPoolExecutor(5) as clients:
        swap = clients.submit(server.put, "live", E5)

        def ask(_):
            versions = set()
            while len(versions) < 2 and not (swap.done() and swap.exception()):
                status, _, headers = server.http("POST", "/v1/embeddings", {"model": "live", "input": "Hi"})
                assert status == 200
                versions.add(headers["X-Roundhouse-Version"])
                if swap.done() and swap.result()["version"] in versions:
                    return True
            return True

        assert all(clients.map(ask, range(3)))
    embed(server, "Hi")
    assert server.metric("requests_total", model="mini", outcome="ok") == before + 1
    assert "only the text engine's models" in server.refused(
        "/v1/fine_tuning/jobs",
        {
            "model": "mini",
            "training_file": server.client.files.create(file=("a.csv", b"a,b\n1,2"), purpose="fine-tune").id,
        },
    )
