"""Cuts a recording at its pauses into the windows that Whisper hears, and leaves out its silence.

No window depends on another's text. So they can share a batch, and a mistake cannot repeat itself.
"""

from dataclasses import dataclass
from typing import IO

import numpy as np
from faster_whisper.vad import VadOptions, get_speech_timestamps
from numpy.typing import NDArray

RATE = 16_000
WINDOW = 30 * RATE
_STRETCH = 8 * WINDOW  # that is searched for speech at a time
_INAUDIBLE = 8 / 32768  # Whisper hears words in such silence
PADDING = 0.4  # seconds that are heard around speech


@dataclass(frozen=True)
class Window:
    start: float  # in the recording, in seconds
    sound: NDArray[np.float32]
    pauses: list[tuple[float, float]]  # in its own seconds, with those at its ends


def windows_from(samples: IO[bytes], first: int, total: int, threshold: float) -> tuple[list[Window], int]:
    """Some more, and the sample to go on from."""
    samples.seek(2 * first)
    sound = np.frombuffer(samples.read(2 * _STRETCH), np.int16).astype(np.float32)
    sound /= 32768
    options = VadOptions(
        threshold, max_speech_duration_s=30 - 2 * PADDING, min_silence_duration_ms=160, speech_pad_ms=0
    )
    spans = [(each["start"], each["end"]) for each in get_speech_timestamps(sound, options)] if threshold else []
    pad, groups = int(PADDING * RATE), list[list[tuple[int, int]]]()
    longest = WINDOW - 2 * pad
    for span in spans if threshold else [(at, min(at + longest, len(sound))) for at in range(0, len(sound), longest)]:
        if groups and span[1] - groups[-1][0][0] <= longest:
            groups[-1].append(span)
        else:
            groups.append([span])
    windows, done = [], len(sound)
    for index, group in enumerate(groups):
        before = (groups[index - 1][-1][1] + group[0][0]) // 2 if index else 0
        after = (group[-1][1] + groups[index + 1][0][0]) // 2 if index + 1 < len(groups) else len(sound)
        start, stop = max(before, group[0][0] - pad), min(after, group[-1][1] + pad)
        if first + len(sound) < total and start + WINDOW > len(sound):  # the next stretch may add to it
            done = start
            break
        edges = [(each - start) / RATE for each in (start, *(edge for span in group for edge in span), stop)]
        if abs(own := sound[start:stop][:WINDOW]).max(initial=0) > _INAUDIBLE:
            windows.append(Window((first + start) / RATE, own.copy(), list(zip(edges[::2], edges[1::2], strict=True))))
    return windows, first + done
