from roundhouse.core.messages import Message
from roundhouse.core.requests import Generate
from roundhouse.pool.replicas.prefixes import Seen, blocks_of
from roundhouse.pool.replicas.scaling import Bounds, Scale


def test_a_lasting_queue_adds_replicas_and_a_whole_cooldown_takes_them_away():
    scale, bounds = Scale(), Bounds(least=0, most=4, target_load=2, cooldown=10)
    loads = [(0, 1), (1, 9), (1.5, 2), (2, 5), (3, 5), (4, 100), (5, 3), (13, 0), (14, 0), (23, 0), (24, 0)]
    assert [scale.update(bounds, load, now) for now, load in loads] == [1, 4, 4, 4, 4, 4, 4, 4, 2, 2, 0]


def test_a_burst_adds_none():
    scale, bounds = Scale(), Bounds(least=1, most=4, target_load=2, cooldown=10)
    assert [scale.update(bounds, load, now) for now, load in [(0, 1), (0.1, 9), (0.9, 9), (1.0, 1)]] == [1] * 4


def test_a_prefix_is_known_only_for_its_version_and_its_salt():
    def blocks(text, version="v", **more):
        return blocks_of(Generate(messages=[Message("user", [text])], **more), version)

    seen = Seen()
    seen.add(blocks("a" * 800))
    assert [seen.depth(blocks(text)) for text in ("a" * 2000, "a" * 300 + "b" * 500, "b" + "a" * 800)] == [3, 1, 0]
    assert seen.depth(blocks("a" * 800, "w")) == seen.depth(blocks("a" * 800, cache_salt="s")) == 0
