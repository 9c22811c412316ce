"""A conversation's turns and tools, from the shapes that trainers and APIs have for them to OpenAI's."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.tables import plain
from roundhouse.core.tools import Tool, Tools
from roundhouse.training.data.columns import REASONING
from roundhouse.training.data.marks import is_mark, weight_of
from roundhouse.training.data.values import as_json, is_blank, text_of, unpacked

Turn = dict[str, Any]

_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "customer", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "agent"),
    "call": ("functioncall", "toolcall"),
    "tool": ("tool", "function", "observation", "toolresponse", "functionresponse", "toolresult", "ipython"),
}
_ROLES = {name: role for role, names in _SPELLINGS.items() for name in names}
_MEDIA = {f"{kind}{end}" for kind in ("image", "picture", "video", "audio") for end in ("", "s", "url", "path")}


@dataclass
class Keys:
    """What becomes of the keys that are no part of an example."""

    ignored: set[str]  # on request
    unused: Counter[str] = field(default_factory=Counter)

    def heeded(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if plain(str(key)) not in self.ignored}

    def weight(self, others: Mapping[str, Any]) -> float:
        inner = [each for key, each in others.items() if plain(key) in ("meta", "metadata") and isinstance(each, dict)]
        return weight_of(others) * (weight_of(self.heeded(inner[0])) if inner else 1)

    def leave(self, others: Mapping[str, Any], where: str = "", *, marks_too: bool = False) -> None:
        for key, value in others.items():
            if not is_blank(value) and plain(key) in _MEDIA:
                raise InvalidRequest(f"it has pictures or recordings, in {key!r:.40}, and only text can be learned")
            if not is_blank(value) and (marks_too or not is_mark(key)):
                self.unused[f"{key!r:.40}{where}"] += 1


def read_turns(given: Any, keys: Keys) -> list[Turn]:
    if not isinstance(given, list) or not 0 < len(given) <= limits.MESSAGES:
        raise InvalidRequest(f"its conversation is not a list of 1 to {limits.MESSAGES} turns")
    turns: list[Turn] = []
    for number, each in enumerate((turn for item in given for turn in _unpaired(item)), 1):
        for turn in _read_turn(each, f"turn {number}", keys):
            if turn["role"] != "call":
                turns.append(turn)
            elif turns and turns[-1]["role"] == "assistant":  # several calls, or words and then a call, are one answer
                weights = {"weight": min(one.get("weight", 1) for one in (turn, turns[-1]))}
                turns[-1] |= {"tool_calls": [*turns[-1].get("tool_calls", ()), *turn["tool_calls"]]}
                turns[-1] |= weights if weights["weight"] != 1 else {}
            else:
                turns.append(turn | {"role": "assistant"})
    return turns


def _unpaired(item: Any) -> list[Any]:
    """A question and its answer may be one item: a list of two, or an object with a key for each."""
    if isinstance(item, list | tuple) and len(item) == 2:
        return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
    if isinstance(item, dict) and not {"role", "from"} & {plain(str(key)) for key in item}:
        said = [{"role": key, "content": value} for key, value in item.items() if plain(str(key)) in _ROLES]
        rest = {key: value for key, value in item.items() if plain(str(key)) not in _ROLES}
        return [*said[:-1], rest | said[-1]] if said else [item]
    return [item]


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Removes the first of these keys that has a value."""
    key = next((key for name in names for key in fields if plain(key) == name and not is_blank(fields[key])), None)
    return None if key is None else fields.pop(key)


def _read_turn(given: Any, where: str, keys: Keys) -> Iterator[Turn]:
    """Anthropic's has the results of tools inside the user's turn, so it may become several."""
    if not isinstance(given, dict):
        raise InvalidRequest(f"{where} is not an object")
    rest = {str(key): value for key, value in keys.heeded(given).items()}
    spelt, content = _take(rest, "role", "from", "speaker"), _take(rest, "content", "value", "text", "parts", "refusal")
    if not (role := _ROLES.get(plain(str(spelt)))):
        raise InvalidRequest(f"{where} has the unknown role {spelt!r:.40}")
    calls, thoughts, results = [], list[Any](), list[Turn]()
    if role == "call":
        calls, content = read_calls(content, where), None
    elif role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = as_json(content)
    elif isinstance(content, dict | list):
        content, thoughts, calls, results = _read_parts(
            content if isinstance(content, list) else [content], where, keys
        )
    if role == "assistant":
        calls += read_calls(_take(rest, "toolcalls", "functioncall"), where)
        thoughts = [_take(rest, *REASONING) or "\n\n".join(thoughts)]
    yield from results
    may_be_empty = role in ("tool", "system") or calls or results
    turn: Turn = {"role": role, "content": "" if may_be_empty and is_blank(content) else text_of(content, where)}
    optional = {
        "reasoning_content": "".join(text_of(each, f"reasoning in {where}") for each in thoughts if each),
        "name": _take(rest, "name", "toolname"),
        "tool_call_id": role == "tool" and _take(rest, "toolcallid"),
    }
    turn |= {key: str(value) for key, value in optional.items() if value} | ({"tool_calls": calls} if calls else {})
    is_answer = role in ("assistant", "call")
    if is_answer and (weight := keys.weight(rest)) != 1:
        turn["weight"] = weight or 0
    keys.leave(rest, " in turns" if is_answer else f" in {role} turns", marks_too=not is_answer)
    if turn["content"] or calls or role == "tool":
        yield turn


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(each, dict) and each.get("type") == "text" for each in content)


def _read_parts(parts: Sequence[Any], where: str, keys: Keys) -> tuple[str, list[str], list[Any], list[Turn]]:
    """The text, the reasoning, the calls and the results."""
    texts, thoughts, calls, results = list[str](), list[str](), list[Any](), list[Turn]()
    for part in parts:
        rest = keys.heeded(part) if isinstance(part, dict) else {"text": part}
        kind = str(_take(rest, "type") or ("text" if "text" in rest else next(iter(rest), "nothing")))
        if kind in ("text", "input_text", "output_text", "refusal", "thinking", "reasoning"):
            text = text_of(_take(rest, "text", "thinking", "reasoning", "refusal", "content", "value"), where)
            (thoughts if kind in ("thinking", "reasoning") or rest.pop("thought", False) else texts).append(text)
            if weight_of(rest) != 1:
                raise InvalidRequest(f"{where} marks a part of its text, and only whole turns can be marked")
            keys.leave(rest, " in parts")
        elif kind in ("tool_use", "tool_call", "functionCall"):
            calls += read_calls(rest.get(kind, rest), where)
        elif kind in ("tool_result", "functionResponse"):
            inner = rest.get(kind, rest)
            names = {"tool_use_id": "tool_call_id", "response": "content"}
            results += _read_turn({"role": "tool"} | {names.get(key, key): inner[key] for key in inner}, where, keys)
        else:
            raise InvalidRequest(
                f"{where} has a part of the type {kind!r:.40}; pictures, recordings and files cannot be learned"
            )
    return "\n".join(texts), thoughts, calls, results


def _objects(given: Any, where: str) -> list[dict[str, Any]]:
    """Of a list, or one alone, any of which may be written as text."""
    listed = unpacked(given, where) or []
    found = [unpacked(each, where) for each in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(each, dict) for each in found):
        raise InvalidRequest(f"its {where} is not a list of objects")
    return found


def read_calls(given: Any, where: str) -> list[Any]:
    calls = []
    for call in _objects(given, f"tool call in {where}"):
        inner = dict(_objects(call.get("function") or call, f"tool call in {where}")[0])
        arguments = unpacked(_take(inner, "arguments", "parameters", "args", "input"), f"arguments in {where}") or {}
        if not (isinstance(inner.get("name"), str) and isinstance(arguments, dict)):
            raise InvalidRequest(f"a tool call in {where} needs a name, and arguments that are a JSON object")
        function = {"name": inner["name"], "arguments": text_of(as_json(arguments), f"arguments in {where}")}
        calls.append({"id": str(call.get("id") or ""), "type": "function", "function": function})
    return calls


def read_tools(given: Any, keys: Keys) -> list[Any]:
    tools = []
    for each in _objects(given, "tools"):
        for outer in _objects(each.get("functionDeclarations") or each.get("function") or each, "tools"):
            rest = {key: value for key, value in outer.items() if key not in ("type", "strict")}
            name, description = _take(rest, "name"), _take(rest, "description") or ""
            if not isinstance(schema := unpacked(_take(rest, "parameters", "inputschema"), "tools") or {}, dict):
                raise InvalidRequest(f"the parameters of its tool {name!r:.40} are not a JSON schema")
            tools.append(Tool(name, description, text_of(as_json(schema), "tools")))
            keys.leave(rest, " in tools")
    return [tool.definition() for tool in Tools(tools).offered]
