"""What real clients and coding agents send, and what they need back."""

import asyncio
import json

import anthropic
import ollama
import openai
import pytest
import tokenizers
from openai.types.responses import Response, ResponseItemList

from roundhouse.api.http.streaming import Stream
from roundhouse.core import limits
from tests.checkpoints import byte_tokenizer, edit, make_model
from tests.samples import RERANKER
from tests.servers import Server

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
RULES = "You look after a seed shop's stock, and answer in few words. " * 12
BASES = {
    "/v1/chat/completions": {"messages": QUESTION, "max_tokens": 3},
    "/v1/completions": {"prompt": "Once", "max_tokens": 3},
    "/v1/responses": {"input": QUESTION, "max_output_tokens": 3},
    "/v1/messages": {"messages": QUESTION, "max_tokens": 3},
    "/api/chat": {"messages": QUESTION, "stream": False, "options": {"num_predict": 3}},
}
CHAT, TEXT, RESPONSES, MESSAGES, OLLAMA = BASES


@pytest.fixture(scope="module")
def server(new_home, small, tmp_path_factory):
    """`short` has little context, reasons for ever, and can fill in the middle."""
    short, tokenizer = make_model(tmp_path_factory.mktemp("short"), vocab_size=264), byte_tokenizer()
    tokenizer.add_tokens([tokenizers.AddedToken(f"<|fim_{each}|>") for each in ("prefix", "suffix", "middle")])
    tokenizer.save(str(short / "tokenizer.json"))
    template = json.loads((short / "tokenizer_config.json").read_text())["chat_template"]
    edit(short / "tokenizer_config.json", chat_template=template + "{{ '<think>' if add_generation_prompt }}")
    with Server(new_home(), f"m={small}", f"short={short}", f"ranker={RERANKER}") as server:
        server.url = f"http://127.0.0.1:{server.port}"
        yield server


def post(server, path, **fields):
    """The answer, and the names that were ignored."""
    status, answer, headers = server.http("POST", path, {"model": "m", **BASES.get(path, {}), **fields})
    assert status == 200, answer
    return answer, sorted(filter(None, headers.get("X-Roundhouse-Ignored", "").split(", ")))


def prompt_tokens(answer):
    usage = answer.get("usage", answer)
    counts = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "prompt_eval_count")
    return sum(usage.get(each, 0) for each in counts)


@pytest.mark.parametrize("path", BASES)
def test_an_unknown_field_is_named_in_every_dialect(server, path):
    odd = {"mood": {"a": [1]}, "nothing": None, "é\r\n,": 1}
    assert post(server, path)[1] == []
    assert post(server, path, model="m:latest", **odd)[1] == ["%C3%A9%0D%0A%2C", "mood"]
    assert server.output().count("fields=mood") == 1
    assert sum(map(len, post(server, path, **{f"field{n}" * 30: 1 for n in range(5000)})[1])) < 2100


@pytest.mark.parametrize(
    ("path", "fields", "ignored"),
    [
        (CHAT, {"stop": ["", None], "max_tokens": 3.0, "seed": 1e6, "tool_choice": "", "tools": [], "top_p": 1}, ""),
        (CHAT, {"temperature": 1e-45, "stop": "", "reasoning_effort": "", "typical_p": 1, "service_tier": "fast"}, ""),
        (CHAT, {"n": 0, "response_format": {}, "tool_choice": {}, "stop_token_ids": [7.0]}, ""),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [QUESTION[0]["content"]]}], "tool_choice": {"type": "auto"}},
            "",
        ),
        (OLLAMA, {"options": {"num_predict": 3, "seed": "", "typical_p": 0}}, ""),
        (
            RESPONSES,
            {"input": [{"type": "mcp_list_tools", "tools": [{"name": "f"}]}, *QUESTION]},
            "input.mcp_list_tools",
        ),
        (CHAT, {"max_completion_tokens": 2, "store": True, "top_logprobs": 2}, "max_tokens top_logprobs"),
        (
            CHAT,
            {"tools": [{"type": "web_search"}], "stream_options": {"more": True}},
            "stream_options.more tools.web_search",
        ),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"], "hint": {}}]}]},
            "messages.content.hint",
        ),
        (
            RESPONSES,
            {"tools": [{"type": "file_search"}], "include": ["a"], "text": {"verbosity": "low"}},
            "include text.verbosity tools.file_search",
        ),
        (RESPONSES, {"input": [{"type": "web_search_call", "id": "w"}, *QUESTION]}, "input.web_search_call"),
        (
            MESSAGES,
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}], "stop_sequences": [""]},
            "tools.web_search_20250305",
        ),
        (
            OLLAMA,
            {"options": {"num_predict": 3.0, "num_ctx": 8192.0, "stop": [], "new": 1}, "keep_alive": "", "format": ""},
            "options.new options.num_ctx",
        ),
    ],
)
def test_habits_change_nothing(server, path, fields, ignored):
    answer, named = post(server, path, **fields)
    assert (prompt_tokens(answer), named) == (prompt_tokens(post(server, path)[0]), ignored.split())
    assert '"The capital' in json.dumps(answer)


@pytest.mark.parametrize("arguments", ['{"a": "7', [1], '{"a":' + "[" * 500 + "]" * 500 + "}"], ids=range(3))
def test_a_broken_call_in_the_history_is_shown_in_every_dialect(server, arguments):
    asked = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    chat = [*QUESTION, asked, {"role": "tool", "content": "Try again."}]
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": arguments}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Try again."}]}
    items = [
        {"type": "function_call", "name": "f", "arguments": arguments},
        {"type": "function_call_output", "output": "Try again."},
    ]
    tokens = post(server, "/tokenize", messages=chat)[0]["tokens"]
    assert "invalid_json" in post(server, "/detokenize", tokens=tokens)[0]["content"]
    for path, fields in (
        (OLLAMA, {"messages": chat}),
        (MESSAGES, {"messages": [*QUESTION, use, result]}),
        (RESPONSES, {"input": QUESTION + items}),
    ):
        assert prompt_tokens(post(server, path, **fields)[0]) == len(tokens)


def test_an_admin_route_still_refuses_a_mistyped_key(server):
    assert "wieght" in server.refused("/admin/split", {"name": "m", "weight": 1, "wieght": 1})


def test_half_an_emoji_is_replaced_wherever_it_hides(server):
    def asked(half):
        tool = {"function": {"name": "f", "parameters": {"description": half}}}
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps({"a": half})}}]}
        body = {"messages": [{"role": "user", "content": f"😀{half}"}, call, *QUESTION], "tools": [tool]}
        return post(server, "/tokenize", **body)[0]["tokens"]

    assert asked("\ud83d") == asked("\ufffd")
    assert post(server, RESPONSES, metadata={"a": "\ude00"})[0]["metadata"] == {"a": "\ufffd"}


def test_an_answer_may_use_the_rest_of_the_context(server):
    for most in (-1, 32_000, 2**31 - 1):
        usage = post(server, TEXT, model="short", max_tokens=most, ignore_eos=True)[0]["usage"]
        assert usage["total_tokens"] == 512
    asked = [{"role": "user", "content": "a" * 480}]
    assert (
        post(server, MESSAGES, model="short", messages=asked, max_tokens=999)[0]["stop_reason"]
        == "model_context_window_exceeded"
    )


@pytest.mark.parametrize("path", BASES)
def test_an_overflow_advises_only_what_the_dialect_has(server, path):
    long = [{"role": "user", "content": "a" * 600}]
    status, answer, _ = server.http(
        "POST",
        path,
        BASES[path]
        | {"model": "short", "messages": long, "input": long}
        | ({"prompt": "a" * 600} if path == TEXT else {}),
    )
    assert status == 400 and "prompt is too long: 6" in (message := json.dumps(answer))
    assert ("truncate_prompt_tokens" in message, "truncation" in message) == (path in (CHAT, TEXT), path == RESPONSES)


@pytest.mark.parametrize(
    ("path", "fields", "tokens"),
    [
        (CHAT, {"thinking_budget": 5, "max_tokens": 30}, 5),
        (CHAT, {"reasoning_effort": "minimal", "max_tokens": 300, "ignore_eos": True}, 256),
        (RESPONSES, {"reasoning": {"effort": "none"}, "max_output_tokens": 30}, 0),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 5}, "max_tokens": 30}, 5),
        (OLLAMA, {"think": False, "options": {"num_predict": 30}}, 0),
    ],
)
def test_a_thinking_budget_ends_the_reasoning(server, path, fields, tokens):
    letter = {"logit_bias": {str(byte_tokenizer().token_to_id("z")): 100}} if path == CHAT else {}
    answer, _ = post(server, path, model="short", **fields, **letter)
    if path == CHAT:
        message = answer["choices"][0]["message"]
        assert (message["reasoning_content"], set(message["content"])) == ("z" * tokens, {"z"})
    elif path == MESSAGES:
        assert [each["type"] for each in answer["content"]] == ["thinking", "text"]
        assert len(answer["content"][0]["thinking"]) <= tokens + 3 and answer["content"][0]["signature"]
    else:
        assert "thinking" not in answer.get("message", {}) and [each["type"] for each in answer.get("output", ())] in (
            [],
            ["message"],
        )
        assert answer.get("output") or answer["message"]["content"]


def test_a_turn_of_claude_code(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    marked = {"cache_control": {"type": "ephemeral"}}

    def turn(number, messages, **more):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{number}; cch={number}f;"}
        with client.beta.messages.stream(
            model="m",
            system=[billing, {"type": "text", "text": RULES, **marked}],
            messages=messages,
            tools=[
                {"name": "Weather", "input_schema": CITY},
                {"name": "Later", "input_schema": {}, "defer_loading": True},
            ],
            thinking={"type": "adaptive", "display": "omitted"},
            output_config={"effort": "high"},
            context_management={"edits": []},
            metadata={"user_id": "{}"},
            **more,
        ) as stream:
            return [each for each in stream if each.type == "input_json"], stream.get_final_message()

    history = [*QUESTION, {"role": "system", "content": [{"type": "text", "text": "It is Monday.", **marked}]}]
    pieces, first = turn(1, history, max_tokens=32_000, tool_choice={"type": "tool", "name": "Weather"})
    assert len(pieces) > 2 and [each.input for each in first.content] == [{"city": "Paris"}]
    found = [
        {"type": "tool_reference", "tool_name": "Later"},
        {"type": "document", "source": {"type": "text", "data": "Rain."}},
    ]
    result = [
        {"type": "tool_result", "tool_use_id": first.content[0].id, "content": found},
        {"type": "text", "text": "Go on."},
    ]
    usage = turn(
        2,
        [*history, {"role": "assistant", "content": first.content}, {"role": "user", "content": result}],
        max_tokens=2,
    )[1].usage
    assert usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.cache_read_input_tokens > 250
    [listed] = [each for each in client.models.list() if each.id == "m"]
    assert anthropic.types.ModelInfo.model_validate(listed.to_dict()).max_input_tokens == 8192


def test_a_turn_of_codex(server):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"},
    }
    group = {
        "type": "namespace",
        "name": "sky",
        "description": "Weather.",
        "tools": [{"type": "function", "name": "get", "parameters": CITY}],
    }
    body = {
        "model": "m",
        "tools": [group, patch, {"type": "web_search"}],
        "store": False,
        "extra_body": {"client_metadata": {}},
    }
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": each}]}
        for each in (RULES, "Be safe.")
    ]
    items += QUESTION
    for choice in ({"type": "function", "name": "get", "namespace": "sky"}, {"type": "custom", "name": "patch"}):
        *events, last = server.client.responses.create(input=items, tool_choice=choice, stream=True, **body)
        [call] = Response.model_validate(last.response.to_dict()).output
        streamed = "".join(each.delta for each in events if each.type.endswith(".delta"))
        if choice["type"] == "custom":
            assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", streamed) and streamed
        else:
            assert (call.namespace, call.name, call.arguments, streamed) == ("sky", "get", *['{"city": "Paris"}'] * 2)
        items += [call.to_dict(), {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Done."}]
    after = server.client.responses.create(input=items, max_output_tokens=1, **body).usage
    assert after.input_tokens_details.cached_tokens > last.response.usage.input_tokens - 16
    del body["store"]
    assert server.client.responses.input_tokens.count(input=items, **body).input_tokens == after.input_tokens


def test_stored_items_are_listed_and_can_be_referred_to(server):
    responses, options = server.client.responses, {"model": "m", "max_output_tokens": 7}
    first = responses.create(input=QUESTION[0]["content"], **options)
    chained = responses.create(input="Sure?", previous_response_id=first.id, **options)
    referring = [*QUESTION, {"type": "item_reference", "id": first.output[0].id}, {"role": "user", "content": "Sure?"}]
    assert responses.create(input=referring, **options).usage.input_tokens == chained.usage.input_tokens
    ResponseItemList.model_validate(server.ok("GET", f"/v1/responses/{chained.id}/input_items"))
    texts = [each.content[0].text for each in responses.input_items.list(chained.id, order="asc", limit=2)]
    assert texts == [QUESTION[0]["content"], first.output_text, "Sure?"]


def test_chats_free_form_and_allowed_tools(server):
    tools = [{"type": "custom", "custom": {"name": "say"}}, {"type": "function", "function": {"name": "other"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[:1]}}
    options = {"model": "m", "messages": QUESTION, "tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    [call] = server.client.chat.completions.create(**options).choices[0].message.tool_calls
    pieces = [
        piece.to_dict()
        for chunk in server.client.chat.completions.create(**options, stream=True)
        for piece in chunk.choices[0].delta.tool_calls or ()
    ]
    assert (call.custom.name, call.custom.input) == ("say", "".join(each["custom"]["input"] for each in pieces))


def test_a_schema_that_is_not_strict_is_relaxed_and_reported(server):
    schema = {"type": "array", "items": {"const": 1}, "uniqueItems": True, "minItems": 1, "maxItems": 1}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    answer, ignored = post(server, CHAT, response_format=form, max_tokens=9)
    assert (answer["choices"][0]["message"]["content"], ignored) == ("[1]", ["response_format.uniqueItems"])
    assert post(server, OLLAMA, format=schema, stream=True)[1] == ["format.uniqueItems"]


def test_a_call_that_is_cut_stays_unfinished_in_a_stream_and_is_left_out_otherwise(server):
    tool = {
        "type": "function",
        "name": "f",
        "parameters": {"properties": {"a": {"const": "long " * 50}}, "required": ["a"]},
    }
    options = {"model": "m", "input": QUESTION, "tools": [tool], "tool_choice": "required", "max_output_tokens": 30}
    [call] = [*server.client.responses.create(**options, stream=True)][-1].response.output
    assert call.status == "incomplete" and call.arguments.startswith('{"a": "long') and "}" not in call.arguments
    assert server.client.responses.create(**options).output == []


def test_ollamas_clients(server):
    client, options = ollama.Client(server.url), {"temperature": 0, "num_predict": 8}
    assert server.http("HEAD", "/")[0] == 200
    assert tuple(map(int, server.ok("GET", "/api/version")["version"].split("."))) >= (0, 13, 4)
    shown = client.show("short:latest")
    assert (
        shown.capabilities == ["completion", "tools", "thinking", "insert"] and client.show("ranker").capabilities == []
    )
    assert (shown.modelinfo["llama.context_length"], client.show("m").details.parameter_size) == (512, "134.52M")
    first = client.generate("m", QUESTION[0]["content"], options=options, logprobs=True, top_logprobs=2)
    assert "".join(each.token for each in first.logprobs) == first.response and len(first.logprobs[0].top_logprobs) == 2
    second = client.generate("m", "And of Norway?", context=first.context, options=options)
    history = [
        *QUESTION,
        {"role": "assistant", "content": first.response},
        {"role": "user", "content": "And of Norway?"},
    ]
    assert second.context[: second.prompt_eval_count] == post(server, "/tokenize", messages=history)[0]["tokens"]
    for _ in range(2):
        second = client.generate("m", "Again.", system="Be brief.", context=second.context, options=options)
        assert post(server, "/detokenize", tokens=second.context)[0]["content"].count("Be brief.") == 1
    long = post(server, OLLAMA, model="short", messages=history * 12)[0]
    assert long["truncated_tokens"] > 512 > long["prompt_eval_count"]
    assert server.http("POST", OLLAMA, {"model": "short", "messages": history * 9, "truncate": False})[0] == 400


def test_a_created_name_has_its_system_message(server):
    ollama.Client(server.url).create("terse", from_="m", system=RULES, parameters={"temperature": 0.5})
    own, given = [{"role": "system", "content": "Hi."}, *QUESTION], [{"role": "system", "content": RULES}, *QUESTION]
    for sent, meant in ((QUESTION, given), (own, own)):
        assert (
            prompt_tokens(post(server, MESSAGES, model="terse", messages=sent)[0])
            == post(server, "/tokenize", messages=meant)[0]["count"]
        )
    terse, plain = server.model("terse"), server.model("m")
    assert terse["version"] != plain["version"] and terse["pids"] == plain["pids"]


def test_tokenize_and_detokenize(server, small):
    text, reference = "Héllo 😀<|im_end|>", tokenizers.Tokenizer.from_file(str(small / "tokenizer.json"))
    tokens = post(server, "/tokenize", content=text)[0]["tokens"]
    assert tokens == reference.encode(text).ids == post(server, "/tokenize", prompt=text)[0]["tokens"]
    assert post(server, "/detokenize", tokens=tokens)[0]["content"] == text
    pieces = [
        each["piece"]
        for each in post(server, "/tokenize", content=text, with_pieces=True, parse_special=False)[0]["tokens"]
    ]
    assert b"".join(each.encode() if isinstance(each, str) else bytes(each) for each in pieces).decode() == text
    assert len(pieces) > len(tokens) and post(server, "/tokenize", model="ranker", prompt="a")[0]["tokens"] == [
        101,
        1037,
        102,
    ]
    assert "ids end at" in server.refused("/detokenize", {"model": "m", "tokens": [10**6]})


def test_the_middle_is_filled_in(server):
    tokens = post(server, "/tokenize", model="short", content="<|fim_prefix|>ab<|fim_suffix|>cd<|fim_middle|>")[0][
        "tokens"
    ]
    expected = post(server, TEXT, model="short", prompt=tokens, max_tokens=9)[0]["choices"][0]["text"]
    assert (
        post(server, TEXT, model="short", prompt="ab", suffix="cd", max_tokens=9)[0]["choices"][0]["text"] == expected
    )
    assert (
        post(server, "/infill", model="short", input_prefix="a", prompt="b", input_suffix="cd", n_predict=9)[0][
            "content"
        ]
        == expected
    )
    assert (
        ollama.Client(server.url).generate("short", "ab", "cd", options={"num_predict": 9}).response == expected != ""
    )
    assert "truncate" not in server.refused(TEXT, {"model": "short", "prompt": "a" * 600, "suffix": "b"})
    assert "no fill-in-the-middle tokens" in server.refused(TEXT, {"model": "m", "prompt": "a", "suffix": "b"})


def test_reranking_nothing_or_everything(server):
    asked = {"model": "ranker", "query": "When?", "top_n": 0}
    assert [
        len(post(server, "/rerank", **asked, documents=each)[0]["results"]) for each in ([], ["At nine.", "Red."])
    ] == [0, 2]
    assert post(server, "/embeddings", input=[])[0]["data"] == []
    assert server.refused("/rerank", asked | {"model": "absent", "documents": []}, 404)


def test_files_can_be_deleted_while_they_are_listed(server):
    made = [server.client.files.create(file=b"{}", purpose="batch").id for _ in range(5)]
    assert [server.client.files.delete(each.id).id for each in server.client.files.list(limit=2)] == made[::-1]


def test_a_failure_that_would_come_again_is_not_retried(server, tmp_path):
    (tmp_path / "fails.py").write_text(
        "from roundhouse.pipeline import *\nPipeline('p', op(ReadOp())(lambda _: 1 / 0))\n"
    )
    server.put("fails", tmp_path / "fails.py")
    with pytest.raises(openai.InternalServerError) as failure:
        server.client.with_options(max_retries=3).chat.completions.create(model="fails", messages=QUESTION)
    assert failure.value.request.headers["x-stainless-retry-count"] == "0"


@pytest.mark.anyio
async def test_a_silent_stream_has_a_heartbeat(monkeypatch):
    monkeypatch.setattr(limits, "HEARTBEAT_SECONDS", 0.001)
    bodies, heard = [], asyncio.Event()

    async def send(message):
        bodies.append(message.get("body"))
        if bodies[-1] == b"beat":
            heard.set()

    async def pieces():
        await heard.wait()
        yield b"text"

    await Stream(pieces(), "text/plain", heartbeat=lambda: b"beat")({}, None, send)
    await asyncio.sleep(0.01)
    assert bodies[1] == b"beat" and bodies[-2:] == [b"text", b""]
