import random

import pytest

from roundhouse.generation.scheduling.scheduler import Scheduler
from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.runtime.batch import Adapter
from roundhouse.runtime.cache import BLOCK_SIZE


def step(scheduler):
    work = scheduler.schedule()
    for sequence, chunk in work:
        if chunk.end == len(sequence.tokens):
            sequence.tokens.append(0)
    return work


@pytest.mark.parametrize("seed", range(40))
def test_every_query_sees_exactly_its_own_history(seed):
    """A pretend cache, in which a slot holds the whole prefix that wrote it, under pressure and cancellations."""
    rng, slots = random.Random(seed), {}
    scheduler = Scheduler(blocks=rng.randint(8, 30), prefill=rng.choice([5, 16, 64]), max_running=rng.randint(1, 8))
    stems, adapters = [[rng.randrange(3) for _ in range(80)] for _ in range(2)], [None, Adapter(b"a")]
    coming = [
        Sequence(
            rng.choice(stems)[: rng.randint(1, 80)],
            score_from=0 if rng.random() < 0.2 else None,
            bulk=rng.random() < 0.3,
            adapter=rng.choice(adapters),
        )
        for _ in range(25)
    ]
    ends = {sequence: len(sequence.tokens) + rng.randint(1, 40) for sequence in coming}
    scored = {sequence: sequence.unscored for sequence in coming}
    for _ in range(5000):
        if coming and rng.random() < 0.5:
            scheduler.add(coming.pop())
        if rng.random() < 0.02 and (live := [*scheduler.running, *scheduler.waiting]):
            scheduler.remove(rng.choice(live))
        work = scheduler.schedule()
        assert work or not scheduler.waiting
        assert sum(len(chunk.tokens) for _, chunk in work) <= scheduler._prefill + len(work)
        for sequence, chunk in work:
            for position in range(chunk.start, chunk.end):
                slots[chunk.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE] = (
                    chunk.adapter,
                    sequence.tokens[: position + 1],
                )
        for sequence, chunk in work:
            for position in range(chunk.end):
                expected = sequence.adapter, sequence.tokens[: position + 1]
                assert slots[chunk.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE] == expected
            if chunk.logits:  # each position is scored once, in order, whatever was preempted
                assert chunk.end - chunk.logits == scored[sequence]
                scored[sequence] = chunk.end
        for sequence, chunk in work:
            if chunk.end == len(sequence.tokens):
                sequence.tokens.append(rng.randrange(3))
                if len(sequence.tokens) == ends[sequence]:
                    scheduler.remove(sequence)
        scheduler.blocks.check(block for sequence in scheduler.running for block in sequence.blocks)
        if not (coming or scheduler.running or scheduler.waiting):
            break
    assert not scheduler.waiting and scheduler.blocks.available == scheduler.blocks.total


def test_a_long_prompt_does_not_hold_up_decoding():
    scheduler, talking = Scheduler(100, 32, 8), Sequence([1] * 5)
    scheduler.add(talking)
    step(scheduler)
    scheduler.add(Sequence([2] * 100))
    assert [len(chunk.tokens) for _, chunk in step(scheduler)] == [1, 17]


def test_requests_that_arrive_together_compute_their_prefix_once():
    scheduler = Scheduler(100, 128, 8)
    for last in range(4):
        scheduler.add(Sequence([7] * 64 + [last]))
    assert [(len(chunk.tokens), sequence.cached) for sequence, chunk in step(scheduler)] == [(65, 0), *[(1, 64)] * 3]


@pytest.mark.parametrize(("blocks", "slots"), [(100, 8), (100, 1), (20, 8)])
def test_chat_goes_before_bulk_work_that_has_already_begun(blocks, slots):
    scheduler, chat = Scheduler(blocks, 1200 if blocks == 20 else 32, slots), Sequence([1] * 30)
    scheduler.add(Sequence([2] * 300, bulk=True))
    scheduler.add(Sequence([3] * 300, bulk=True))
    step(scheduler)
    scheduler.add(chat)
    sequence, chunk = step(scheduler)[0]
    assert sequence is chat and chunk.logits == 1


def test_bulk_work_barely_lengthens_a_chats_steps_but_still_advances():
    scheduler = Scheduler(1000, 128, 64)
    for index in range(20):
        scheduler.add(Sequence([index] * 200, bulk=True))
    assert [sum(len(chunk.tokens) for _, chunk in step(scheduler)) for _ in range(2)] == [33, 33]
    scheduler.add(Sequence([99] * 5))
    assert [[len(chunk.tokens) for _, chunk in step(scheduler)] for _ in range(2)] == [[5, 3], [1, 3]]
