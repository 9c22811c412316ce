"""What reads an answer, and what holds it to a shape, a call or a thinking budget."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from roundhouse.chat.formats import CallFormat, ReasoningFormat
from roundhouse.chat.parsing.output_parser import OutputParser, Start
from roundhouse.chat.template import ChatTemplate
from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.requests import Generate
from roundhouse.core.system import sandbox

if TYPE_CHECKING:
    from roundhouse.generation.sampling.grammar import Grammar

_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096, "high": 16_384}  # for a template that knows no efforts


@dataclass(frozen=True)
class AnswerForm:
    parser: Callable[[], OutputParser] | None = None
    grammar: "Grammar | None" = None
    shown: frozenset[int] = frozenset()  # special tokens that the parser must see
    thinking_budget: int | None = None
    reasoning_ends: Sequence[Sequence[int]] = ()  # forced to end it; and if the model then reasons again
    relaxed: Sequence[str] = ()  # the names of what the grammar does not enforce


def is_held(request: Generate) -> bool:
    """Whether it needs a grammar."""
    tools = request.tools
    held = request.shape or tools.required or tools.only or any(tool.strict for tool in tools.offered)
    return bool(held) and not request.only_count


def answer_form(
    request: Generate, chat: ChatTemplate, start: Start | None, vocab_size: int, ends: Sequence[int]
) -> AnswerForm:
    """`start` is None for a prompt that is no chat."""
    tools, tokenizer, grammar, relaxed = request.tools, chat.tokenizer, None, list[str]()
    traits = chat.traits(tools=bool(tools.offered))
    if is_held(request):
        from roundhouse.generation.sampling.grammar import compile_grammar
        from roundhouse.generation.sampling.lark import Lark, tried

        lark = Lark(tokenizer.special, traits.calls, start and traits.reasoning)
        field = request.shape.field if request.shape else "tools"
        too_complex = InvalidRequest(f"{field} cannot be enforced: it is too deep or too complex to compile.", field)
        writing = partial(tried, lark, request.shape, tools, start or "answer")
        text, relaxed = sandbox.call(writing, limits.GRAMMAR_SECONDS, limits.GRAMMAR_BYTES, too_complex)
        grammar = compile_grammar(tokenizer, vocab_size, ends, text, field)
    if start is None:
        return AnswerForm(grammar=grammar, relaxed=relaxed)
    reasoning, budget = chat.reasoning, request.thinking_budget
    if budget is None and not traits.efforts:
        budget = _BUDGETS.get(str(request.template_options.get("reasoning_effort")))
    schemas = {tool.name: tool.schema() for tool in tools.offered}
    parser = partial(
        OutputParser, traits.calls, reasoning, schemas, start, streams=request.streams_calls, parallel=tools.parallel
    )
    last = reasoning.ending + reasoning.answer
    endings = (reasoning.ending if schemas else last, last)
    shown = _shown(tokenizer, reasoning, traits.calls if schemas or reasoning.answer else None)
    return AnswerForm(parser, grammar, shown, budget, list(map(tokenizer.encode_exactly, endings)), relaxed)


@lru_cache(8)
def _shown(tokenizer: Tokenizer, reasoning: ReasoningFormat, calls: CallFormat | None) -> frozenset[int]:
    markup = str((astuple(reasoning), calls and astuple(calls)))
    return frozenset(token for spelling, token in tokenizer.special.items() if spelling in markup)
