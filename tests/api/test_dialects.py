"""Tools, structured output and the other dialects, each through its stock client."""

import json
import re
import shutil
import string
import subprocess
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import ollama
import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

from tests.checkpoints import byte_tokenizer, edit
from tests.samples import MINI
from tests.schemas import SCHEMAS
from tests.servers import Server, command, wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Gives a city's weather.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WEATHER}]
SCRIPT = """<think>\nTwo cities.\n</think>\n\nLooking.
<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>
<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>"""


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    capital: bool


@pytest.fixture(scope="module")
def server(new_home, small, tiny, tmp_path_factory):
    shutil.copytree(tiny, thinker := tmp_path_factory.mktemp("m") / "m")
    (thinker / "chat_template.jinja").write_text("{{ messages | tojson }}{{ tools | tojson }}{# <tool_call> #}<think>")
    with Server(new_home(), f"m={small}", f"tiny={tiny}", f"mini={MINI}", f"thinker={thinker}") as server:
        server.url = f"http://127.0.0.1:{server.port}"
        yield server


def chat(server, model="m", messages=QUESTION, **options):
    return server.client.chat.completions.create(model=model, messages=messages, **options)


def both_ways(server, model="m", **options):
    """The answer, which must be the same streamed."""
    [whole] = chat(server, model, **options).choices
    chunks = [chunk.choices[0] for chunk in chat(server, model, stream=True, **options)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == (whole.message.content or "")
    calls = []
    for piece in (call for chunk in chunks for call in chunk.delta.tool_calls or ()):
        calls += [{"name": piece.function.name, "arguments": "", "pieces": 0}] * bool(piece.id)
        calls[piece.index]["arguments"] += piece.function.arguments
        calls[piece.index]["pieces"] += 1
    assert all(call.pop("pieces") > 2 for call in calls)
    assert calls == [call.function.to_dict() for call in whole.message.tool_calls or ()]
    assert chunks[-1].finish_reason == whole.finish_reason
    return whole


@pytest.mark.long
def test_two_hundred_sampled_answers_validate(server):
    def sample(schema):
        form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        return chat(server, "tiny", n=10, temperature=1.5, seed=1, response_format=form).choices

    with ThreadPoolExecutor(4) as clients:
        for schema, choices in zip(SCHEMAS, clients.map(sample, SCHEMAS), strict=True):
            for choice in choices:
                assert choice.finish_reason == "stop"
                jsonschema.validate(json.loads(choice.message.content), schema)
            assert len({choice.message.content for choice in choices}) > 1


def test_objects_patterns_choices_and_parsing(server):
    assert isinstance(
        server.client.chat.completions.parse(model="m", messages=QUESTION, response_format=City)
        .choices[0]
        .message.parsed,
        City,
    )
    form = {"type": "json_object"}
    assert isinstance(json.loads(both_ways(server, response_format=form, max_tokens=99).message.content), dict)
    assert (
        both_ways(server, extra_body={"structured_outputs": {"choice": ["Oslo", "Paris"]}}).message.content == "Paris"
    )
    text = (
        server.client.completions.create(model="tiny", prompt="a", extra_body={"guided_regex": r'\d{2}/"[a-c]'})
        .choices[0]
        .text
    )
    assert re.fullmatch(r'\d{2}/"[a-c]', text)


def strictly(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (strictly({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (strictly({"not": {"type": "null"}}), '"not"'),
        ({"guided_json": {"$ref": "http://127.0.0.1:9/a.json"}}, "cannot be enforced"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        (strictly({"x-guidance": {"lenient": True}, "if": {}}), '"if"'),
        ({"guided_regex": "("}, "guided_regex cannot be enforced"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "Give one"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "not among the tools"),
        ({"tools": [{"function": {"name": "f", "parameters": {"not": {}}, "strict": True}}]}, '"not"'),
    ],
)
def test_what_cannot_be_enforced_is_a_400(server, fields, cause):
    assert cause in server.refused(
        "/v1/chat/completions", {"model": "tiny", "messages": QUESTION, "stream": True} | fields
    )


def test_a_forced_call_from_a_model_with_no_tool_template_and_its_round_trip(server):
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    asked = both_ways(server, **options)
    [call] = asked.message.tool_calls
    assert (asked.finish_reason, asked.message.content, json.loads(call.function.arguments)) == (
        "tool_calls",
        None,
        {"city": "Paris"},
    )
    history = [*QUESTION, asked.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
    assert chat(server, messages=history, tools=TOOLS, max_tokens=3).usage.prompt_tokens > 120
    cut = both_ways(server, max_tokens=12, **options)
    assert (cut.finish_reason, cut.message.content, cut.message.tool_calls) == ("length", "", None)


def test_two_calls_and_reasoning_in_one_answer(server):
    """The model is too small to call tools by itself, so it is held to what a larger one would write."""
    answer = both_ways(
        server,
        "tiny",
        tools=TOOLS,
        extra_body={"guided_choice": [SCRIPT]},
        logit_bias={str(byte_tokenizer().token_to_id("h")): 100},
    )
    assert (answer.message.reasoning_content, answer.message.content) == ("Two cities.", "Looking.")
    assert [json.loads(call.function.arguments)["city"] for call in answer.message.tool_calls] == ["Paris", "Oslo"]


def test_ollama(server):
    client, options = ollama.Client(server.url), {"temperature": 0, "num_predict": 7, "num_ctx": 4096}
    whole = client.chat("m:latest", QUESTION, options=options)
    assert (whole.message.content, whole.done_reason, whole.eval_count) == (ANSWER, "length", 7)
    assert "".join(part.message.content for part in client.chat("m", QUESTION, stream=True, options=options)) == ANSWER
    assert client.generate("m", QUESTION[0]["content"], options=options).response == ANSWER
    assert client.generate("m", "one, two, three,", raw=True, options={"stop": [","]}).response == " four"
    City.model_validate_json(client.chat("m", QUESTION, format=City.model_json_schema()).message.content)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]}
    history = [*QUESTION, call, {"role": "tool", "tool_name": "weather", "content": "Snow."}]
    assert client.chat("m", history, tools=TOOLS, options={"num_predict": 1}).prompt_eval_count > 120
    [vector] = [each.embedding for each in server.client.embeddings.create(model="mini", input="Hi").data]
    assert client.embed("mini", ["Hi"]).embeddings == [vector] and client.embeddings("mini", "Hi").embedding == vector
    assert client.show("m").capabilities == ["completion", "tools"] and server.ok("GET", "/api/version")["version"]
    for wrong, status, cause in (
        ({"model": "absent"}, 404, "no model"),
        ({"options": {"mirostat": 2}}, 400, "mirostat"),
        ({"keep_alive": "soon"}, 400, "keep_alive"),
    ):
        with pytest.raises(ollama.ResponseError, match=cause) as failure:
            client.chat(**{"model": "m", "messages": QUESTION} | wrong)
        assert failure.value.status_code == status


def test_ollama_manages_models(server):
    client = ollama.Client(server.url)

    def loaded():
        return {each.model: each.expires_at.year for each in client.ps().models}

    assert client.copy("tiny", "twin").status == "success"
    digests = {each.model: each.digest for each in client.list().models}
    assert digests["twin"] == digests["tiny"] != digests["m"]
    client.generate("twin", "a", options={"num_predict": 1}, keep_alive="1h30m")
    assert loaded()["twin"] < 2100 < loaded()["m"]
    client.generate("twin", "a", options={"num_predict": 1}, keep_alive=0)
    wait_for(lambda: server.model("twin")["state"] == "unloaded")
    assert client.generate("twin", keep_alive=-1).done_reason == "load" and "twin" in loaded()
    assert client.chat("twin", [], keep_alive=0).done_reason == "unload" and "twin" not in loaded()
    assert client.delete("twin").status == "success"
    assert [each.status for each in client.pull(f"hf.co/{MINI}", stream=True)][-1] == "success"
    assert client.pull(f"hf.co/{MINI}", insecure=True).status == "success"
    assert client.embed(f"hf.co/{MINI}", "Hi").embeddings and "twin" not in [
        each.model for each in client.list().models
    ]
    with pytest.raises(ollama.ResponseError, match="pulls from Hugging Face"):
        client.pull("llama3")


def prompt_of(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_anthropic(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    asked = {"model": "m", "messages": QUESTION}
    whole = client.messages.create(max_tokens=30, stop_sequences=["Paris"], **asked)
    assert (whole.content[0].text, whole.stop_reason, whole.stop_sequence) == (
        "The capital of France is ",
        "stop_sequence",
        "Paris",
    )
    assert client.messages.count_tokens(**asked).input_tokens == prompt_of(whole)
    with client.messages.stream(max_tokens=7, **asked) as stream:
        assert "".join(stream.text_stream) == ANSWER
        assert stream.get_final_message().stop_reason == "max_tokens"
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    assert client.messages.create(model="m", messages=begun, max_tokens=1).content[0].text == " Paris"
    tools = [{"name": "weather", "input_schema": PARAMETERS}]
    with client.messages.stream(
        max_tokens=99, tools=tools, tool_choice={"type": "any", "disable_parallel_tool_use": True}, **asked
    ) as stream:
        [use] = (message := stream.get_final_message()).content
    assert (message.stop_reason, use.name, use.input) == ("tool_use", "weather", {"city": "Paris"})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "Rain."}]}
    history = [*QUESTION, {"role": "assistant", "content": message.content}, result]
    after = client.messages.create(model="m", messages=history, tools=tools, max_tokens=2, system="Be brief.")
    assert after.usage.output_tokens == 2
    assert prompt_of(after) > prompt_of(message) + message.usage.output_tokens
    thought = client.messages.create(model="thinker", messages=QUESTION, max_tokens=40)
    assert [block.type for block in thought.content] == ["thinking"]
    with pytest.raises(anthropic.NotFoundError) as failure:
        client.messages.create(model="absent", messages=QUESTION, max_tokens=1)
    assert failure.value.body["error"]["type"] == "not_found_error"


def test_responses(server):
    responses = server.client.responses
    first = responses.create(model="m", input=QUESTION[0]["content"], max_output_tokens=7)
    assert (first.output_text, first.status, first.incomplete_details.reason) == (
        ANSWER,
        "incomplete",
        "max_output_tokens",
    )
    assert responses.retrieve(first.id) == first
    second = responses.create(
        model="m", input="And of Norway?", previous_response_id=first.id, max_output_tokens=9, store=False
    )
    history = [*QUESTION, {"role": "assistant", "content": ANSWER}, {"role": "user", "content": "And of Norway?"}]
    assert second.output_text == chat(server, messages=history, max_tokens=9).choices[0].message.content
    with responses.stream(model="m", input=QUESTION, text_format=City) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == City.model_validate_json("".join(deltas))
    tools = [{"type": "function", **WEATHER}]
    with responses.stream(
        model="m", input=QUESTION, tools=tools, tool_choice={"type": "function", "name": "weather"}
    ) as stream:
        [call] = (asked := stream.get_final_response()).output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    result, options = (
        {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."},
        {"tools": tools, "max_output_tokens": 4},
    )
    chained = responses.create(model="m", input=[result], previous_response_id=asked.id, **options)
    replayed = responses.create(model="m", input=[*QUESTION, call, result], **options)
    assert (chained.output_text, chained.usage.input_tokens) == (replayed.output_text, replayed.usage.input_tokens)
    responses.delete(first.id)
    for gone in (first.id, second.id):
        with pytest.raises(openai.NotFoundError):
            responses.create(model="m", input="a", previous_response_id=gone)


def test_a_stored_response_belongs_to_its_key(home, tiny):
    keys = [json.loads(command(home, "keys", "create", name, "--json").stdout)["key"] for name in "ab"]
    with Server(home, f"m={tiny}", key=keys[0]) as server:
        path = f"/v1/responses/{server.client.responses.create(model='m', input='a', max_output_tokens=1).id}"
        assert [server.http("GET", path, None, {"Authorization": f"Bearer {key}"})[0] for key in keys] == [200, 404]
        assert server.http("GET", "/api/tags")[0] == 200
        assert server.http("DELETE", "/api/delete", {"model": "m"})[:2] == (
            403,
            {"error": "This route needs an admin key."},
        )


def test_langchain(server):
    place = {"base_url": f"{server.url}/v1", "api_key": "none"}
    model = ChatOpenAI(model="m", temperature=0, max_tokens=60, **place)
    assert "".join(chunk.content for chunk in model.stream(QUESTION, max_tokens=7)) == ANSWER
    assert model.bind_tools(TOOLS, tool_choice="weather").invoke(QUESTION).tool_calls[0]["args"] == {"city": "Paris"}
    assert isinstance(model.with_structured_output(City).invoke(QUESTION), City)
    assert len(OpenAIEmbeddings(model="mini", check_embedding_ctx_length=False, **place).embed_query("Hi")) == 384


@pytest.mark.skipif(not shutil.which("npm"), reason="Node.js is not installed")
def test_nodes_openai_package(server, tmp_path):
    subprocess.run(
        ["npm", "install", "--prefix", tmp_path, "--no-audit", "--ignore-scripts", "openai@6"],
        check=True,
        capture_output=True,
    )
    (tmp_path / "main.mjs").write_text(f"""
    import OpenAI from "openai";
    const client = new OpenAI({{baseURL: "{server.url}/v1", apiKey: "none"}});
    const asked = {{model: "m", messages: {json.dumps(QUESTION)}}};
    const text = await client.chat.completions.stream({{...asked, max_tokens: 7}}).finalContent();
    const forced = {{...asked, tools: {json.dumps(TOOLS)}, tool_choice: "required", parallel_tool_calls: false}};
    const message = await client.chat.completions.stream(forced).finalMessage();
    const {{data}} = await client.embeddings.create({{model: "mini", input: "Hi"}});
    console.log(JSON.stringify([text, JSON.parse(message.tool_calls[0].function.arguments), data[0].embedding.length]));
    """)
    result = subprocess.run(["node", tmp_path / "main.mjs"], capture_output=True, text=True)
    assert json.loads(result.stdout or "0") == [ANSWER, {"city": "Paris"}, 384], result.stderr


def test_a_merged_model_stops_at_the_end_of_its_turn(server, small, tmp_path):
    for path in small.glob("*.*"):
        shutil.copy(path, tmp_path) if path.suffix == ".json" else (tmp_path / path.name).symlink_to(path)
    for name in ("config.json", "generation_config.json"):
        edit(tmp_path / name, eos_token_id=0)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        edit(tmp_path / name, eos_token="<|endoftext|>")
    server.put("merged", tmp_path)
    greeting = [{"role": "user", "content": "Hello!"}]
    [merged], [plain] = (chat(server, name, greeting, max_tokens=99).choices for name in ("merged", "m"))
    assert (merged.message.content, merged.finish_reason) == (plain.message.content, "stop")
    server.ok("DELETE", "/admin/models/merged")


def test_ollamas_repeat_last_n(server):
    def text(**options):
        body = {"model": "tiny", "prompt": string.printable + "Once upon a time " * 9, "raw": True, "stream": False}
        return server.ok("POST", "/api/generate", body | {"options": {"num_predict": 99, **options}})["response"]

    assert text(repeat_penalty=9, repeat_last_n=0) == text() != text(repeat_penalty=9)
    assert (
        text(repeat_penalty=9, repeat_last_n=64) == text(repeat_penalty=9) != text(repeat_penalty=9, repeat_last_n=-1)
    )
