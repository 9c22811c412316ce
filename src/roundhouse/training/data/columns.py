"""Which columns of a table hold what."""

import re
from collections.abc import Sequence

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.tables import plain
from roundhouse.training.data.marks import is_mark
from roundhouse.training.options import Options

REASONING = ("reasoningcontent", "reasoning", "thinking", "thought", "cot", "complexcot", "chainofthought", "rationale")
RENDERED = ("input_ids", "segments")  # Axolotl's examples in tokens, or with a template written out
_NAMES = {
    "messages": ("messages", "conversations", "conversation", "contents", "dialogue"),
    "system": ("system", "systemprompt", "systemmessage", "systeminstruction"),
    "prompt": ("instruction", "question", "prompt", "input", "query", "user", "human", "request", "problem", "q"),
    "answer": ("answer", "response", "completion", "output", "assistant", "reply", "label", "target", "a"),
    "text": ("text",),
    "context": ("context",),
    "history": ("history", "chathistory"),
    "reasoning": REASONING,
    "tools": ("tools", "functions"),
    "options": ("chattemplatekwargs", "templateoptions"),
    "chosen": ("chosen", "chosenresponse", "responsechosen", "chosenanswer", "preferredoutput"),
    "rejected": (
        "rejected",
        "rejectedresponse",
        "responserejected",
        "rejectedanswer",
        "rejectedmessages",
        "nonpreferredoutput",
    ),
}
_BESIDE = ("system", "history", "reasoning", "tools", "options", "rejected")


def looks_like_header(cells: Sequence[str], options: Options) -> bool:
    found = _candidates(cells, options)
    alone = sum(bool(cell.strip()) for cell in cells) == 1
    pair = (found["prompt"] or found["text"]) and (found["answer"] or not options.needs_answers)
    preference = found["chosen"] and found["rejected"]
    return bool(pair or preference or found["messages"] or (found["text"] and (alone or options.text_column)))


def check_header(names: Sequence[str], options: Options) -> None:
    """While two columns of one name can still be told apart."""
    used = {name for each in _candidates(names, options).values() for name in each}
    for name in (name for name in names if (name in used or is_mark(name)) and names.count(name) > 1):
        first, second, *_ = (index for index, each in enumerate(names, 1) if each == name)
        raise InvalidRequest(
            f"Its columns {first} and {second} have the same name, {name!r:.40}. Rename one.", "header"
        )
    is_data = any(len(name.split()) > 4 or re.search(r"\w[?.!]$|^[\d.,]+$", name) for name in names)
    if is_data and not (used or options.prompt_column or options.answer_column or options.text_column):
        raise InvalidRequest(
            f"It seems to have no header: its first row is {', '.join(names)!r:.120}. Put a row above that names the "
            "columns, such as question and answer; or else name these with --prompt-column and --answer-column.",
            "columns",
        )
    find_columns(names, options)


def find_columns(names: Sequence[str], options: Options) -> dict[str, str]:
    """By role: `messages`; or `prompt` and `answer`; or `chosen` and `rejected` and what goes beside; or `text`."""
    found, seen = _candidates(names, options), ", ".join(repr(name)[:40] for name in names[:30] if name.strip())
    for role in ("prompt", "answer", "system", "text"):
        if (asked := getattr(options, f"{role}_column")) and not found[role]:
            raise InvalidRequest(f"There is no column {asked!r}. The columns are: {seen}.", f"{role}_column")
    known = {plain(name): name for name in names}
    if len(found["answer"]) > 1:  # beside an answer, a label says whether that is good
        found["answer"] = [name for name in found["answer"] if plain(name) not in ("label", "labels")] or found[
            "answer"
        ]
    if options.prompt_column:
        found["context"] = []
    elif {"instruction", "input"} <= known.keys():  # Alpaca's
        found["context"].append(known["input"])
        found["prompt"].remove(known["input"])
    if options.text_column:
        roles = ["text"]
    elif found["chosen"] and found["rejected"] and not options.answer_column:
        roles = ["chosen", *(["prompt", "context"] if found["prompt"] else ["messages"]), *_BESIDE]
    elif found["messages"] and not (options.prompt_column or options.answer_column):
        found["answer"] = [name for name in found["answer"] if not is_mark(name)][:1]
        roles = ["messages", "answer", *_BESIDE]
    elif (found["answer"] or not options.needs_answers) and (found["prompt"] or found["text"]):
        found["prompt"] = found["prompt"] or found["text"]
        roles = ["prompt", "answer", "context", *_BESIDE]
    elif found["text"] and len(known.keys() - {"", "id", "meta", "metadata", "source", "url", "title"}) == 1:
        roles = ["text"]
    elif ready := next((name for name in RENDERED if name in names), None):
        raise InvalidRequest(
            f"Its {ready!r} were made for one model's tokenizer or template. Give the conversations as messages, and "
            "mark the turns that must not be learned.",
            "columns",
        )
    else:
        raise InvalidRequest(
            f"It is not clear which columns to learn from. The columns are: {seen or 'none'}. "
            "Name them with --prompt-column and --answer-column, or with --text-column.",
            "columns",
        )
    for role in roles:
        if len(choices := found[role]) > 1:
            has_flag = hasattr(options, f"{role}_column")
            way_out = f"Name one with --{role}-column" if has_flag else "Leave the others out with --ignore-column"
            listed = ", ".join(map(repr, choices))
            raise InvalidRequest(f"The {role} could be any of the columns {listed}. {way_out}.", "columns")
    return {role: found[role][0] for role in roles if found[role]}


def _candidates(names: Sequence[str], options: Options) -> dict[str, list[str]]:
    asked = {role: plain(name) for role in _NAMES if (name := getattr(options, f"{role}_column", None))}
    taken = {*asked.values(), *map(plain, options.ignore_columns)}
    wanted = {
        role: {asked[role]} if role in asked else {*usual, *(f"{name}s" for name in usual[:-1])} - taken
        for role, usual in _NAMES.items()
    }
    return {role: [name for name in names if plain(name) in wanted[role]] for role in _NAMES}
