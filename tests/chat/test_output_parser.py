"""Reasoning and tool calls, read from an answer and forced into one."""

import json
import random

import numpy as np
import pytest
import tokenizers

from roundhouse.chat.output_parser import OutputParser
from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.chat.tool_formats import HERMES, LLAMA, MISTRAL, TAUGHT, for_template, format_of
from roundhouse.core.events import Delta, Finish, ToolCall
from roundhouse.core.messages import FunctionCall, Message
from roundhouse.core.requests import Generate, Sampling
from roundhouse.core.tools import Shape, Tool, Tools
from roundhouse.generation.inputs.input_processor import InputProcessor
from roundhouse.generation.request_state import RequestState
from tests.checkpoints import byte_tokenizer

F, G = '{"name": "f", "arguments": {"a": "</tool_call> é"}}', '{"name":"g","parameters":{}}'
BOTH = [("f", '{"a": "</tool_call> é"}'), ("g", "{}")]


def split(form, text, rng, cut=False, thinking=False):
    parser, ends = (
        OutputParser(form, ["f", "g"], thinking=thinking, may_think=True),
        sorted(rng.choices(range(len(text) + 1), k=rng.randrange(40))),
    )
    pieces = [text[a:b] for a, b in zip([0, *ends], [*ends, len(text)], strict=True)]
    parsed = [*map(parser.feed, pieces[:-1]), parser.end(pieces[-1], cut=cut)]
    return (
        "".join(p.reasoning for p in parsed),
        "".join(p.text for p in parsed),
        [call for p in parsed for call in p.calls],
    )


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (None, " a <think> b\n", ("", " a <think> b\n", [])),
        (None, "<think>\nHm.\n</think>\n\nYes <tool_call>", ("Hm.", "Yes <tool_call>", [])),
        (
            HERMES,
            f"<think>a</think>Wait.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>",
            ("a", "Wait.", BOTH),
        ),
        (HERMES, f"<tool_call>{G}</tool_call> Done", ("", "Done", BOTH[1:])),
        (HERMES, 'a <tool_call>{"name": "h"}</tool_call>', ("", 'a <tool_call>{"name": "h"}</tool_call>', [])),
        (
            HERMES,
            '<tool_call>{"name": "f", "arguments": {"a": NaN}}',
            ("", '<tool_call>{"name": "f", "arguments": {"a": NaN}}', []),
        ),
        (HERMES, "a < b <tool", ("", "a < b <tool", [])),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", ("", "", BOTH)),
        (LLAMA, f"{F}; {G}", ("", "", BOTH)),
        (LLAMA, f"<|python_tag|>{G}", ("", "", BOTH[1:])),
        (LLAMA, '{"answer": 1} ok', ("", '{"answer": 1} ok', [])),
    ],
)
def test_any_split_gives_the_same_parts(form, text, expected):
    rng = random.Random(0)
    assert all(split(form, text, rng) == expected for _ in range(50))


@pytest.mark.parametrize(
    ("form", "calls"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>"),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]"),
        (LLAMA, f"{F}; {G}"),
    ],
)
def test_a_cut_anywhere_leaks_no_markup(form, calls):
    rng, text = random.Random(0), f"Hm\n</think>\n\n{calls}"
    for end in range(2, len(text)):
        reasoning, said, found = split(form, text[:end], rng, cut=True, thinking=True)
        assert (reasoning, said, found) == ("Hm", "", BOTH[: len(found)])


TEMPLATES = {
    HERMES: "{{ tools | tojson }}{# <tool_call> <think> #}",
    MISTRAL: "{{ tools | tojson }}{# [TOOL_CALLS] #}",
    LLAMA: "{{ tools | tojson }}{# ipython #}",
    TAUGHT: "{{ messages[0].content }}",
}


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("form", TEMPLATES)
def test_random_logits_make_valid_calls_in_each_format(tmp_path, form, special):
    theirs = byte_tokenizer()
    markers = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<think>", "</think>"]
    theirs.add_tokens([tokenizers.AddedToken(each, special=special) for each in markers])
    theirs.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATES[form], "eos_token": "<|end|>"})
    )
    paths = {path.name: path for path in tmp_path.iterdir()}
    processor, rng, size = InputProcessor(paths, Tokenizer(paths)), np.random.default_rng(0), theirs.get_vocab_size()
    assert format_of(TEMPLATES[form]) == form
    tools = [
        Tool("f", "", json.dumps({"properties": {"a": {"enum": [1, "é"]}}, "required": ["a"]}), strict=True),
        Tool("g"),
    ]

    def answer(**fields):
        sampling = Sampling(1.0, seed=int(rng.integers(1 << 30)))
        request, events = (
            Generate([Message("user", ["Hi"])], max_tokens=2000, sampling=sampling, **fields),
            [],
        )
        [choice] = RequestState(processor.prepare(request, size, 9999), processor.tokenizer, 0, events.append).choices
        while not choice.finished:
            logits = rng.normal(size=size).astype(np.float32)
            logits[[1, *range(size - 5, size)]] += 2
            choice.consume(logits, len(choice.tokens) - 1)
        calls = [(each.name, json.loads(each.arguments)) for each in events if isinstance(each, ToolCall)]
        assert all(call in [("g", {}), ("f", {"a": 1}), ("f", {"a": "é"})] for call in calls)
        return (
            "".join(each.text for each in events if isinstance(each, Delta)),
            calls,
            next(e.reason for e in events if isinstance(e, Finish)),
        )

    forced = [answer(tools=Tools(tools, required=True)) for _ in range(40)]
    assert all(not text and calls and reason == "tools" for text, calls, reason in forced)
    assert max(len(calls) for _, calls, _ in forced) > 1
    assert all(answer(tools=Tools(tools, only="g"))[1:] == ([("g", {})], "tools") for _ in range(5))
    assert all(len(answer(tools=Tools(tools, required=True, parallel=False))[1]) == 1 for _ in range(5))
    assert {answer(shape=Shape("choice", ["yes", "no"]))[0] for _ in range(12)} == {"yes", "no"}
    for _ in range(10):
        answer(tools=Tools(tools))  # free text, but any call that it makes is valid


def test_a_history_of_calls_is_put_as_each_template_takes_it():
    calls = [FunctionCall(f"call_{name * 9}", name, '{"a": 1}') for name in "fg"]
    history = [Message("assistant", [""], calls), *(Message("tool", ["ok"], tool_call_id=call.id) for call in calls)]
    (asked, first, _), offered = for_template(MISTRAL, history, [Tool("f")])
    assert asked["tool_calls"][0]["id"] == first["tool_call_id"] and len(first["tool_call_id"]) == 9
    assert (asked["tool_calls"][0]["function"], offered[0]["function"]["name"]) == (
        {"name": "f", "arguments": {"a": 1}},
        "f",
    )
    assert [len(each.get("tool_calls", ())) for each in for_template(LLAMA, history, [])[0]] == [1, 1, 0, 0]
    system, assistant, user = for_template(TAUGHT, history, [Tool("f")])[0]
    assert '"name": "f"' in system["content"] and assistant["content"].count("<tool_call>") == 2
    assert (user["role"], user["content"].count("<tool_response>")) == ("user", 2)
