"""Strategies say where and how a model runs: `cpu fp32i8`, `cuda fp16 *10 -> cpu fp32`."""

import re
from dataclasses import dataclass, replace

from roundhouse.core.errors import InvalidRequest

_SEGMENT = re.compile(
    r"(?P<device>cpu|torch-cpu|mps|dml|cuda(?::\d{1,3})?)\s+(?P<dtype>fp32|fp16|bf16)(?P<quantization>i[84])?"
    r"(?:\s*\*(?P<count>\d{1,4})(?P<plus>\+)?)?"
)


@dataclass(frozen=True, slots=True)
class Segment:
    device: str
    dtype: str
    quantization: str | None = None
    count: int | None = None
    streamed: bool = False  # as written, the layers beyond `count` are; as placed, all: they wait in RAM for each step

    @property
    def name(self) -> str:
        """The strategy that runs a whole model in this way."""
        return f"{self.device} {self.dtype}{self.quantization or ''}"

    @property
    def native(self) -> bool:
        """Whether it runs on the `cpu` back end rather than on `torch`."""
        return (self.device, self.dtype) == ("cpu", "fp32")

    @property
    def gpu(self) -> int | None:
        """The CUDA device's number."""
        return int(self.device.partition(":")[2] or 0) if self.device.startswith("cuda") else None

    @property
    def resource(self) -> str:
        """The memory that it is charged to."""
        return "ram" if self.gpu is None else f"cuda:{self.gpu}"

    @property
    def element(self) -> int:
        """Bytes for each number that is not quantised."""
        return 4 if self.dtype == "fp32" else 2


def parse(strategy: str) -> list[Segment]:
    segments = []
    for text in strategy.split("->"):
        match = _SEGMENT.fullmatch(text.strip())
        if not match:
            raise InvalidRequest(
                f"Cannot read {text.strip()[:80]!r} as a strategy. Write DEVICE DTYPE[i8] [*LAYERS[+]], joined by "
                "'->', such as 'cpu fp32i8' or 'cuda fp16 *10 -> cpu fp32'. DEVICE is cpu, cuda, cuda:N, mps or "
                "torch-cpu; DTYPE is fp32, fp16 or bf16.",
                "strategy",
            )
        if match["quantization"] == "i4" and (match["device"], match["dtype"]) != ("cpu", "fp32"):
            raise InvalidRequest("Of the DEVICE DTYPE pairs, only 'cpu fp32i4' has 4-bit weights.", "strategy")
        count = None if match["count"] is None else int(match["count"])
        segments.append(Segment(match["device"], match["dtype"], match["quantization"], count, bool(match["plus"])))
    if sum(segment.streamed for segment in segments) > 1:
        raise InvalidRequest("Only one DEVICE DTYPE *LAYERS+ can take the rest of the layers.", "strategy")
    return segments


def place(segments: list[Segment], layers: int) -> list[tuple[Segment, range]]:
    """Deal a model's layers, of which its head counts as the last, to segments.

    A counted segment takes its count, the others share the rest, and the last takes whatever is left. One with
    a `+` takes all of the rest instead, to stream it.
    """
    spare = max(0, layers - sum(segment.count or 0 for segment in segments))
    if any(segment.streamed for segment in segments):
        counted = [replace(each, count=each.count or 0, streamed=False) for each in segments]
        at = [each.streamed for each in segments].index(True)
        if segments[at].native:  # whose weights are in RAM anyway
            rest = [replace(counted[at], count=(counted[at].count or 0) + spare)]
        else:
            rest = [counted[at], replace(segments[at], count=spare)]
        segments, spare = [*counted[:at], *rest, *counted[at + 1 :]], 0
    sharing = sum(segment.count is None for segment in segments)
    placed, start = [], 0
    for index, segment in enumerate(segments):
        count = segment.count
        if count is None:
            count = spare // sharing
            spare, sharing = spare - count, sharing - 1
        stop = layers if index == len(segments) - 1 else min(layers, start + count)
        if stop > start:
            placed.append((segment, range(start, stop)))
        start = stop
    return placed
