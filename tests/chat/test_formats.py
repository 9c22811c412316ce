"""Reasoning and tool calls in each family's format: read from an answer, and forced into one."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from roundhouse.chat.formats import (
    CHANNELS,
    GEMMA,
    GLM,
    GRANITE,
    HARMONY,
    HERMES,
    LFM,
    LLAMA,
    MISTRAL,
    MISTRAL_LIST,
    QWEN_XML,
    THINK,
)
from roundhouse.chat.parsing.output_parser import OutputParser
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.events import Delta, Finish, ToolCall
from roundhouse.core.messages import FunctionCall, Message
from roundhouse.core.requests import Generate, Sampling
from roundhouse.core.tools import Shape, Tool, Tools
from roundhouse.generation.request_state import RequestState
from tests.schemas import AS_LIBRARIES_WRITE_THEM
from tests.templates import FORMATS, processor_for

SCHEMA = {
    "properties": {
        "a": {"type": "string"},
        "zip": {"$ref": "#/$defs/Text"},
        "n": {"type": "integer"},
        "on": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "more": {"type": "object"},
    },
    "$defs": {"Text": {"type": "string"}},
}
VALUES = {
    "a": " if a<b:\n\t\"é\" \\d '😀' ",
    "zip": "01",
    "n": -3,
    "on": True,
    "maybe": None,
    "more": {"k": ["x", 2.5]},
}
F, G = '{"name": "f", "arguments": {"a": "</tool_call> é"}}', '{"name":"g","parameters":{}}'
BOTH = [("f", '{"a": "</tool_call> é"}'), ("g", "{}")]
ONE_OF_EACH = list({form: name for name, form in FORMATS.items()}.values())
QUESTION = [Message("user", ["Hi"])]


def split(form, text, rng, cut=False, start="open", streams=False):
    tools = {"f": SCHEMA, "g": {}} if form else {}
    parser = OutputParser(form or HERMES, CHANNELS if form is HARMONY else THINK, tools, start, streams=streams)
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(40)))
    pieces = [text[a:b] for a, b in zip([0, *ends], [*ends, len(text)], strict=True)]
    parsed = [each for piece in pieces[:-1] for each in parser.feed(piece)] + parser.end(pieces[-1], cut=cut)
    calls = []
    for kind, piece in parsed:
        if kind in ("call", "arguments"):
            calls.append((piece, "") if kind == "call" else (calls[-1][0], calls.pop()[1] + piece))
    return *("".join(piece for each, piece in parsed if each == kind) for kind in ("reasoning", "text")), calls


def xml(**values):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<function=f>\n{pairs}</function>"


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
        (HERMES, "a < b <tool", ("", "a < b <tool", [])),
        (HERMES, "<tool_call>{'arguments': {'on': True,}, 'name': 'f'}", ("", "", [("f", '{"on": true}')])),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}', ("", "", [("f", '{"n": 1}')])),
        (
            HERMES,
            r'<tool_call>{"name": "f", "arguments": {"a": "\ud83d\ude00\ud83d!"}',
            ("", "", [("f", '{"a": "😀\ufffd!"}')]),
        ),
        (HERMES, '<tool_call>{"name": "f", "a": "b"}', ("", '<tool_call>{"name": "f", "a": "b"}', [])),
        (HERMES, '<tool_call>{"name": "g", "arguments": null}', ("", "", BOTH[1:])),
        (HARMONY, "<|channel|>commentary to=functions.h<|message|>{}", ("", "to=functions.h {}", [])),
        (MISTRAL_LIST, f"[TOOL_CALLS] [{F}, {G}]", ("", "", BOTH)),
        (MISTRAL, "[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}", ("", "", BOTH[1:])),
        (GRANITE, f"<tool_call>[{F},{G}]", ("", "", BOTH)),
        (GRANITE, " [1, 2] are numbers", ("", " [1, 2] are numbers", [])),
        (LLAMA, f"{F}; {G}", ("", "", BOTH)),
        (LLAMA, f"<|python_tag|>{G}", ("", "", BOTH[1:])),
        (LLAMA, ' {"answer": 1} ok', ("", ' {"answer": 1} ok', [])),
        (
            QWEN_XML,
            f"So.\n{xml(a=7, n='7.0', other=7)}\n</tool_call>",
            ("", "So.", [("f", '{"a": "7", "n": 7, "other": 7}')]),
        ),
        (
            QWEN_XML,
            f"<tool_call>{xml(n='many', maybe='Nonesuch')}",
            ("", "", [("f", '{"n": "many", "maybe": "Nonesuch"}')]),
        ),
        (GLM, "<tool_call>g</tool_call>", ("", "", BOTH[1:])),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}",
            ("Hm.", "Wait.", BOTH[1:]),
        ),
        (
            HARMONY,
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b",
            ("a", "b", []),
        ),
    ],
)
def test_any_split_gives_the_same_parts(form, text, expected):
    rng = random.Random(0)
    for streams in (False, True) * 15:
        assert split(form, text, rng, streams=streams) == expected


def test_a_broken_call_is_text_unless_it_has_begun_to_stream():
    text, rng = '<tool_call>{"name": "f", "arguments": {"a": NaN}}\n</tool_call> So.', random.Random(0)
    assert split(HERMES, text, rng) == ("", text, [])
    assert split(HERMES, text, rng, streams=True) == ("", "So.", [("f", '{"a": NaN}}')])


@pytest.mark.parametrize("form", [HERMES, MISTRAL_LIST, MISTRAL, LLAMA, QWEN_XML, GLM, GEMMA, LFM])
def test_a_cut_anywhere_leaks_no_markup_and_completes_no_call(form):
    rng, text = random.Random(0), f"Hm\n</think>\n\n{form.written([('f', VALUES), ('g', {})])}"
    whole = split(form, text, rng, start="reasoning")[2]
    assert [(name, json.loads(each)) for name, each in whole] == [("f", VALUES), ("g", {})]
    streamed = set()
    for end in range(2, len(text)):
        reasoning, said, found = split(form, text[:end], rng, True, "reasoning")
        assert (reasoning, said, found) == ("Hm", "", whole[: len(found)])
        _, said, found = split(form, text[:end], rng, True, "reasoning", streams=True)
        assert not said and all(full.startswith(part) for (_, full), (_, part) in zip(whole, found, strict=False))
        streamed.update(part for _, part in found)
    assert len(streamed) > 30


def run(processor, size, request, logits):
    """The reasoning, the text, the calls, and why it ended. `logits` is given the answer's tokens so far."""
    events, processed = [], processor.prepare(request, size, 99_999)
    [choice] = RequestState(processed, processor.tokenizer, 0, events.append).choices
    while not choice.finished:
        choice.consume(logits(choice.tokens[len(processed.prompts[0].tokens) :]), len(choice.tokens) - 1)
    deltas = [each for each in events if isinstance(each, Delta)]
    calls = [(each.name, json.loads(each.arguments)) for each in events if isinstance(each, ToolCall)]
    [reason] = [each.reason for each in events if isinstance(each, Finish)]
    return "".join(each.reasoning for each in deltas), "".join(each.text for each in deltas), calls, reason


def preferring(size, token):
    return np.eye(size, dtype=np.float32)[token]


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("lfm2", "smollm3", "granite3")][:18])
def test_what_a_real_template_writes_is_read_back(name, tmp_path):
    """The template is the reference for how its model writes."""
    (processor, size), tools = processor_for(name, tmp_path), [Tool("f", "", json.dumps(SCHEMA)), Tool("g")]
    chat, options = processor.chat, {"enable_thinking": True}
    traits = chat.traits(tools=True)
    calls = [("f", VALUES), ("g", {})][: 2 if traits.shows_calls == "all" else 1]
    reasoning = "Hm, a < b." * bool(traits.reasoning)
    answer = Message("assistant", [], [FunctionCall("", each, json.dumps(values)) for each, values in calls], reasoning)
    prompt, whole = (
        chat.render(QUESTION, options, tools),
        chat.render([*QUESTION, answer], options | {"add_generation_prompt": False}, tools),
    )
    assert traits.shows_calls != "none" and whole.startswith(prompt)
    script = [*chat.encode(whole[len(prompt) :]), *processor.answer_ends]
    request = Generate(QUESTION, template_options=options, tools=Tools(tools))
    assert run(processor, size, request, lambda said: preferring(size, script[len(said)])) == (
        reasoning,
        "",
        calls,
        "tools",
    )


STRICT = {
    "properties": {
        "pick": {"enum": [1, "é"]},
        "word": {"type": "string", "minLength": 1, "maxLength": 3},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "maybe": {"type": ["string", "null"], "enum": ["a", None]},
        "flags": {"type": "array", "items": {"$ref": "#/$defs/Flag"}, "maxItems": 2},
    },
    "required": ["word", "flags"],
    "additionalProperties": False,
    "$defs": {"Flag": {"type": "boolean"}},
}


def random_answers(name, folder):
    (processor, size), rng = processor_for(name, folder), np.random.default_rng(0)
    likely = [*range(2), *range(258, size), *processor.tokenizer.encode('"}],\n')]

    def logits(_):
        values = rng.normal(size=size).astype(np.float32)
        values[likely] += 3
        return values

    def answer(**fields):
        sampling = Sampling(1.0, seed=int(rng.integers(1 << 30)))
        request = Generate(QUESTION, max_tokens=2000, sampling=sampling, **{"thinking_budget": 9, **fields})
        return run(processor, size, request, logits)

    return processor, size, answer


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "qwen3"])
def test_random_logits_make_valid_calls_in_each_format(name, tmp_path):
    answer, tools = random_answers(name, tmp_path)[2], [Tool("f", "", json.dumps(STRICT), strict=True), Tool("fg")]
    forced = [answer(tools=Tools(tools, required=True))[1:] for _ in range(20)]
    free = [answer(tools=Tools(tools), thinking_budget=budget)[1:] for budget in (None, 3) * 8]
    assert all(not text and calls and reason == "tools" for text, calls, reason in forced), forced
    for called, values in (call for _, calls, _ in (*forced, *free) for call in calls):
        jsonschema.validate(values, STRICT if called == "f" else {"const": {}})
    assert (max(len(calls) for _, calls, _ in forced) > 1) == (FORMATS[name] is not HARMONY)
    assert answer(tools=Tools(tools, only="fg"))[2:] == ([("fg", {})], "tools")
    assert all(len(answer(tools=Tools(tools, required=True, parallel=False))[2]) == 1 for _ in range(3))
    assert {answer(shape=Shape("choice", ["yes", "no"]))[1] for _ in range(12)} == {"yes", "no"}


@pytest.mark.parametrize(
    ("name", "script"),
    [
        *(("granite3", f'{opening}[{{"name": "f", "arguments": {{"a": "b"}}}}]') for opening in ("", "So <tool_call>")),
        *(("llama3_2", f'{space}{{"name": "f", "parameters": {{"a": "b"}}}}') for space in ("", " ")),
        ("qwen3_coder", xml(a="b")),
    ],
)
def test_a_strict_tool_is_held_to_its_schema_however_its_call_opens(name, script, tmp_path):
    processor, size = processor_for(name, tmp_path)
    tool = Tool("f", "", json.dumps({"properties": {"a": {"const": "c"}}, "required": ["a"]}), strict=True)
    tokens = processor.tokenizer.encode(script)

    def logits(said):
        return preferring(size, tokens[len(said)] if len(said) < len(tokens) else processor.end_tokens[0])

    calls = run(processor, size, Generate(QUESTION, tools=Tools([tool]), max_tokens=200), logits)[2]
    assert calls == ([] if script[0] == " " else [("f", {"a": "c"})])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder"])
def test_what_cannot_be_enforced_is_relaxed_and_reported_unless_it_is_strict(name, tmp_path):
    processor, size, answer = random_answers(name, tmp_path)
    reported = []
    for schema in AS_LIBRARIES_WRITE_THEM:
        tool = Tool("f", "", json.dumps({"properties": {"value": schema}, "required": ["value"]}))
        tools = Tools([tool, Tool("g", strict=True)], only="f")
        assert [list(values) for _, values in answer(tools=tools)[2]] == [["value"]]
        if relaxed := processor.prepare(Generate(QUESTION, tools=tools), size, 9999).accepted().ignored:
            with pytest.raises(InvalidRequest, match="cannot be enforced"):
                answer(tools=Tools([replace(tool, strict=True)]))
        reported += [each.removeprefix("tools.f.") for each in relaxed]
    assert (
        " ".join(reported) == "oneOf propertyNames uniqueItems format pattern not required maxProperties type if then"
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v10", "mistral_medium_3_5"])
@pytest.mark.parametrize("budget", [0, 20])
def test_a_model_that_would_reason_for_ever_is_made_to_answer(name, budget, tmp_path):
    processor, size = processor_for(name, tmp_path)
    form, request = (
        processor.chat.reasoning,
        Generate(QUESTION, template_options={"enable_thinking": True}, max_tokens=99),
    )
    opening = processor.tokenizer.encode(form.opening) if processor.render(request, QUESTION)[1] == "open" else []
    letters = processor.tokenizer.encode("é")

    def logits(said):
        in_letter = bool(said) and said[-1] == letters[0]
        return preferring(size, opening[len(said)] if len(said) < len(opening) else letters[in_letter])

    reasoning, text, _, _ = run(processor, size, replace(request, thinking_budget=budget), logits)
    assert (reasoning, set(text)) == ("é" * (budget // 2), {"é"})
    assert run(processor, size, request, logits)[1] == ""


def test_a_model_that_would_stop_within_its_reasoning_goes_on_to_answer(tmp_path):
    processor, size = processor_for("qwen3_5_think", tmp_path)
    [letter], end = processor.tokenizer.encode("a"), processor.end_tokens[0]
    answer = run(
        processor, size, Generate(QUESTION), lambda said: preferring(size, end if said[-1:] == [letter] else letter)
    )
    assert answer == ("a", "a", [], "end")


@pytest.mark.parametrize(
    ("name", "asked", "shown", "budget"),
    [
        ("gptoss", "max", "Reasoning: high", None),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"', None),
        ("qwen3", "low", "", 1024),
    ],
)
def test_an_effort_is_the_templates_nearest_or_else_a_budget(name, asked, shown, budget, tmp_path):
    processor, size = processor_for(name, tmp_path)
    processed = processor.prepare(Generate(QUESTION, template_options={"reasoning_effort": asked}), size, 9999)
    assert shown in processor.tokenizer.decode(processed.prompts[0].tokens) and processed.form.thinking_budget == budget


@pytest.mark.parametrize(
    ("name", "begun", "ending", "expected"),
    [
        ("qwen3_5_think", "It is", "<think>\n\n</think>\n\nIt is", ("", "  ")),
        ("qwen3", "It is", "assistant\nIt is", ("", "  ")),
        ("gptoss", "It is", "assistant<|channel|>final<|message|>It is", ("", "  ")),
        ("qwen3_5_think", "<think>Hm</think>It is", "assistant\n<think>\nHm\n</think>\n\nIt is", ("", "  ")),
        ("qwen3", "<think>\nFirst", "assistant\n<think>\nFirst", ("", "")),
    ],
)
def test_a_prefilled_answer_is_content(name, begun, ending, expected, tmp_path):
    processor, size = processor_for(name, tmp_path)
    request = Generate([*QUESTION, Message("assistant", [begun])], continue_final=True, max_tokens=2)
    assert processor.tokenizer.decode(processor.prepare(request, size, 9999).prompts[0].tokens).endswith(ending)
    assert run(processor, size, request, lambda _: preferring(size, processor.tokenizer.encode(" ")[0]))[:2] == expected
