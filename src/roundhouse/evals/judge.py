"""Another model as the judge of answers."""

import re
from collections.abc import Sequence

from roundhouse.core.examples import written
from roundhouse.core.messages import Message
from roundhouse.core.requests import Generate, Sampling, thinking_settings
from roundhouse.core.tools import Shape
from roundhouse.evals.asking import Answer, Contestant
from roundhouse.evals.cases import Case

_TURNS = 6  # before an answer, that the judge is shown


async def judged(judge: Contestant, cases: Sequence[Case], answers: Sequence[Answer]) -> list[float | None]:
    """None where it says neither yes nor no."""
    shape = Shape("choice", ["yes", "no"]) if judge.spec.engine == "text" else None
    settings = {"max_tokens": 8, "sampling": Sampling(temperature=0), "shape": shape, **thinking_settings(False)}
    requests = [Generate([_question(*each)], bulk=True, **settings) for each in zip(cases, answers, strict=True)]
    words = (re.match(r"\W*(yes|no)\b", each.text.casefold()) for each in await judge.answers(requests))
    return [0 if answer.error else word and word[1] == "yes" for word, answer in zip(words, answers, strict=True)]


def _question(case: Case, answer: Answer) -> Message:
    talk = "\n".join(f"{turn['role']}: {written(turn)}" for turn in case.example["messages"][-_TURNS:])
    sections = {"conversation": talk, "reference": case.turn and written(case.turn), "answer": written(answer.turn)}
    shown = "\n\n".join(f"<{name}>\n{text}\n</{name}>" for name, text in sections.items() if text is not None)
    asked = "Does the answer say the same as the reference" if case.turn else "Is the answer right and helpful"
    return Message("user", [f"{shown}\n\n{asked}? Its wording does not matter. Reply with only yes or no."])
