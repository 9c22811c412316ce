import json
import shutil

import pytest

from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.events import Delta, ToolCall
from roundhouse.core.examples import conversation_of, tools_of
from roundhouse.core.messages import read_messages
from roundhouse.core.requests import Generate
from roundhouse.core.tools import Tools
from roundhouse.generation.inputs.input_processor import InputProcessor
from roundhouse.generation.inputs.training_labels import segments_of, takes_reasoning
from roundhouse.generation.outputs.output_processor import OutputProcessor
from tests import templates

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
        ("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}{{ 'Answer:' if add_generation_prompt }}", 2),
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


def test_weights_go_with_their_labels_and_an_unfinished_answer_has_no_end(tiny):
    messages = [*MESSAGES[:2], MESSAGES[2] | {"weight": 2}, MESSAGES[3], MESSAGES[4] | {"unfinished": True}]
    [segment] = segments_of({"messages": messages}, processor := processor_for(tiny), 4096)
    assert (learned(processor, [segment]), segment.weights) == ("\nHello.<|end|>See you", [2] * 8 + [1] * 7)


ARGUMENTS = {"id": 7, "note": "a <|end|> b"}
SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}, "note": {"type": "string"}}}
CALL = {"id": "", "type": "function", "function": {"name": "find", "arguments": json.dumps(ARGUMENTS)}}


@pytest.mark.parametrize("name", templates.FORMATS)
@pytest.mark.parametrize("thought", ["", "It needs a look."])
def test_a_model_that_wrote_what_it_learns_would_be_served_as_the_example_says(name, thought, tmp_path):
    processor, size = templates.processor_for(name, tmp_path)
    thinking = {"reasoning_content": thought} if thought else {}
    turns = [
        {"role": "user", "content": "Order 7?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL], **thinking},
        {"role": "tool", "content": "sent"},
        {"role": "assistant", "content": "It was sent.", **thinking},
    ]
    example = {"tools": [{"function": {"name": "find", "description": "Finds.", "parameters": SCHEMA}}]}
    for end, text, calls in ((1, "", [("find", ARGUMENTS)]), (3, "It was sent.", [])):
        context = [turn | {"weight": 0} for turn in turns[:end]]
        [segment] = segments_of(example | {"messages": [*context, turns[end]]}, processor, 8192)
        served = processor.prepare(Generate(conversation_of(turns[:end]), tools=Tools(tools_of(example))), size, 8192)
        *answer, last = segment.tokens[segment.labels[0] :]
        assert segment.tokens[: segment.labels[0]] == served.prompts[0].tokens
        assert last in served.end_tokens and not served.end_tokens & set(answer)
        output = OutputProcessor(served, processor.tokenizer, 0, (events := []).append)
        for token in answer:
            output.push(token, None)
        output.finish("end", None)
        deltas = [each for each in events if isinstance(each, Delta)]
        assert "".join(each.text for each in deltas).strip() == text
        assert "".join(each.reasoning for each in deltas) == thought * takes_reasoning(processor.chat, {})
        assert [(each.name, json.loads(each.arguments)) for each in events if isinstance(each, ToolCall)] == calls


def test_reasoning_in_the_usual_tags_is_learned_in_the_models_own(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>Why</think>\nHello"}]
    processor, _ = templates.processor_for("gptoss", tmp_path)
    assert learned(processor, segments_of({"messages": turns}, processor, 4096)) == (
        "<|channel|>analysis<|message|>Why<|end|><|start|>assistant<|channel|>final<|message|>Hello<|return|>"
    )
