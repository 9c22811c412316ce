"""How each family of models writes tool calls and reasoning.

The parser, the grammar for forced calls, and the writing of earlier calls all follow these declarations.
"""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Pairs:
    """Arguments that are not one JSON object: each is `before_key KEY before_value VALUE after_value`."""

    before_key: str
    before_value: str
    after_value: str = ""
    separator: str = ""
    quote: str | None = None  # around a string that has no escapes. With "", only the schema tells a value's type
    brackets: tuple[str, str] = ("", "")
    sorted: bool = False

    def written(self, arguments: Mapping[str, Any]) -> str:
        def value(each: Any) -> str:
            raw = self.quote is not None and isinstance(each, str)
            return f"{self.quote}{each}{self.quote}" if raw else json.dumps(each, ensure_ascii=False)

        keys = sorted(arguments) if self.sorted else arguments
        pairs = (f"{self.before_key}{key}{self.before_value}{value(arguments[key])}{self.after_value}" for key in keys)
        return self.separator.join(pairs).join(self.brackets)


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening start CALL separator CALL closing`, and each is
    `before_name NAME after_name ARGUMENTS after_arguments`."""

    signs: tuple[str, ...]  # texts that the template has or writes, by all of which it is known
    opening: str
    before_name: str
    after_name: str
    after_arguments: str = ""
    separator: str | None = None  # None: an answer has one call
    closing: str = ""
    start: str = ""
    pairs: Pairs | None = None  # None: the arguments are a JSON object
    other_openings: tuple[str, ...] = ()  # that the models also write
    bare: bool = False  # an answer that begins with a call needs no opening
    end: str = ""  # a token with which the model waits for the results
    before_id: str = ""  # an id that the model makes up may follow the name
    id_length: int | None = None  # the template refuses any other

    @property
    def in_object(self) -> bool:
        """Whether a call is one JSON object, whose keys may come in any order."""
        return self.before_name.endswith(_NAME)

    def written(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        def one(name: str, arguments: Mapping[str, Any]) -> str:
            text = self.pairs.written(arguments) if self.pairs else json.dumps(arguments, ensure_ascii=False)
            return f"{self.before_name}{name}{self.after_name}{text}{self.after_arguments}"

        return self.opening + self.start + (self.separator or "").join(one(*each) for each in calls) + self.closing


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    padding: tuple[str, str, str] = ("", "", "")  # after the opening, before the closing, and after it
    answer: str = ""  # opens the answer itself, where each part of a turn is a message on a channel

    def written(self, reasoning: str) -> str:
        return f"{self.opening}{self.padding[0]}{reasoning}{self.ending}"

    @property
    def ending(self) -> str:
        return f"{self.padding[1]}{self.closing}{self.padding[2]}"


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
_TAG, _END_TAG = "<tool_call>", "</tool_call>"

HERMES = CallFormat((_TAG,), _TAG, f"\n{_NAME}", _ARGUMENTS, "}\n", f"{_END_TAG}\n{_TAG}", _END_TAG)
TAUGHT = replace(HERMES, signs=())  # for a model that knows none of the others
QWEN_XML = replace(
    HERMES,
    signs=(_TAG, "<function=", "<parameter="),
    before_name="\n<function=",
    after_name=">\n",
    after_arguments="</function>\n",
    pairs=Pairs("<parameter=", ">\n", "\n</parameter>\n", quote=""),
    other_openings=("<function=",),
)
GLM = replace(
    HERMES,
    signs=(_TAG, "<arg_key>"),
    before_name="",
    after_name="\n",
    after_arguments="",
    pairs=Pairs("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", quote=""),
    end="<|observation|>",
)
GLM_COMPACT = replace(
    GLM,
    signs=(_TAG, "</arg_key><arg_value>"),
    after_name="",
    separator=_END_TAG + _TAG,
    pairs=Pairs("<arg_key>", "</arg_key><arg_value>", "</arg_value>", quote=""),
)
LLAMA = CallFormat(
    ("ipython",),
    "",
    _NAME,
    '", "parameters": ',
    "}",
    "; ",
    other_openings=("<|python_tag|>",),
    bare=True,
    end="<|eom_id|>",
)
MISTRAL_LIST = CallFormat(("[TOOL_CALLS]",), "[TOOL_CALLS]", _NAME, _ARGUMENTS, "}", ", ", "]", "[", id_length=9)
MISTRAL = CallFormat(
    ("[TOOL_CALLS]", "[ARGS]"), "[TOOL_CALLS]", "", "[ARGS]", "", "[TOOL_CALLS]", before_id="[CALL_ID]", id_length=9
)
GRANITE = CallFormat(
    ("<|tool_call|>",), "<|tool_call|>", _NAME, _ARGUMENTS, "}", ", ", "]", "[", other_openings=(_TAG,), bare=True
)
GEMMA = CallFormat(
    ("<|tool_call>",),
    "<|tool_call>",
    "call:",
    "",
    separator="<tool_call|><|tool_call>",
    closing="<tool_call|>",
    pairs=Pairs("", ":", separator=",", quote='<|"|>', brackets=("{", "}"), sorted=True),
    end="<|tool_response>",
)
LFM = CallFormat(
    ("<|tool_call_start|>",),
    "<|tool_call_start|>",
    "",
    "",
    separator=", ",
    closing="]<|tool_call_end|>",
    start="[",
    pairs=Pairs("", "=", separator=", ", brackets=("(", ")")),
)
HARMONY = CallFormat(
    ("<|channel|>commentary",),
    "<|channel|>commentary to=",
    "functions.",
    " <|constrain|>json<|message|>",
    end="<|call|>",
)
CALL_FORMATS = (HARMONY, GEMMA, QWEN_XML, GLM_COMPACT, GLM, GRANITE, LFM, HERMES, MISTRAL, MISTRAL_LIST, LLAMA)

THINK = ReasoningFormat("<think>", "</think>", ("\n", "\n", "\n\n"))
CHANNELS = ReasoningFormat(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", answer="<|channel|>final<|message|>"
)
REASONING_FORMATS = (
    CHANNELS,
    ReasoningFormat("<|channel>thought", "<channel|>", ("\n", "\n", "")),
    ReasoningFormat("[THINK]", "[/THINK]"),
    THINK,
)


def call_format_of(template: str, special: Container[str]) -> CallFormat:
    """`template` is its source and a sample of what it writes. LFM2's first ones leave calls to the messages."""
    known = (form for form in CALL_FORMATS if all(sign in template for sign in form.signs))
    return next(known, LFM if LFM.opening in special else TAUGHT)


def reasoning_format_of(template: str) -> ReasoningFormat | None:
    return next((form for form in REASONING_FORMATS if form.opening in template or form.closing in template), None)
