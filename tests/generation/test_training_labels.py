import json
import shutil

import pytest

from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.messages import read_messages
from roundhouse.core.requests import Generate
from roundhouse.generation.inputs.input_processor import InputProcessor
from roundhouse.generation.inputs.training_labels import segments_of

TURNS = [("system", "Be kind."), ("user", "Hi"), ("assistant", "\nHello."), ("user", "Bye"), ("assistant", "See you")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


def processor_for(folder, template=..., tmp_path=None):
    if template is not ...:
        folder = shutil.copytree(folder, tmp_path / "model")
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "<|end|>"}))
    paths = {path.name: path for path in folder.iterdir()}
    return InputProcessor(paths, Tokenizer(paths))


def learned(processor, segments):
    return b"".join(
        processor.tokenizer.piece(each.tokens[label]) for each in segments for label in each.labels
    ).decode()


def test_the_prompts_are_the_served_ones_and_the_end_is_learned_though_it_also_pads(small):
    processor = processor_for(small)
    segments = segments_of({"messages": MESSAGES}, processor, 4096)
    assert learned(processor, segments) == "\nHello.<|im_end|>See you<|im_end|>"
    prompts = [each.tokens[:label] for each in segments for label in each.labels if label - 1 not in each.labels]
    assert prompts == [
        processor.prepare(Generate(read_messages(MESSAGES[:end])), 49152, 4096).prompts[0].tokens for end in (2, 4)
    ]


@pytest.mark.parametrize(
    ("template", "count"),
    [
        (None, 1),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", 2),  # no markers, and no end token
        ("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}{{ '<think>' if add_generation_prompt }}", 2),
    ],
)
def test_any_template_gives_the_right_labels(template, count, tiny, tmp_path):
    processor = processor_for(tiny, template, tmp_path)
    segments = segments_of({"messages": MESSAGES}, processor, 4096)
    assert (learned(processor, segments), len(segments)) == ("\nHello.<|end|>See you<|end|>", count)


def test_long_text_is_windowed_and_a_long_chat_refused(tiny):
    processor, text = processor_for(tiny), "abcdefghijklmnopqrstuvwxyz"
    segments = segments_of({"text": text}, processor, 8)
    assert learned(processor, segments) == text[1:] + "<|end|>" and max(len(each.tokens) for each in segments) == 8
    with pytest.raises(InvalidRequest, match=r"\d+ tokens, and the limit is 8"):
        segments_of({"messages": MESSAGES}, processor, 8)


def test_a_template_that_drops_the_answer_is_refused(tiny, tmp_path):
    with pytest.raises(InvalidRequest, match="empty"):
        segments_of({"messages": MESSAGES}, processor_for(tiny, "{{ messages[0].content }}", tmp_path), 4096)


def test_a_turn_of_weight_0_is_context_and_is_not_learned(tiny):
    messages = [each | {"weight": 0} if index == 2 else each for index, each in enumerate(MESSAGES)]
    processor = processor_for(tiny)
    [segment] = segments_of({"messages": messages}, processor, 4096)
    assert learned(processor, [segment]) == "See you<|end|>"
    assert segment.tokens == segments_of({"messages": MESSAGES}, processor, 4096)[0].tokens
