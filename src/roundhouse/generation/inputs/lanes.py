"""Where requests are rendered, tokenised and given their grammar: off the event loop, and few at a time."""

from collections.abc import Callable
from typing import TypeVar

from roundhouse.core import callers
from roundhouse.core.fairness import Turns, to_the_end
from roundhouse.core.requests import Generate, Tokenize
from roundhouse.generation.inputs.answer_form import is_held

T = TypeVar("T")

_SMALL = 50_000  # characters, which take a few milliseconds and megabytes


class Lanes:
    """Large prompts have a lane to themselves, which bounds their memory, and so have grammars and pictures."""

    def __init__(self) -> None:
        self._small, self._large, self._grammars, self._pictures = Turns(2), Turns(), Turns(), Turns()

    async def run(self, request: Generate | Tokenize, work: Callable[[], T]) -> T:
        given = request.given if isinstance(request, Tokenize) else request
        lane = self._grammars if isinstance(given, Generate) and is_held(given) else self._small
        if isinstance(given, Generate) and given.pictures:
            lane = self._pictures
        elif (_size(given) if isinstance(given, Generate) else len(given)) > _SMALL:
            lane = self._large
        async with lane.turn(callers.current.get().owner):
            return await to_the_end(work)


def _size(request: Generate) -> int:
    texts = [*request.prompts, request.suffix or "", request.earlier_tokens or ()]
    texts += [text for each in request.tools.offered for text in (each.description, each.parameters)]
    texts += [each for each in request.template_options.values() if isinstance(each, str)]
    for message in request.messages or ():
        texts += [message.text, message.reasoning, *(call.arguments for call in message.tool_calls)]
    return sum(len(each) + 20 for each in texts)
