"""Audio files, read and written with FFmpeg's libraries."""

import io
from collections.abc import Generator, Iterable, Iterator
from typing import Any, BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest

# Playlists and other formats that name further files or addresses are not among these.
_READ = {
    "format_whitelist": "wav,w64,mp3,mov,ogg,matroska,flac,aac,aiff,caf,amr,mpeg,avi,asf",
    "protocol_whitelist": "none",
}
_WRITE = {  # container, codec and sample rate; OpenAI's clients expect raw samples at 24 kHz
    "mp3": ("mp3", "mp3", None),
    "opus": ("ogg", "libopus", 48_000),
    "aac": ("adts", "aac", None),
    "flac": ("flac", "flac", None),
    "wav": ("wav", "pcm_s16le", None),
    "pcm": ("s16le", "pcm_s16le", 24_000),
}
_SIZED = ("wav", "flac")  # their headers hold the length, so they cannot be sent before the end


def decode(data: bytes, rate: int, samples: BinaryIO) -> Generator[None, None, None]:
    """Write mono 16-bit samples, yielding now and then. Hours of them would not fit a model's budget."""
    packets = damaged = 0
    try:
        with av.open(io.BytesIO(data), "r", container_options=_READ, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InvalidRequest("The file has no sound.", "file")
            resampler = _Resampler(rate)
            for packets, packet in enumerate(container.demux(container.streams.audio[0]), 1):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:  # many an MP3 ends with a tag that reads as a bad frame
                    damaged, frames = damaged + 1, []
                samples.writelines(piece for frame in frames for piece in resampler.convert(frame))
                if samples.tell() > 2 * rate * limits.AUDIO_SECONDS:
                    raise InvalidRequest(f"The audio is longer than {limits.AUDIO_SECONDS} seconds.", "file")
                if packets % 2000 == 0:
                    yield None
            samples.writelines(resampler.flush())
    except InvalidRequest:
        raise
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"The file cannot be read as wav, mp3, m4a, ogg, webm or flac: {cause}.", "file") from None
    if damaged > max(2, packets // 100):
        raise InvalidRequest(f"The audio is damaged: {damaged} of its {packets} packets cannot be decoded.", "file")
    if not samples.tell():
        raise InvalidRequest("The file has no sound.", "file")


class _Resampler:
    """Joined recordings change their rate or channels midway, which one of FFmpeg's resamplers refuses."""

    def __init__(self, rate: int) -> None:
        self._rate, self._form = rate, tuple[object, ...]()
        self._inner: Any = None

    def convert(self, frame: Any) -> Iterator[bytes]:
        if (form := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._form:
            yield from self.flush()
            self._form, self._inner = form, av.AudioResampler("s16", "mono", self._rate)
        frame.pts = None
        yield from (each.to_ndarray().tobytes() for each in self._inner.resample(frame))

    def flush(self) -> Iterator[bytes]:
        return (each.to_ndarray().tobytes() for each in (self._inner.resample(None) if self._form else ()))


class _Pipe(list[bytes]):
    """A file that cannot seek, so that a format's writer never goes back to what was sent."""

    write = list.append


def encode(pieces: Iterable[NDArray[np.float32]], rate: int, name: str) -> Iterator[bytes]:
    """As much of the file as can be sent after each piece, which may be nothing, and then the rest."""
    container, codec, fixed_rate = _WRITE[name]
    whole, pipe, position = io.BytesIO(), _Pipe(), 0
    sink: Any = whole if name in _SIZED else pipe
    with av.open(sink, "w", format=container) as output:
        stream: Any = output.add_stream(codec, rate=fixed_rate or rate, layout="mono")
        stream.bit_rate = 64_000
        for piece in pieces:
            frame = av.AudioFrame.from_ndarray(piece[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts, position = rate, position, position + len(piece)
            output.mux(stream.encode(frame))
            yield b"".join(pipe)
            pipe.clear()
        output.mux(stream.encode(None))
    yield b"".join(pipe) + whole.getvalue()
