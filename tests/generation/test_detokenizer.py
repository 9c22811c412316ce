import random
from itertools import cycle, pairwise

import pytest

from roundhouse.core.events import Logprob
from roundhouse.core.requests import Stops
from roundhouse.generation.outputs.detokenizer import Detokenizer
from roundhouse.generation.stops import compile_stops


def stream(pieces, stops, tokens=None, special=None):
    detokenizer, sent, logprobs, found = Detokenizer(*compile_stops(stops, special or {})), [], [], None
    for token, piece in zip(tokens or range(len(pieces)), pieces, strict=True):
        if found := detokenizer.push(token, piece, Logprob(token, piece, 0.0)):
            break
        text, scored = detokenizer.take()
        sent.append(text)
        logprobs += scored
    text, scored = detokenizer.take(final=True)
    return [*sent, text], found and found.stop, [each.token for each in logprobs + scored]


def plainly(text, stops, encounters):
    counts = [count for _, count in zip(stops, cycle(encounters or [1]))]
    for end in range(1, len(text) + 1):
        counts = [count - text[:end].endswith(stop) for stop, count in zip(stops, counts, strict=True)]
        if hits := [stop for stop, count in zip(stops, counts, strict=True) if count == 0]:
            return text[: end - len(max(hits, key=len))]
    return text


def test_streamed_equals_unstreamed_for_any_split():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("aab é漢🙂", k=rng.randint(1, 30)))
        stops = ["".join(rng.choices("aab é漢🙂", k=rng.randint(1, 4))) for _ in range(rng.randint(0, 3))]
        encounters = [rng.randint(1, 3) for _ in range(rng.randint(0, len(stops)))]
        raw = text.encode()
        cuts = [0, *sorted(rng.choices(range(len(raw)), k=rng.randint(0, len(raw)))), len(raw)]
        sent, _, _ = stream([raw[a:b] for a, b in pairwise(cuts)], Stops(stops, encounters=encounters))
        assert "".join(sent) == plainly(text, stops, encounters)


def test_no_part_of_a_stop_is_sent_and_held_text_is_released():
    words = [b"three", b" four", b" fi", b"ve", b" six"]
    assert stream(words, Stops(["four five"])) == (["three", " ", "", ""], "four five", [0, 1])
    assert stream(words, Stops(["four fifty"]))[0] == ["three", " ", "", "four five", " six", ""]
    assert stream(words[:3], Stops(["four five"]))[0] == ["three", " ", "", "four fi"]


def test_an_unfinished_character_is_not_sent():
    assert stream([b"ok", "🙂".encode()[:2]], Stops())[0] == ["ok", "", ""]


@pytest.mark.parametrize(
    ("stops", "text", "stop"),
    [
        (Stops(token_ids=[2]), "a", 2),
        (Stops(token_ids=[2], encounters=[2]), "abca", 2),
        (Stops(sequences=[[2, 4]]), "abca", [2, 4]),
        (Stops(sequences=[[1, 2]], encounters=[2]), "abc", [1, 2]),
        (Stops(sequences=[[4, 9]]), "abcabd", None),
        (Stops(["a"], [3], [[2, 4]], encounters=[3, 2]), "abcabd", None),
        (Stops(["<stop>"]), "ab", "<stop>"),
    ],
)
def test_token_stops(stops, text, stop):
    sent, found, scored = stream([bytes([each]) for each in b"abcabd"], stops, [1, 2, 3, 1, 2, 4], {"<stop>": 3})
    assert ("".join(sent), found, len(scored)) == (text, stop, len(text))
