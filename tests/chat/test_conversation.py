"""Any conversation fits the real templates, and one that they take is rendered as `transformers` renders it."""

import json
import random
from itertools import count

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from roundhouse.chat.conversation import fit, turn_of
from roundhouse.chat.formats import TAUGHT
from roundhouse.chat.traits import Traits
from roundhouse.core.messages import FunctionCall, Message
from roundhouse.core.requests import Generate
from roundhouse.core.tools import Tool
from tests.schemas import AS_LIBRARIES_WRITE_THEM
from tests.templates import FORMATS, processor_for, source_of

TOOL = Tool("find", "Finds.", json.dumps({"type": "object", "properties": {"what": {"type": "string"}}}))


def conversation(rng):
    """The messages, and the texts that the model must see."""
    numbers, texts, messages, ids = count(), [], [], ["", "unknown"]

    def text():
        texts.append(f"W{next(numbers)}x")
        return texts[-1]

    for _ in range(rng.randint(1, 9)):
        role = rng.choice(["system", "user", "user", "assistant", "calls", "calls", "tool", "tool"])
        parts = [text()] if rng.random() < (0.4 if role == "calls" else 0.9) else []
        if role == "calls":
            calls = [
                FunctionCall(
                    rng.choice(["", "call_0", f"call_{rng.random()}"]),
                    "find",
                    rng.choice(['{"what": "%s"}', '{"what": "%s', '["%s"]']) % text(),
                )
                for _ in range(rng.randint(1, 3))
            ]
            ids += [call.id for call in calls]
            messages.append(Message("assistant", parts, calls, rng.choice(["", "Hm."])))
        else:
            messages.append(Message(role, parts, tool_call_id=rng.choice(ids) if role == "tool" else None))
    return messages, texts


@pytest.mark.parametrize("name", FORMATS)
def test_no_conversation_is_refused_and_no_text_is_lost(name, tmp_path):
    chat, rng = processor_for(name, tmp_path)[0].chat, random.Random(0)
    assert chat.traits(tools=True).calls is FORMATS[name]
    for _ in range(60):
        messages, texts = conversation(rng)
        rendered = chat.render(messages, {}, rng.choice([[], [TOOL]]))
        # Harmony's template drops what an assistant said beside a call, once it has answered.
        beside = [each.text for each in messages if each.tool_calls and name == "gptoss"]
        assert [text for text in texts if rendered.count(text) != 1 and text not in beside] == [], messages


@pytest.mark.parametrize("name", FORMATS)
def test_a_usual_conversation_is_left_as_it_is(name, tmp_path):
    chat = processor_for(name, tmp_path)[0].chat
    traits, messages = (
        chat.traits(tools=True),
        [Message("user", ["A"]), Message("assistant", ["B"]), Message("user", ["C"])],
    )
    tools = [TOOL] if traits.calls is not TAUGHT else []
    if traits.shows_calls != "none":
        call = FunctionCall("abcdefghi", "find", '{"what": "é"}')
        messages += [Message("assistant", [], [call]), Message("tool", ["D"], name="find", tool_call_id=call.id)]
    messages = [Message("system", ["S"]), *messages] if name != "gemma" else messages
    [expected], _ = render_jinja_template(
        [list(map(turn_of, messages))],
        tools=[each.definition() for each in tools] or None,
        chat_template=source_of(name),
        add_generation_prompt=True,
        **chat.named_tokens,
    )
    assert chat.render(messages, {}, tools) == expected


@pytest.mark.parametrize("name", FORMATS)
def test_every_template_shows_any_tool(name, tmp_path):
    chat = processor_for(name, tmp_path)[0].chat
    for schema in AS_LIBRARIES_WRITE_THEM:
        tool = Tool("odd", "", json.dumps({"properties": {"value": schema}, "required": None}))
        assert "value" in chat.render([Message("user", ["A"])], {}, [tool, Tool("bare")]), schema


def test_results_follow_their_calls_in_order():
    calls = [FunctionCall(identity, name, "{}") for identity, name in (("a", "f"), ("b", "g"), ("", "h"), ("d", "i"))]
    messages = [
        Message("user", ["Q"]),
        Message("tool", ["early"], tool_call_id="b"),
        Message("assistant", [], calls),
        Message("user", ["Hurry."]),
        Message("tool", ["by name"], name="h"),
        Message("tool", ["by id"], tool_call_id="a"),
    ]
    traits = Traits(shows_calls="all", tool_role=True, user_after_tool=True)
    _, asked, *results, last = fit(list(map(turn_of, messages)), [], traits)[0]
    assert [each["content"] for each in results] == ["by id", "early", "by name", "This call has no result."]
    assert [each["tool_call_id"] for each in results] == [each["id"] for each in asked["tool_calls"]]
    assert last["content"] == "Hurry."


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("smollm3", '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "find", "arguments": {"what": "<|im_end|>"}}\n'),
        ("granite3", '<|tool_call|>[{"name": "find", "arguments": {"what": "<|im_end|>"}}, {"name": "find", "argu'),
        ("lfm2", '<|tool_call_start|>[find(what="<|im_end|>"), find(what="<|im_end|>")]<|tool_call_end|>'),
    ],
)
def test_calls_that_a_template_leaves_out_are_written_as_the_model_writes_them(name, written, tmp_path):
    chat, calls = processor_for(name, tmp_path)[0].chat, [FunctionCall("", "find", '{"what": "<|im_end|>"}')] * 2

    def tokens(calls):
        turns = [Message("user", ["Q"]), Message("assistant", [], calls, "Hm."), *[Message("tool", ["R"])] * 2]
        return chat.encode(chat.render(turns, {}, [TOOL]))

    assert written in chat.tokenizer.decode(tokens(calls))
    special = set(chat.tokenizer.special.values())
    quoting, plain = (
        [each for each in tokens(given) if each in special] for given in (calls, [FunctionCall("", "find", "{}")] * 2)
    )
    assert quoting == plain


def test_old_turns_go_in_blocks_so_that_the_prefix_stays(tmp_path):
    (processor, size), rng = processor_for("qwen2_5", tmp_path), random.Random(0)
    messages, before, misses = [Message("system", ["Be brief."])], [], 0
    for turn in range(120):
        messages.append(Message("user", [f"Question {turn}" + "?" * rng.randrange(60)]))
        [prompt] = processor.prepare(Generate(messages, drops_turns=True), size, 4096).prompts
        text = processor.tokenizer.decode(prompt.tokens)
        assert (
            text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n") and messages[-1].text in text
        )
        assert prompt.truncated == pytest.approx(
            len(processor.chat.encode(processor.chat.render(messages, {}))) - len(prompt.tokens), 0.2
        )
        assert 1500 * bool(prompt.truncated) < len(prompt.tokens) <= 3072
        misses, before = misses + (prompt.tokens[: len(before)] != before), prompt.tokens
        messages.append(Message("assistant", ["Answer" + "!" * rng.randrange(60)]))
    assert prompt.truncated > 8000 and misses <= prompt.truncated / 700
