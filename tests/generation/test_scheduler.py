import random
from collections import Counter

import pytest

from roundhouse.generation.scheduling.allowance import Allowance
from roundhouse.generation.scheduling.block_tables import DROPPED
from roundhouse.generation.scheduling.scheduler import Scheduler
from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.runtime.batch import INITIAL, Adapter, Batch
from roundhouse.runtime.cache import BLOCK_SIZE, CacheSizes, most_window_blocks


def step(scheduler):
    work = scheduler.schedule()
    for sequence, chunk in work:
        if chunk.end == len(sequence.tokens):
            sequence.tokens.append(0)
    return work


KINDS = {
    "full": (True, False, False),
    "window": (False, True, False),
    "state": (False, False, True),
    "full and window": (True, True, False),
    "all three": (True, True, True),
}


@pytest.mark.parametrize("kinds", KINDS)
@pytest.mark.parametrize("seed", range(40))
def test_every_query_sees_exactly_its_own_history(seed, kinds, monkeypatch):
    """Pretend caches, where a slot or a state is the whole prefix that wrote it, with drafts, pressure and failures."""
    rng, slots, states = random.Random(seed), {}, {}
    prefill, window = rng.choice([5, 16, 64]), rng.choice([1, 16, 21])
    least = min(8, most_window_blocks(window, prefill))
    sizes = (rng.randint(8, 30), least + rng.choice([0, 3, 20]), rng.choice([1, 3, 40]))
    sizes = CacheSizes(*(size * has for size, has in zip(sizes, KINDS[kinds], strict=True)))
    monkeypatch.setattr("roundhouse.generation.scheduling.allowance._RETRY_SECONDS", 0)
    first = CacheSizes(*(min(size, 2) for size in sizes)) if seed % 2 else sizes
    allowance = Allowance(
        sizes, first, CacheSizes(*[2**24] * 3), lambda _, needed: rng.random() < (0.5 if needed else 0.05)
    )
    scheduler = Scheduler(allowance, prefill, rng.randint(1, 8), window)
    tables = [(windowed, window if windowed else 999) for windowed in (False, True) if KINDS[kinds][windowed]]
    stems, adapters = [[rng.randrange(3) for _ in range(80)] for _ in range(2)], [None, Adapter(b"a")]
    coming = [
        Sequence(
            rng.choice(stems)[: rng.choice([80, rng.randint(1, 80)])],
            score_from=0 if rng.random() < 0.2 else None,
            bulk=rng.random() < 0.3,
            adapter=rng.choice(adapters),
            turn_ends=[2],
            owner=(owner := rng.choice("abc")),
            request=rng.choice([None, owner]),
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
        if not work and scheduler.waiting:
            assert allowance.sizes != sizes
            scheduler.make_room()
        assert sum(len(chunk.tokens) for _, chunk in work) <= prefill + len(work)
        drafts = {}
        for sequence, chunk in work if all(len(c.tokens) == 1 and c.state_source is None for _, c in work) else ():
            wanted = min(rng.randrange(4), ends[sequence] - chunk.end - 1) if chunk.end == len(sequence.tokens) else 0
            if wanted and (count := scheduler.reserve(sequence, wanted)) and scheduler.caches.fork(sequence, chunk):
                drafts[sequence] = [rng.randrange(3) for _ in range(count)]
                chunk.tokens, chunk.logits = [*chunk.tokens, *drafts[sequence]], 1 + count
        texts = {sequence: sequence.tokens + drafts.get(sequence, []) for sequence, _ in work}
        if rng.random() < 0.005:
            scheduler.undo(work)
            work, slots, states = [], {}, {}
        for sequence, chunk in work:
            for windowed, _ in tables:
                for at, slot in enumerate(Batch([chunk]).slots(windowed), chunk.start):
                    slots[windowed, slot] = chunk.adapter, texts[sequence][: at + 1]
            if chunk.state_source is not None:
                states[chunk.state] = (
                    [chunk.adapter] if chunk.state_source == INITIAL else [*states[chunk.state_source]]
                )
        for sequence, chunk in work:
            for windowed, reach in tables:
                table = chunk.table(windowed)
                for at in range(max(0, chunk.start + 1 - reach), chunk.end):
                    slot = table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE
                    assert slots[windowed, slot] == (sequence.adapter, texts[sequence][: at + 1])
                assert not windowed or sum(block != DROPPED for block in table) <= most_window_blocks(window, prefill)
            if sizes.states:
                states[chunk.state] += chunk.tokens
                assert states[chunk.state] == [sequence.adapter, *texts[sequence][: chunk.end]]
            if chunk.logits:  # each position is scored once, in order, whatever was preempted
                assert chunk.end - chunk.logits == scored[sequence]
                scored[sequence] = chunk.end
        for sequence, chunk in work:
            if chunk.end < len(sequence.tokens):
                continue
            if draft := drafts.get(sequence):
                accepted = rng.randint(0, len(draft))
                sequence.tokens += draft[:accepted]
                scheduler.confirm(sequence, len(draft), accepted)
                scored[sequence] -= len(draft) - accepted
            sequence.tokens.append(rng.randrange(3))
            if len(sequence.tokens) == ends[sequence]:
                scheduler.remove(sequence)
                if len(sequence.tokens) < 80 and rng.random() < 0.5:  # its next turn
                    coming.append(turn := Sequence([*sequence.tokens, 2, 1], adapter=sequence.adapter, turn_ends=[2]))
                    ends[turn], scored[turn] = len(turn.tokens) + rng.randint(1, 40), turn.unscored
        scheduler.caches.check()
        if not (coming or scheduler.running or scheduler.waiting):
            break
    assert not scheduler.waiting and scheduler.caches.available == allowance.sizes


@pytest.mark.parametrize(
    ("kinds", "cached"), [("full", 64), ("window", 64), ("state", 75), ("full and window", 64), ("all three", 75)]
)
def test_a_next_turn_goes_on_from_what_every_kind_of_cache_has(kinds, cached):
    scheduler = Scheduler(Allowance(CacheSizes(*(20 * has for has in KINDS[kinds]))), 32, 8, window=21)
    scheduler.add(first := Sequence(list(range(70))))
    while len(first.tokens) < 76:
        step(scheduler)
    scheduler.remove(first)
    scheduler.add(second := Sequence([*first.tokens, 5, 6]))
    step(scheduler)
    assert second.cached == cached


def test_a_long_prompt_does_not_hold_up_decoding():
    scheduler, talking = Scheduler(Allowance(CacheSizes(100)), 32, 8), Sequence([1] * 5)
    scheduler.add(talking)
    step(scheduler)
    scheduler.add(Sequence([2] * 100))
    assert [len(chunk.tokens) for _, chunk in step(scheduler)] == [12, 1]


def test_requests_that_arrive_together_compute_their_prefix_once():
    scheduler = Scheduler(Allowance(CacheSizes(100)), 128, 8)
    for last in range(4):
        scheduler.add(Sequence([7] * 64 + [last]))
    assert [(len(chunk.tokens), sequence.cached) for sequence, chunk in step(scheduler)] == [(65, 0), *[(1, 64)] * 3]


@pytest.mark.parametrize(("blocks", "running"), [(100, 8), (100, 1), (20, 8)])
def test_chat_goes_before_bulk_work_that_has_already_begun(blocks, running):
    scheduler, chat = (
        Scheduler(Allowance(CacheSizes(blocks)), 1200 if blocks == 20 else 32, running),
        Sequence([1] * 30),
    )
    scheduler.add(Sequence([2] * 300, bulk=True))
    scheduler.add(Sequence([3] * 300, bulk=True))
    step(scheduler)
    scheduler.add(chat)
    sequence, chunk = step(scheduler)[0]
    assert sequence is chat and chunk.logits == 1


def test_bulk_work_barely_lengthens_a_chats_steps_but_still_advances():
    scheduler = Scheduler(Allowance(CacheSizes(1000)), 128, 64)
    for index in range(20):
        scheduler.add(Sequence([index] * 200, bulk=True))
    assert [sum(len(chunk.tokens) for _, chunk in step(scheduler)) for _ in range(2)] == [33, 33]
    scheduler.add(Sequence([99] * 5))
    assert [[len(chunk.tokens) for _, chunk in step(scheduler)] for _ in range(2)] == [[5, 3], [1, 3]]


def choices(count, length, owner="", first=0):
    request = object()
    return [Sequence(list(range(first, first + length)), owner=owner, request=request) for _ in range(count)]


HOGS = {
    "a long prompt": lambda: choices(1, 8000),
    "long prompts that fill the cache": lambda: [each for n in range(9) for each in choices(1, 4090, first=n)],
    "many choices": lambda: choices(128, 40) + choices(128, 40, first=1),
    "many requests": lambda: [each for n in range(1000) for each in choices(1, 100, first=n)],
}


@pytest.mark.parametrize(
    ("hog", "owner"), [(hog, owner) for hog in HOGS for owner in ("", "polite") if owner or hog != "many requests"]
)
@pytest.mark.parametrize("before", [1, 30, 300])
def test_a_short_chat_has_its_first_token_within_two_short_steps(hog, owner, before):
    scheduler = Scheduler(Allowance(CacheSizes(2048 if "cache" in hog else 8192)), 128, 256)
    for sequence in HOGS[hog]():
        scheduler.add(sequence)
    for _ in range(before):
        step(scheduler)
    scheduler.add(chat := Sequence([9999] * 40, owner=owner))
    rows = sum(len(chunk.tokens) for _, chunk in step(scheduler))  # after the one that was under way
    assert len(chat.tokens) == 41 and rows <= (256 + 64 if hog == "many requests" else 128 + 16)


def test_keys_get_equal_rows_however_many_requests_they_send():
    scheduler, rows = Scheduler(Allowance(CacheSizes(10**5)), 128, 256), Counter()
    for owner, count in (("many", 50), ("one", 1), ("wide", 1)):
        for number in range(count):
            for sequence in choices(
                128 if owner == "wide" else 1, 40 if owner == "wide" else 9000, owner, number + 100 * len(owner)
            ):
                scheduler.add(sequence)
    for _ in range(150):
        for sequence, chunk in step(scheduler):
            rows[sequence.owner] += len(chunk.tokens)
    assert rows["many"] == pytest.approx(rows["one"], rel=0.1) and rows["one"] < rows["wide"] < 1.5 * rows["one"]


def test_a_prompt_alone_has_every_row_and_equal_ones_end_one_after_another():
    scheduler, prompts = Scheduler(Allowance(CacheSizes(1000)), 128, 8), [Sequence([n] * 1280) for n in range(4)]
    scheduler.add(prompts[0])
    assert [len(chunk.tokens) for _, chunk in step(scheduler)] == [128]
    for each in prompts[1:]:
        scheduler.add(each)
    while not prompts[0].is_decoding:
        step(scheduler)
    assert all(0 < each.computed < 300 for each in prompts[1:])


@pytest.mark.parametrize("blocks", [70, 1000])
def test_a_stream_of_short_prompts_does_not_starve_a_long_one(blocks):
    scheduler, long = Scheduler(Allowance(CacheSizes(blocks)), 128, 256), Sequence([0] * 1000)
    for number in range(1, 1000):
        for extra in range(16 - len(scheduler.running) - len(scheduler.waiting)):
            scheduler.add(Sequence([16 * number + extra] * 30))
        if number == 2:
            scheduler.add(long)
        for sequence, _ in step(scheduler):
            if sequence is not long and len(sequence.tokens) > 30:
                scheduler.remove(sequence)
        if len(long.tokens) > 1000:
            break
    assert len(long.tokens) > 1000


def test_a_long_start_that_requests_share_is_computed_once():
    scheduler, rows = Scheduler(Allowance(CacheSizes(1000)), 128, 8), 0
    for last in range(4):
        scheduler.add(Sequence([7] * 1024 + [last]))
    while scheduler.waiting:
        rows += sum(len(chunk.tokens) for _, chunk in step(scheduler))
    assert rows == 1024 + 4
