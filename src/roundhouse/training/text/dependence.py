"""Whether a model's answers depend on their prompts, by a permutation test.

If a table's labels are shuffled, so are the held-out ones. On those, a model that guesses has a lower loss than a good
one that is confidently "wrong", and gets as many right, or more if one label is common.
"""

import asyncio
import math
import random
from collections.abc import Sequence
from itertools import islice

from roundhouse.core.examples import Example, written
from roundhouse.evals.asking import Contestant
from roundhouse.evals.cases import Case
from roundhouse.training.data.holdout import FEWEST

_BLOCK = 3  # the fewest different answers that are tried after each other's prompts; all would cost their square
_AFFORDABLE = 100  # losses. A few rows need larger blocks to show anything
_SHUFFLES, _CHANCE = 1999, 0.005

Row = tuple[int, Sequence[float]]  # which of its block's answers is a prompt's own, and the loss of each after it


async def ignores_prompts(candidate: Contestant, cases: Sequence[Case]) -> bool:
    """False if there is too little to tell by."""
    texts = [written(each.turn or {}) for each in cases]
    givers = dict(zip(texts, cases, strict=True))
    if len(givers) < 2:
        return False
    distinct = random.Random(0).sample([*givers], len(givers))  # neighbours are often alike
    count = max(1, len(distinct) // max(_BLOCK, _AFFORDABLE // len(cases)))
    answers = [distinct[start::count] for start in range(count)]
    places = {text: (block, own) for block, some in enumerate(answers) for own, text in enumerate(some)}
    tried = [
        _answered(case, givers[answer])
        for case, text in zip(cases, texts, strict=True)
        for answer in answers[places[text][0]]
    ]
    found, blocks = iter(await candidate.losses(tried)), [list[Row]() for _ in answers]
    for block, own in map(places.__getitem__, texts):
        losses = [each.loss for each in islice(found, len(answers[block])) if each]
        if len(losses) == len(answers[block]):
            blocks[block].append((own, losses))
    return sum(map(len, blocks)) >= FEWEST and await asyncio.to_thread(may_be_chance, blocks)


def may_be_chance(blocks: Sequence[Sequence[Row]]) -> bool:
    """Whether the answers often fit as well when they are shuffled within each block.

    Unlike an interval over pairs of rows, this holds when one label is rare, and its few prompts are in every pair.
    """
    rng, orders = random.Random(0), [[own for own, _ in block] for block in blocks]

    def loss() -> float:
        rows = (zip(block, order, strict=True) for block, order in zip(blocks, orders, strict=True))
        return math.fsum(losses[answer] for each in rows for (_, losses), answer in each)

    real, as_good = loss(), 1  # the real order counts as one
    for _ in range(_SHUFFLES):
        for order in orders:
            rng.shuffle(order)
        if (as_good := as_good + (loss() <= real)) > _CHANCE * (_SHUFFLES + 1):
            return True
    return False


def _answered(asked: Case, giver: Case) -> Example:
    context = [turn | {"weight": 0} for turn in asked.example["messages"]]
    return asked.example | {"messages": [*context, giver.turn]}
