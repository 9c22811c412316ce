"""The shapes that other trainers' users keep their data in, and where a dataset comes from."""

import http.server
import json
import threading

import pyarrow
import pyarrow.parquet
import pytest

from roundhouse.core.errors import InvalidRequest
from roundhouse.training.data.examples import read_dataset
from roundhouse.training.data.sources import _chosen
from roundhouse.training.options import Options, Prompts
from tests.servers import command


def user(text):
    return {"role": "user", "content": text}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.fixture
def read(tmp_path):
    def read(*rows, options=Options):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return read_dataset(tmp_path / "a.jsonl", options())

    return read


def only(dataset):
    [(_, example)] = dataset.examples
    assert not dataset.rejects
    return example


SCHEMA = {"type": "object", "properties": {"id": {"type": "integer", "minimum": 1}}}
FUNCTION = {"name": "find", "description": "Finds an order.", "parameters": SCHEMA}
TOOL, CALL = {"type": "function", "function": FUNCTION}, {"name": "find", "arguments": {"id": 7}}
ASKED, DONE = user("Order 7?"), said("Sent.")
CALLED = said("", tool_calls=[{"id": "", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}}])
WITH_TOOLS = {"messages": [ASKED, CALLED, {"role": "tool", "content": '{"sent": true}'}, DONE], "tools": [TOOL]}
RESULT = WITH_TOOLS["messages"][2]


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


TOOL_SHAPES = {
    "openai": WITH_TOOLS | {"parallel_tool_calls": False},
    "trl": {
        "messages": [
            ASKED,
            {"role": "assistant", "tool_calls": [{"function": CALL}]},
            RESULT | {"content": {"sent": True}},
            DONE,
        ],
        "tools": [TOOL],
    },
    "functions": {
        "messages": [ASKED, said(None, function_call=CALL), RESULT | {"role": "function"}, DONE],
        "functions": [FUNCTION],
    },
    "llama-factory": {
        "conversations": sharegpt(
            ("human", "Order 7?"),
            ("function_call", json.dumps(CALL)),
            ("observation", RESULT["content"]),
            ("gpt", "Sent."),
        ),
        "tools": json.dumps([FUNCTION]),
    },
    "ms-swift": {
        "messages": [
            ASKED,
            {"role": "tool_call", "content": json.dumps(CALL)},
            RESULT | {"role": "tool_response"},
            DONE,
        ],
        "tools": json.dumps([TOOL]),
    },
    "anthropic": {
        "messages": [
            user([{"type": "text", "text": "Order 7?"}]),
            said([{"type": "tool_use", "name": "find", "input": {"id": 7}}]),
            user([{"type": "tool_result", "content": RESULT["content"]}]),
            DONE,
        ],
        "tools": [{"name": "find", "description": "Finds an order.", "input_schema": SCHEMA}],
    },
    "gemini": {
        "contents": [
            {"role": "user", "parts": [{"text": "Order 7?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "find", "args": {"id": 7}}}]},
            {"role": "user", "parts": [{"functionResponse": {"response": {"sent": True}}}]},
            {"role": "model", "parts": [{"text": "Sent."}]},
        ],
        "tools": [{"functionDeclarations": [FUNCTION]}],
    },
}


@pytest.mark.parametrize("name", TOOL_SHAPES)
def test_tools_calls_and_results(read, name):
    assert only(read(TOOL_SHAPES[name])) == WITH_TOOLS


def test_calls_that_follow_words_are_one_answer_and_need_their_tool(read):
    calling = {"role": "tool_call", "content": json.dumps(CALL)}
    [_, answer] = only(read({"messages": [ASKED, said("Wait."), calling, calling, RESULT], "tools": [TOOL]}))[
        "messages"
    ]
    assert answer == said("Wait.", tool_calls=CALLED["tool_calls"] * 2)
    assert only(read({"query": "Order 7?", "answers": json.dumps([CALL]), "tools": [TOOL]}))["messages"] == [
        ASKED,
        CALLED,
    ]
    with pytest.raises(InvalidRequest, match="it calls 'find', which is not among its tools"):
        read({"messages": WITH_TOOLS["messages"]})


def test_parquet_does_not_give_a_call_the_arguments_of_the_others(tmp_path):
    rows = [
        {"messages": [ASKED, said("", tool_calls=[{"function": {"name": "find", "arguments": each}}])], "tools": [TOOL]}
        for each in ({"id": 7}, {"day": "today"})
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read_dataset(tmp_path / "a.parquet", Options()).examples[0][1]["messages"] == [ASKED, CALLED]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Q"), said("A", reasoning_content="Why")]},
        {"messages": [user("Q"), said("A", thinking="Why")]},
        {"messages": [user("Q"), said([{"type": "thinking", "thinking": "Why"}, {"type": "text", "text": "A"}])]},
        {"Question": "Q", "Complex_CoT": "Why", "Response": "A"},
    ],
)
def test_reasoning_beside_an_answer(read, row):
    assert only(read(row)) == {"messages": [user("Q"), said("A", reasoning_content="Why")]}


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S", "instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]},
        {"system": "S", "query": "c", "response": "d", "history": json.dumps([user("a"), said("b")])},
        {"system": "S", "conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
        {
            "system": "S",
            "messages": [{"role": "System", "content": "S"}, user("a"), said("b"), user("c")],
            "answer": "d",
        },
    ],
)
def test_earlier_turns(read, row):
    assert only(read(row))["messages"] == [
        {"role": "system", "content": "S"},
        user("a"),
        said("b"),
        user("c"),
        said("d"),
    ]


@pytest.mark.parametrize("completion", [[said("d")], "d"])
def test_answers_inside_a_prompt_are_only_context_for_its_completion(read, completion):
    row = {"prompt": [user("a"), said("BAD"), user("c")], "completion": completion}
    assert only(read(row))["messages"] == [user("a"), said("BAD", weight=0), user("c"), said("d")]


def test_pairs_of_transcripts_are_conversations_and_other_pairs_need_a_prompt(read):
    start = "\n\nHuman: a\n\nAssistant: b\n\nmore\n\nHuman: c\n\nAssistant: "
    assert only(read({"chosen": start + "Good", "rejected": start + "BAD"})) == {
        "messages": [user("a"), said("b\n\nmore", weight=0), user("c"), said("Good")],
        "rejected": [said("BAD")],
    }
    with pytest.raises(InvalidRequest, match="no prompt leads to its answer"):
        read({"chosen": "The sky is blue.", "rejected": "The sky is green."})


@pytest.mark.parametrize(
    "row", [{"segments": [{"label": True, "text": "Hi"}]}, {"input_ids": [1, 2], "labels": [-100, 2]}]
)
def test_what_was_rendered_for_one_model_is_refused_by_name(read, row):
    with pytest.raises(InvalidRequest, match=f"Its '{next(iter(row))}' were made for one model's"):
        read(row)


PAIR = {"messages": [user("Q"), said("Good")], "rejected": [said("BAD")]}


@pytest.mark.parametrize(
    "row",
    [
        PAIR,
        {"prompt": "Q", "chosen": "Good", "rejected": "BAD", "score_chosen": 8},
        {"prompt": [user("Q")], "chosen": [said("Good")], "rejected": [said("BAD")]},
        {"chosen": [user("Q"), said("Good")], "rejected": [user("Q"), said("BAD")]},
        {"prompt": "Q", "chosen": PAIR["messages"], "rejected": [user("Q"), said("BAD")], "messages": PAIR["messages"]},
        {"conversations": sharegpt(("human", "Q")), "chosen": sharegpt(("gpt", "Good"))[0], "rejected": said("BAD")},
        {"messages": PAIR["messages"], "rejected_response": "BAD"},
        {"input": {"messages": [user("Q")]}, "preferred_output": [said("Good")], "non_preferred_output": [said("BAD")]},
    ],
)
def test_preference_pairs(read, row):
    dataset = read(row)
    assert only(dataset) == PAIR and dataset.notes[0].startswith("Preference pairs: 1.")


def test_weights_multiply_and_a_greeting_is_context(read):
    dataset = read({"messages": [said("Hello"), user("a"), said("b", weight=0.5), user("c"), said("d")], "weight": 3})
    assert [turn.get("weight") for turn in only(dataset)["messages"]] == [0, None, 1.5, None, 3]
    assert "Answers that count by their weight: 2." in dataset.notes


def test_every_key_that_is_not_used_is_listed(read):
    turns = [user([{"type": "text", "text": "Q", "cache_control": {"a": 1}}]) | {"train": True}, said("A", mood="calm")]
    dataset = read({"messages": turns, "id": 0, "tools": [FUNCTION | {"return": {"type": "string"}}]})
    assert dataset.notes == [
        "Not used: 'return' in tools, 'cache_control' in parts, 'train' in user turns, 'mood' in turns, 'id'."
    ]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [user("Q"), said("A", train_detail=[{"begin_offset": 0, "train": False}])]}, "'train_detail'"),
        ({"messages": [user("Q"), said([{"type": "text", "text": "A", "train": False}])]}, "marks a part"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}]), said("A")]}, "'image_url'; pictures"),
        ({"messages": [user("Q"), said("A")], "chat_template_kwargs": {"xml_tools": ["a"]}}, "chat_template_kwargs"),
        ({"prompt": "Q", "completions": ["a", "b"], "labels": [True, False]}, "'labels'"),
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "are the same"),
        (
            {"messages": [ASKED, said("", tool_calls=[CALL | {"arguments": "{7"}])], "tools": [TOOL]},
            "arguments in turn 2",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, row, named):
    with pytest.raises(InvalidRequest, match=named):
        read(row)


def test_a_context_template_options_and_prompts_alone(read):
    row = {"question": "Q", "context": "C", "answer": "A", "chat_template_kwargs": {"enable_thinking": False, "x": []}}
    assert only(read(row)) == {"messages": [user("Q\n\nC"), said("A")], "template_options": {"enable_thinking": False}}
    assert only(read({"prompt": "Q"}, options=Prompts)) == {"messages": [user("Q")]}


def test_the_files_of_a_dataset_on_the_hub():
    names = ["data/train-0.parquet", "data/train-1.parquet", "data/test-0.parquet", "train.csv", "en/latest.jsonl"]
    assert _chosen("a/b", names, [], None, ["train"]) == names[:2]
    assert _chosen("a/b", names, [], None, ["validation", "test"]) == [names[2]]
    assert _chosen("a/b", names, [], "en", ["train"]) == _chosen("a/b", names, [], names[4], ["train"]) == [names[4]]
    configs = [{"config_name": each, "data_files": [{"split": "sft", "path": f"{each}/*"}]} for each in ("en", "data")]
    assert _chosen("a/b", names, configs, "en", ["sft"]) == [names[4]]
    for part, message in ((None, "a/b/SUBSET: en, data"), ("en", "no split 'train' in en.*of: sft")):
        with pytest.raises(InvalidRequest, match=message):
            _chosen("a/b", names, configs, part, ["train"])


def test_an_id_and_a_file_are_read_together(home, tmp_path):
    rows, commit = b"question,answer\nFar,Yes\n", "c" * 40

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            files = [{"rfilename": name, "size": len(rows)} for name in ("README.md", "train.csv", "test.csv")]
            info = json.dumps({"id": "team/desk", "sha": commit, "siblings": files}).encode()
            served = {"/api/datasets/team/desk": info, f"/datasets/team/desk/resolve/{commit}/train.csv": rows}
            body = served.get(self.path.partition("?")[0], b"")
            self.send_response(200 if body else 404)
            for header in {"Content-Length": len(body), "ETag": '"ab"', "X-Repo-Commit": commit}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    (home / "near.csv").write_text("q,a\nNear,No\n")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        lines = command(home, "data", "preview", "team/desk", "near.csv", "--json", env=env).stdout.splitlines()
        assert "could not be fetched" in command(home, "data", "preview", "team/none", env=env, check=False).stderr
        hub.shutdown()
    assert [json.loads(line)["messages"][0]["content"] for line in lines] == ["Far", "Near"]
