"""Which columns of a table hold what."""

from collections.abc import Sequence

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.tables import plain
from roundhouse.training.options import Options

_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "systemprompt", "systemmessage"),
    "prompt": ("instruction", "question", "prompt", "input", "query", "user", "human", "request", "q"),
    "answer": ("answer", "response", "completion", "output", "assistant", "reply", "label", "target", "a"),
    "text": ("text",),
}


def looks_like_header(cells: Sequence[str], options: Options) -> bool:
    found = _candidates(cells, options)
    alone = sum(bool(cell.strip()) for cell in cells) == 1
    pair = (found["prompt"] or found["text"]) and found["answer"]
    return bool(pair or found["messages"] or (found["text"] and (alone or options.text_column)))


def find_columns(names: Sequence[str], options: Options) -> dict[str, str]:
    """By role: `messages`; or `prompt` and `answer`, with `context` and `system` if there are any; or `text`."""
    found, seen = _candidates(names, options), ", ".join(repr(name)[:40] for name in names[:30] if name.strip())
    for role in ("prompt", "answer", "system", "text"):
        if (asked := getattr(options, f"{role}_column")) and not found[role]:
            raise InvalidRequest(f"There is no column {asked!r}. The columns are: {seen}.", f"{role}_column")
    known = {plain(name): name for name in names}
    if len(found["answer"]) > 1:  # beside an answer, a label says whether that is good
        found["answer"] = [name for name in found["answer"] if plain(name) != "label"] or found["answer"]
    if not options.prompt_column and "instruction" in known:  # Alpaca's input, and Dolly's context, go with it
        found["context"] = [known[name] for name in ("input", "context") if name in known]
        found["prompt"] = [name for name in found["prompt"] if name not in found["context"]]
    if options.text_column:
        roles = ["text"]
    elif found["messages"] and not (options.prompt_column or options.answer_column):
        roles = ["messages", "system"]
    elif found["answer"] and (found["prompt"] or found["text"]):
        found["prompt"] = found["prompt"] or found["text"]
        roles = ["prompt", "answer", "context", "system"]
    elif found["text"] and len(known.keys() - {"", "id", "meta", "metadata", "source", "url", "title"}) == 1:
        roles = ["text"]
    else:
        raise InvalidRequest(
            f"It is not clear which columns to learn from. The columns are: {seen or 'none'}. "
            "Name them with --prompt-column and --answer-column, or with --text-column.",
            "columns",
        )
    for role in roles:
        if len(choices := found.get(role, [])) > 1:
            way_out = f"Name one with --{role}-column" if hasattr(options, f"{role}_column") else "Rename the others"
            listed = ", ".join(map(repr, choices))
            raise InvalidRequest(f"The {role} could be any of the columns {listed}. {way_out}.", "columns")
    return {role: found[role][0] for role in roles if found.get(role)}


def _candidates(names: Sequence[str], options: Options) -> dict[str, list[str]]:
    asked = {role: plain(name) for role in _NAMES if (name := getattr(options, f"{role}_column", None))}
    wanted = {
        role: {asked[role]} if role in asked else {*usual, *(f"{name}s" for name in usual[:-1])} - set(asked.values())
        for role, usual in _NAMES.items()
    }
    return {role: [name for name in names if plain(name) in wanted[role]] for role in _NAMES}
