"""Which turns of a conversation that has outgrown the context are left out."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from roundhouse.core.messages import Message


def shortened(
    messages: Sequence[Message],
    room: int,
    size_of: Callable[[Message], int],
    prompt_size_of: Callable[[Sequence[Message]], int],
) -> Sequence[Message]:
    """As much as fits the `room`, or else only the last turn. `size_of` is an estimate of one message's tokens.

    It is cut only at fixed distances from its start, up to half of the room apart. So as it grows, the same turns
    stay first for a long time, and the prefix cache has them. System messages stay, and so does the question that
    the first answer is to.
    """

    def after(cut: int) -> list[Message]:
        question = max((index for index in range(cut + 1) if messages[index].role == "user"), default=cut)
        return [each for at, each in enumerate(messages) if at >= cut or at == question or each.role == "system"]

    if not (starts := [index for index, each in enumerate(messages) if each.role in ("user", "assistant")]):
        return messages
    before = [0, *accumulate(0 if each.role == "system" else size_of(each) for each in messages)]
    shortest = after(starts[-1])
    free = room - prompt_size_of(shortest) + sum(size_of(each) for each in shortest if each.role != "system")
    block = 1 << (max(free // 2, 1).bit_length() - 1)
    cuts = {before[index] // block: index for index in reversed(starts)}
    for cut in sorted(cuts.values()):
        if before[-1] - before[cut] <= free and prompt_size_of(kept := after(cut)) <= room:
            return kept
    return shortest
