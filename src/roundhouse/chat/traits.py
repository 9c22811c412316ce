"""What a chat template takes. Nothing declares that, so it is found by rendering small conversations."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from roundhouse.chat.formats import HARMONY, TAUGHT, CallFormat, ReasoningFormat, call_format_of, reasoning_format_of
from roundhouse.core.requests import EFFORTS

Turn = Mapping[str, Any]
Render = Callable[[Sequence[Turn], Mapping[str, Any]], str]
"""With these further variables. Empty if the template refuses."""

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each family reads another


@dataclass(frozen=True)
class Traits:
    """The defaults are those of a template that takes nothing but turns of the user and the assistant, in turn."""

    calls: CallFormat = TAUGHT
    reasoning: ReasoningFormat | None = None
    system: Literal["anywhere", "first", "nowhere"] = "nowhere"
    repeated_roles: bool = False
    assistant_first: bool = False
    no_user: bool = False
    empty_turns: bool = False
    shows_reasoning: bool = False
    shows_calls: Literal["all", "one", "none"] = "none"  # of a turn
    text_with_calls: Literal["beside", "in reasoning", "before"] = "before"
    tool_role: bool = False
    user_after_tool: bool = False
    any_schema: bool = False  # or only parameters that have a plain type and a description
    efforts: tuple[str, ...] = ()  # the values of `reasoning_effort` that it takes, if it reads that


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def _asking(*values: str, content: str = "", **more: str) -> Turn:
    calls = [
        {"id": f"call{index:05}", "type": "function", "function": {"name": "Tool0", "arguments": {"key": value}}}
        for index, value in enumerate(values)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls, **more}


def _result(index: int) -> Turn:
    return {"role": "tool", "content": f"Result{index}", "tool_call_id": f"call{index:05}", "name": "Tool0"}


def probe(render: Render, source: str, special: Container[str], *, with_tools: bool) -> Traits:
    tools = {"tools": [_tool("Tool0")]}

    def shows(turns: Sequence[Turn], texts: Sequence[str], variables: Mapping[str, Any] = tools) -> bool:
        """Whether it writes these texts, in this order."""
        rendered = render(turns, variables)
        places = [rendered.find(text) for text in texts]
        return bool(rendered) and -1 not in places and places == sorted(places)

    def takes(*roles: str) -> bool:
        turns = [{"role": role, "content": f"Text{index}"} for index, role in enumerate(roles)]
        return shows(turns, [turn["content"] for turn in turns], {})

    if not takes("user"):
        return Traits(system="anywhere", repeated_roles=True, assistant_first=True, no_user=True, empty_turns=True)
    user, later, thought = {"role": "user", "content": "Text0"}, {"role": "user", "content": "Text9"}, "Thought0"
    reasoning, answer = dict.fromkeys(REASONING_KEYS, thought), {"role": "assistant", "content": "Text1"}
    one_call = [user, _asking("Value0"), _result(0)]
    knows_tools = shows([user], ["Tool0"])
    calls = call_format_of(source + render(one_call, tools), special) if knows_tools else TAUGHT
    own = calls is not TAUGHT
    two = [user, _asking("Value0", "Value1"), _result(0), _result(1)]
    shows_calls = own and shows(one_call, ["Value0", "Result0"])
    before_result = [user, _asking("Value0") if shows_calls else answer, _result(0)]

    def shows_text(**more: str) -> bool:
        return shows([user, _asking("Value0", content="Text1", **more), _result(0)], ["Text1", "Value0"])

    # Llama's puts its tools in the first message, whosever that is.
    takes_for_question = with_tools and shows_calls and not shows([*one_call[1:], later], ["Value0"])
    anywhere = takes("system", "system", "user", "assistant", "system", "user")
    # gpt-oss's template passes any word on, and the model knows three.
    levels = ("low", "medium", "high") if calls is HARMONY else EFFORTS if "reasoning_effort" in source else ()
    efforts = {level: text for level in levels if (text := render([user], {"reasoning_effort": level}))}
    return Traits(
        calls,
        reasoning_format_of(source),
        system="anywhere" if anywhere else "first" if takes("system", "user") else "nowhere",
        repeated_roles=takes("user", "user", "assistant", "assistant", "user"),
        assistant_first=takes("assistant", "user") and not takes_for_question,
        no_user=takes("system") and bool(render([{"role": "system", "content": "Text0"}], tools)),
        empty_turns=shows([{**user, "content": ""}, {**answer, "content": ""}, later], ["Text9"], {}),
        shows_reasoning=shows([user, {**before_result[1], **reasoning}, _result(0)], [thought]),
        shows_calls="none" if not shows_calls else "all" if shows(two, ["Value0", "Value1", "Result1"]) else "one",
        text_with_calls="beside" if shows_text(**reasoning) else "in reasoning" if shows_text() else "before",
        tool_role=own and shows(before_result, ["Result0"]),
        user_after_tool=shows([*before_result, later], ["Result0", "Text9"]),
        any_schema=True,
        efforts=tuple(efforts) if len(set(efforts.values())) > 1 else (),
    )
