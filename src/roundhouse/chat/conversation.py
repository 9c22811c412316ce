"""Fits any conversation to what a chat template takes. No text is lost, and what the template takes stays as it is."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from roundhouse.chat.formats import TAUGHT
from roundhouse.chat.traits import REASONING_KEYS, Traits, Turn
from roundhouse.core.formats.json_schema import types_of
from roundhouse.core.messages import Message

_FILLER = "..."  # of a turn that only keeps two others apart
_NO_RESULT, _NO_CALL = "This call has no result.", "The result of an earlier tool call:"


def turn_of(message: Message) -> Turn:
    """As templates read it."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.values()}}
        for call in message.tool_calls
    ]
    return replace(message, tool_calls=()).as_dict() | ({"tool_calls": calls} if calls else {})


def fit(turns: Sequence[Turn], tools: Sequence[Any], traits: Traits) -> tuple[list[Turn], list[Any] | None]:
    """The template's `messages` and `tools`."""
    turns = _with_results_in_place(turns, traits.calls.id_length)
    if tools and traits.calls is TAUGHT:
        turns, tools = _with_lesson(turns, tools), []
    last_question = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    turns = [_with_reasoning(turn, traits, current=index > last_question) for index, turn in enumerate(turns)]
    turns = _with_systems_in_place(list(_with_calls_as_shown(turns, traits)), traits)
    offered = [tool if traits.any_schema else _plainly_described(tool) for tool in tools]
    return _in_turn(turns, traits), offered or None


def _with_results_in_place(turns: Sequence[Turn], id_length: int | None) -> list[Turn]:
    """Each call is followed by one result. A result that answers no call is the user's to report."""
    calls = [(at, call) for at, turn in enumerate(turns) for call in turn.get("tool_calls", ())]
    answers = _match_results(turns, calls)
    numbers, used, matched = count(), set[str](), set(answers.values())
    placed: list[Turn] = []
    for at, turn in enumerate(turns):
        if turn["role"] == "tool":
            placed += [] if at in matched else [_joined([{"content": _NO_CALL}, turn], {"role": "user"}, "\n")]
            continue
        own, results = [], list[Turn]()
        for call in turn.get("tool_calls", ()):
            number, identity = next(numbers), call["id"]
            if not identity or identity in used or len(identity) != (id_length or len(identity)):
                identity = f"call{number:05}"
            used.add(identity)
            own.append({**call, "id": identity})
            if number in answers or at + 1 < len(turns):
                result = turns[answers[number]] if number in answers else {"role": "tool", "content": _NO_RESULT}
                results.append({**result, "tool_call_id": identity, "name": call["function"]["name"]})
        placed += [{**turn, "tool_calls": own} if own else turn, *results]
    return placed


def _match_results(turns: Sequence[Turn], calls: Sequence[tuple[int, Any]]) -> dict[int, int]:
    """The place of each call's result, by the call's number. Ids may repeat, or be missing, as with Ollama."""
    answers, numbers, unmatched = dict[int, int](), count(), list[tuple[int, list[int]]]()
    by_id, latest = defaultdict[str, list[int]](list), list[int]()
    for at, turn in enumerate(turns):
        if turn.get("tool_calls"):
            latest = [next(numbers) for _ in turn["tool_calls"]]
            for number in reversed(latest):
                by_id[calls[number][1]["id"]].append(number)
        elif turn["role"] == "tool" and (identity := turn.get("tool_call_id")) and by_id[identity]:
            answers[by_id[identity].pop()] = at
        elif turn["role"] == "tool":
            unmatched.append((at, latest))
    for at, before in unmatched:
        identity, name = turns[at].get("tool_call_id"), turns[at].get("name")
        named = [number for number in before if calls[number][1]["function"]["name"] == name]
        candidates = (*(by_id[identity] if identity else ()), *named, *before)
        if (found := next((each for each in candidates if each not in answers), None)) is not None:
            answers[found] = at
    return answers


def _reported(result: Turn) -> Turn:
    return _joined([{"content": "<tool_response>"}, result, {"content": "</tool_response>"}], {"role": "user"}, "\n")


def _with_lesson(turns: Sequence[Turn], tools: Sequence[Any]) -> list[Turn]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = TAUGHT.written([("its name", {})]).replace("{}", "{...}")
    lesson = {"role": "system", "content": f"You can use these tools:\n{listed}\n\nTo use one, write:\n{example}"}
    return [_joined([turns[0], lesson], turns[0]), *turns[1:]] if turns[0]["role"] == "system" else [lesson, *turns]


def _with_reasoning(turn: Turn, traits: Traits, *, current: bool) -> Turn:
    """Models are trained to see only the reasoning since the user's last message. Most templates see to that."""
    if not (reasoning := turn.get("reasoning_content")):
        return turn
    if traits.shows_reasoning or not (traits.reasoning and current):
        return {**dict.fromkeys(REASONING_KEYS, reasoning), **turn}
    return _joined([{"content": traits.reasoning.written(reasoning)}, turn], _without(turn, *REASONING_KEYS), "")


def _with_calls_as_shown(turns: Sequence[Turn], traits: Traits) -> Iterator[Turn]:
    waiting: list[Turn] = []  # further calls of a turn, each of which must follow the result of the one before
    for turn in turns:
        calls = turn.get("tool_calls", ())
        if turn["role"] == "tool":
            yield turn if traits.tool_role else {**_reported(turn), "joins": True}
            yield from waiting[:1]
            del waiting[:1]
        elif calls and traits.shows_calls == "none":
            written = traits.calls.written(
                [(each["function"]["name"], each["function"]["arguments"]) for each in calls]
            )
            gap = "" if str(turn["content"]).endswith("\n") else "\n"
            yield _joined([turn, {"content": written}], _without(turn, "tool_calls"), gap)
        elif calls:
            if turn["content"] and traits.text_with_calls == "before":
                yield _without(turn, "tool_calls", *REASONING_KEYS)
                turn = {**turn, "content": ""}
            elif turn["content"] and traits.text_with_calls == "in reasoning" and "reasoning_content" in turn:
                both = f"{turn['reasoning_content']}\n\n{turn['content']}"
                turn = {**turn, **dict.fromkeys(REASONING_KEYS, both), "content": ""}
            if traits.shows_calls == "one":
                waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
            yield {**turn, "tool_calls": calls[:1]} if waiting else turn
        else:
            yield turn
    yield from waiting


def _with_systems_in_place(turns: Sequence[Turn], traits: Traits) -> Sequence[Turn]:
    """One that cannot stay joins a user's turn beside it. Moved to the start, it would spoil the prefix cache."""
    if traits.system == "anywhere":
        return turns
    leading = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    leading *= traits.system == "first"
    later = ({**turn, "role": "user", "joins": True} if turn["role"] == "system" else turn for turn in turns[leading:])
    return [*([_joined(turns[:leading], turns[0])] if leading else []), *later]


def _in_turn(turns: Sequence[Turn], traits: Traits) -> list[Turn]:
    """A turn that `joins` was made the user's here, and is one with the user's turns around it."""
    groups: list[list[Turn]] = []
    for turn in turns:
        role, last = turn["role"], groups[-1][-1] if groups else {"role": "system"}
        repeats = role == last["role"] and role in ("user", "assistant")
        has_calls = "tool_calls" in turn or "tool_calls" in last
        if repeats and not has_calls and (not traits.repeated_roles or "joins" in turn or "joins" in last):
            groups[-1].append(turn)
            continue
        too_soon = role == "assistant" and not traits.assistant_first and all(g[0]["role"] == "system" for g in groups)
        if too_soon or (repeats and not traits.repeated_roles):
            groups.append([{"role": "user", "content": _FILLER}])
        elif role == "user" and last["role"] == "tool" and not traits.user_after_tool:
            groups.append([{"role": "assistant", "content": _FILLER}])
        groups.append([turn])
    placed = [_without(_joined(group, {**group[-1], **_reasoning_of(group)}), "joins") for group in groups]
    if not traits.no_user and not any(turn["role"] == "user" for turn in placed):
        leading = next((index for index, turn in enumerate(placed) if turn["role"] != "system"), len(placed))
        placed.insert(leading, {"role": "user", "content": _FILLER})
    return [
        turn if turn["content"] or "tool_calls" in turn or traits.empty_turns else {**turn, "content": _FILLER}
        for turn in placed
    ]


def _reasoning_of(turns: Sequence[Turn]) -> dict[str, str]:
    thoughts = [turn["reasoning_content"] for turn in turns if "reasoning_content" in turn]
    return dict.fromkeys(REASONING_KEYS, "\n\n".join(thoughts)) if thoughts[: len(turns) - 1] else {}


def _plainly_described(tool: Any) -> Any:
    """Some templates walk a schema, and fail on what they do not expect. Here that is part of a description."""
    schema, properties = tool["function"]["parameters"], {}
    for key, each in schema["properties"].items() if isinstance(schema.get("properties"), dict) else ():
        kinds = types_of(each, schema) & {"string", "integer", "number", "boolean", "array", "object"}
        properties[key] = {"type": min(kinds, default="string"), "description": json.dumps(each, ensure_ascii=False)}
    rest = {key: value for key, value in schema.items() if key not in ("type", "properties", "required")}
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    parameters = {"type": "object", "properties": properties, "required": list(map(str, required))}
    description = f"{tool['function']['description']} {json.dumps(rest, ensure_ascii=False) if rest else ''}".strip()
    return {**tool, "function": {**tool["function"], "description": description, "parameters": parameters}}


def _without(turn: Turn, *keys: str) -> Turn:
    return {key: value for key, value in turn.items() if key not in keys}


def _joined(turns: Sequence[Turn], like: Turn, separator: str = "\n\n") -> Turn:
    contents = [turn["content"] for turn in turns if turn["content"]]
    if all(isinstance(each, str) for each in contents):
        return {**like, "content": separator.join(contents)}
    parts = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents)
    return {**like, "content": [part for each in parts for part in each]}
