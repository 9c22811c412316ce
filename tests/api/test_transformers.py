"""Models that the text engine does not have, against `transformers`' own generation."""

from pathlib import Path

import openai
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from roundhouse.models.registry import ARCHITECTURES
from roundhouse.store.resolving.kinds import NATIVE_TEXT
from tests.checkpoints import edit, make_model
from tests.samples import data_uri, file_of, photo
from tests.servers import Server, wait_for

GPT2, T5, VLM = "openai-community/gpt2", "google/flan-t5-small", "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "Counting: one, two, three,"


@pytest.fixture(scope="module")
def server(new_home):
    with Server(new_home(), f"gpt2={GPT2}", f"t5={T5}") as server:
        yield server


def complete(server, model="gpt2", prompt=PROMPT, **options):
    return server.client.completions.create(model=model, prompt=prompt, **options)


def test_the_store_knows_which_types_the_text_engine_has():
    assert set(NATIVE_TEXT) == set(ARCHITECTURES)


def test_a_causal_model_equals_transformers(server):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(GPT2),
        transformers.AutoModelForCausalLM.from_pretrained(GPT2),
    )
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    expected = model.generate(ids, max_new_tokens=10, repetition_penalty=1.3)[0, ids.shape[1] :]
    answer = complete(server, max_tokens=10, extra_body={"repetition_penalty": 1.3})
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (tokenizer.decode(expected), "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (ids.shape[1], 10)
    scored = complete(server, max_tokens=0, echo=True, logprobs=0).choices[0].logprobs.token_logprobs
    with torch.no_grad():
        assert -sum(scored[1:]) / (len(scored) - 1) == pytest.approx(float(model(ids, labels=ids).loss), abs=1e-4)
    assert server.model("gpt2")["engine"] == "transformers"


def test_stops_streams_and_seeds_work_as_everywhere(server):
    pieces = [chunk.choices[0].text for chunk in complete(server, max_tokens=20, stop="five, six", stream=True)]
    assert "".join(pieces) == " four, "
    twice = [
        [each.text for each in complete(server, max_tokens=5, seed=4, n=2, temperature=2).choices] for _ in range(2)
    ]
    assert twice[0] == twice[1] and twice[0][0] != twice[0][1]
    late = complete(server, max_tokens=900, extra_body={"max_time": 0.3, "ignore_eos": True}).choices[0]
    assert late.stop_reason == "deadline"
    with pytest.raises(openai.BadRequestError, match="context length is 1024"):
        complete(server, prompt="word " * 2000)


def test_a_short_request_passes_a_long_one_and_hanging_up_ends_that(server):
    with complete(server, max_tokens=1000, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        assert complete(server, max_tokens=1).choices[0].text == " four"
    wait_for(lambda: server.metric("requests_total", model="gpt2", outcome="cancelled") == 1)


def test_an_encoder_decoder_equals_transformers(server):
    prompt = "Translate to German: The house is wonderful."
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(T5),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
    )
    expected = tokenizer.decode(
        model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=30)[0], skip_special_tokens=True
    )
    answer = complete(server, "t5", prompt, max_tokens=500).choices[0]
    assert (answer.text, answer.finish_reason) == (expected, "stop")
    chunks = server.client.chat.completions.create(
        model="t5", messages=[{"role": "user", "content": prompt}], stream=True
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert complete(server, "t5", prompt, max_tokens=12, extra_body={"ignore_eos": True}).usage.completion_tokens == 12


@pytest.mark.long
@pytest.mark.parametrize("engine", ["text", "transformers"])
def test_a_vision_model_sees_data_uris(server, tmp_path, engine):
    for path in Path(snapshot_download(VLM)).iterdir():
        (tmp_path / path.name).symlink_to(path) if path.suffix == ".safetensors" else (
            tmp_path / path.name
        ).write_bytes(path.read_bytes())
    edit(tmp_path / "preprocessor_config.json", size={"longest_edge": 700})  # 3 tiles instead of 13
    server.put("eyes", tmp_path, strategy="cpu fp32", engine=None if engine == "text" else engine)
    assert server.model("eyes")["engine"] == engine

    def chat(model, url, text="What is this? Answer in a few words."):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
        return server.client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": parts}], max_tokens=8
        )

    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    parts = [{"type": "image"}, {"type": "text", "text": "What is this? Answer in a few words."}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    inputs = processor(text=text, images=[photo()], return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=8)[0, inputs.input_ids.shape[1] :]
    answer = chat("eyes", uri := data_uri(file_of(photo())))
    assert answer.choices[0].message.content == processor.decode(tokens, skip_special_tokens=True)
    assert "flower" in answer.choices[0].message.content.lower()
    assert answer.usage.prompt_tokens == inputs.input_ids.shape[1]
    plain = server.client.chat.completions.create(
        model="eyes", messages=[{"role": "user", "content": "<image>"}], max_tokens=1
    )
    assert plain.usage.prompt_tokens < 20
    for name, url, cause in [
        ("eyes", uri[:9000], "Picture 1 is a damaged picture"),
        ("eyes", "http://127.0.0.1:9/a.png", "No address is ever fetched"),
        ("t5", uri, "reads only text"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(name, url)


def test_a_repositorys_code_never_runs(server, tmp_path):
    make_model(tmp_path)
    for name in ("module.py", "custom.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit(tmp_path / "config.json", model_type="custom", auto_map=classes)
    assert "never runs" in server.refused("/admin/models/custom", {"source": str(tmp_path)}, method="PUT")
    assert not (tmp_path / "ran").exists()
