"""How right an answer is, from 0 to 1. A score is None for a case that it does not apply to."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from roundhouse.core.messages import FunctionCall
from roundhouse.evals.asking import Answer
from roundhouse.evals.cases import Case

Scorer = Callable[[Case, Answer], float | None]

_WORD = re.compile(r"[\u2e80-\u9fff\uac00-\ud7af]|[^\W\u2e80-\u9fff\uac00-\ud7af]+")  # Chinese has no spaces
_NO_JSON = object()
_SHORT = 4  # words, up to which an answer is right or wrong


def _texts(case: Case) -> list[str]:
    expected = case.expected
    return [expected.text.strip(), *case.also] if expected and not expected.tool_calls else []


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold()) or text.split()


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: int("no JSON"))
    except (ValueError, RecursionError):
        return _NO_JSON


def _expected_json(case: Case) -> Any:
    value = _parsed(texts[0]) if (texts := _texts(case)) else None
    return value if isinstance(value, dict | list) else None


def exact_match(case: Case, answer: Answer) -> float | None:
    return answer.text.strip() in texts and not answer.calls if (texts := _texts(case)) else None


def contains(case: Case, answer: Answer) -> float | None:
    """As whole words, so "no" is not in "know"."""
    said = f" {' '.join(_words(answer.text))} "
    return any(f" {' '.join(_words(text))} " in said for text in texts) if (texts := _texts(case)) else None


def token_f1(case: Case, answer: Answer) -> float | None:
    if not (texts := _texts(case)):
        return None
    wanted, said = Counter(_words(texts[0])), Counter(_words(answer.text))
    return 2 * (wanted & said).total() / max(1, wanted.total() + said.total())


def valid_json(case: Case, answer: Answer) -> float | None:
    return None if case.expected and case.expected.tool_calls else _parsed(answer.text) is not _NO_JSON


def json_fields(case: Case, answer: Answer) -> float | None:
    """The share of the expected object's fields that have their value. It may stand in a code fence."""
    if not isinstance(wanted := _expected_json(case), dict) or not wanted:
        return None
    said = _parsed(answer.text[answer.text.find("{") : answer.text.rfind("}") + 1])
    return sum(isinstance(said, dict) and key in said and _is_same(said[key], wanted[key]) for key in wanted) / len(
        wanted
    )


def _is_same(one: Any, other: Any) -> bool:
    """To Python, true is 1."""
    return bool(one == other and isinstance(one, bool) == isinstance(other, bool))


def tool_call(case: Case, answer: Answer) -> float | None:
    """The expected calls with their arguments, in any order; or none, where a question needs none."""
    is_asked = case.example.get("tools") and case.example["messages"][-1]["role"] == "user"
    if not (expected := case.expected) or not (expected.tool_calls or is_asked):
        return None

    def read(calls: Sequence[FunctionCall]) -> list[tuple[str, Any]]:
        return sorted(((each.name, each.values()) for each in calls), key=lambda call: json.dumps(call, sort_keys=True))

    return read(answer.calls) == read(expected.tool_calls) and not answer.error


def matches(pattern: str, texts: Sequence[str]) -> list[bool]:
    return [bool(re.search(pattern, text)) for text in texts]


SCORERS: dict[str, Scorer] = {
    each.__name__: each for each in (exact_match, contains, token_f1, valid_json, json_fields, tool_call)
}


def usual_scores(cases: Sequence[Case]) -> list[str]:
    return [name for name in SCORERS if name != "valid_json" or any(_expected_json(each) is not None for each in cases)]


def main_score(case: Case, *, is_label: bool, lenient: bool = False) -> str | None:
    """The one that says most of such an answer. A `lenient` one lets a short answer stand inside a sentence."""
    if not (texts := _texts(case)):
        return "tool_call" if case.expected else None
    if (wanted := _expected_json(case)) and isinstance(wanted, dict):
        return "json_fields"
    if is_label or len(_words(texts[0])) <= _SHORT:
        return "contains" if lenient and not is_label else "exact_match"
    return "token_f1"
