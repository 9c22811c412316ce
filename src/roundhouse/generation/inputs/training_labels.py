"""Which tokens of an example are learned. Training and scoring both come here, and prompts are the serving ones."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from roundhouse.chat.parsing.output_parser import OutputParser
from roundhouse.chat.template import ChatTemplate
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.examples import conversation_of, is_learned, tools_of, with_reasoning_apart
from roundhouse.core.messages import Message
from roundhouse.core.tools import Tool, is_json_object
from roundhouse.generation.inputs.input_processor import InputProcessor


@dataclass(frozen=True)
class Segment:
    tokens: list[int]
    labels: list[int]  # the positions of the tokens to predict
    weights: list[float] = field(default_factory=list)  # of the labels, unless all are 1
    pair: int | None = None  # of answers that it belongs to, of which the rejected one has negative weights
    anchors: list[float] | None = None  # log-probabilities to hold its labels at; empty until a trainer has found them


def segments_of(example: Mapping[str, Any], processor: InputProcessor, longest: int) -> list[Segment]:
    if "text" in example:
        tokens = processor.tokenizer.encode(example["text"], add_special=True) + processor.end_tokens[:1]
        # Windows overlap by the one token that each begins with, so every later token is predicted once.
        windows = [tokens[start : start + longest] for start in range(0, len(tokens) - 1, longest - 1)]
        return [Segment(window, list(range(1, len(window)))) for window in windows]

    messages, tools, segments = conversation_of(example["messages"]), tools_of(example), list[Segment]()
    for index, turn in enumerate(example["messages"]):
        if is_learned(turn):
            prompt, answer = _turn(messages[: index + 1], tools, example.get("template_options", {}), processor)
            answer = answer[:-1] if turn.get("unfinished") else answer
            labels, weights = list(range(len(prompt), len(prompt) + len(answer))), [turn.get("weight", 1)] * len(answer)
            # Turns share a segment unless the template rewrites earlier ones, as those that drop reasoning do.
            if segments and prompt[: len(segments[-1].tokens)] == segments[-1].tokens:
                labels, weights = segments[-1].labels + labels, segments.pop().weights + weights
            segments.append(Segment(prompt + answer, labels, weights))
            if (size := len(segments[-1].tokens)) > longest:
                raise InvalidRequest(f"it has {size} tokens, and the limit is {longest}")
    return [replace(each, weights=[]) if set(each.weights) == {1} else each for each in segments]


def takes_reasoning(chat: ChatTemplate, options: Mapping[str, Any]) -> bool:
    """Whether the model has a format for it, and is let to use that."""
    if not chat.traits(tools=False).reasoning or options.get("enable_thinking") is False:
        return False
    return chat.begun(chat.render([Message("user", ["Hello"])], options))[1] != "reasoned"


def _turn(
    messages: Sequence[Message], tools: Sequence[Tool], options: Mapping[str, Any], processor: InputProcessor
) -> tuple[list[int], list[int]]:
    """The tokens that a server would be given for the last turn, and those it should answer with, through the end."""
    chat, ends, last = processor.chat, processor.answer_ends, messages[-1]
    last = with_reasoning_apart(last) if chat.traits(tools=False).reasoning else last
    if last.reasoning and not takes_reasoning(chat, options):
        last = replace(last, reasoning="")
    if last.tool_calls and (end := chat.traits(tools=True).calls.end) in processor.tokenizer.special:
        ends = [processor.tokenizer.special[end], *ends]
    prompt = chat.encode(before := chat.render(messages[:-1], options, tools))

    def forms() -> Iterator[list[int]]:
        """As the template writes it, which is what the model was trained on; or else by the model's formats."""
        whole = chat.render([*messages[:-1], last], {**options, "add_generation_prompt": False}, tools)
        if (tokens := chat.encode(whole))[: len(prompt)] == prompt:
            yield tokens[len(prompt) :]
        elif whole.startswith(before):  # a token would span the prompt's end, which generation cannot produce
            yield chat.encode(whole[len(before) :])
        yield chat.encode(chat.answered(before, last))

    for answer in forms():
        stop = next((index for index, token in enumerate(answer) if token in ends), None)
        if not prompt or not answer[:stop]:
            raise InvalidRequest("the model's chat template leaves its prompt or its answer empty")
        is_plain = not (last.tool_calls or last.reasoning or chat.begun(before)[1] == "reasoning")
        if is_plain or _is_read_as(with_reasoning_apart(last), answer[:stop], before, tools, chat):
            return prompt, answer + ends[:1] if stop is None else answer[: stop + 1]
    raise InvalidRequest(
        "the model's format cannot hold one of its answers, such as one with several calls, or words beside a call"
    )


def _is_read_as(answer: Message, tokens: Sequence[int], prompt: str, tools: Sequence[Tool], chat: ChatTemplate) -> bool:
    """Whether serving would find this reasoning, this text and these calls in the tokens."""
    schemas = {tool.name: tool.schema() for tool in tools}
    parser = OutputParser(chat.traits(tools=bool(tools)).calls, chat.reasoning, schemas, chat.begun(prompt)[1])
    found, calls = {"reasoning": "", "text": ""}, list[list[str]]()
    for kind, text in parser.end(b"".join(map(chat.tokenizer.piece, tokens)).decode(errors="replace"), cut=False):
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            found[kind] += text
    read = [(name, is_json_object(arguments) and json.loads(arguments)) for name, arguments in calls]
    has_texts = answer.reasoning.strip() in found["reasoning"] and answer.text.strip() in found["text"]
    return has_texts and read == [(call.name, call.values()) for call in answer.tool_calls]
