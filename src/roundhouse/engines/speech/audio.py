"""Audio files, read and written with FFmpeg's libraries."""

import io
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system import sandbox
from roundhouse.core.system.files import writing_to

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
_STRAY_PACKETS = 2  # many an MP3 ends with a tag that reads as a bad frame
_TAG_BYTES, _TAGS = 512, re.compile(rb"APETAGEX|LYRICSBEGIN|ID3[\x02-\x04]\x00")  # a short one, and the longer kinds
_SIZED = ("wav", "flac")  # their headers hold the length, so they cannot be sent before the end


@contextmanager
def decoded(data: bytes, rate: int) -> Iterator[tuple[IO[bytes], bool]]:
    """`decode` for a worker, which a decoder's crash must not end. Gives a temporary file of the samples too."""
    crashed = InvalidRequest("The audio is damaged: its decoder gave up.", "file")
    with ExitStack() as stack:
        descriptor, path = tempfile.mkstemp()
        stack.callback(_unlink, path)
        samples = stack.enter_context(os.fdopen(descriptor, "rb"))
        work = partial(_decode_into, data, rate, path)
        yield samples, sandbox.call(work, limits.MEDIA_SECONDS, limits.MEDIA_BYTES, crashed)


def _decode_into(data: bytes, rate: int, path: str) -> bool:
    with writing_to(Path(path).parent), open(path, "r+b") as samples:
        _unlink(path)  # so that a worker which is killed leaves no recording behind
        return decode(data, rate, samples)


def _unlink(path: str) -> None:
    with suppress(OSError):  # Windows does only once it is closed
        os.unlink(path)


def decode(data: bytes, rate: int, samples: BinaryIO) -> bool:
    """Write mono 16-bit samples. Hours of them would not fit a model's budget.

    Returns whether the recording's end is damaged, as a recorder that crashed leaves it.
    """
    packets, bad, read_to, broke_off = 0, list[int](), 0, False  # `bad` has the sample at which each such packet came
    try:
        with av.open(io.BytesIO(data), "r", container_options=_READ, metadata_errors="ignore") as container:
            streams = _streams_of(container)
            starts = [float((each.start_time or 0) * (each.time_base or 0)) for each in streams]
            tracks = {
                each.index: _Track(rate, samples, round((start - min(starts)) * rate), len(streams))
                for each, start in zip(streams, starts, strict=True)
            }
            try:
                for packet in container.demux(streams):
                    packets += 1
                    try:
                        frames, read_to = packet.decode(), max(read_to, (packet.pos or 0) + packet.size)
                    except av.FFmpegError:
                        frames = []
                        bad.append(samples.tell() // 2)
                    for frame in frames:
                        tracks[packet.stream.index].add(frame)
            except av.FFmpegError:
                if not (broke_off := read_to > len(data) / 2):
                    raise
            for track in tracks.values():
                track.flush()
            promised = _promised_seconds(container, streams)
            if container.format.name in ("mp3", "aac"):  # whose readers pass over what is no frame
                broke_off |= len(data) - read_to > _TAG_BYTES and not _TAGS.search(data, read_to - _TAG_BYTES)
    except InvalidRequest:
        raise
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"The file cannot be read as wav, mp3, m4a, ogg, webm or flac: {cause}.", "file") from None
    total = samples.seek(0, io.SEEK_END) // 2
    within = sum(at < total - rate for at in bad)
    if within > max(_STRAY_PACKETS, packets // 100) or len(bad) > max(_STRAY_PACKETS, packets // 2):
        raise InvalidRequest(f"The audio is damaged: {len(bad)} of its {packets} packets cannot be decoded.", "file")
    if not total:
        raise InvalidRequest("The file has no sound.", "file")
    return broke_off or len(bad) - within > _STRAY_PACKETS or promised > total / rate + 0.5


def _promised_seconds(container: Any, streams: list[Any]) -> float:
    """0 where the length is only a guess from the file's size, or may be a film's."""
    if container.format.name in ("mp3", "aac", "amr", "mpeg") or len(streams) < len(container.streams):
        return 0
    return float((container.duration or 0) - max(0, container.start_time or 0)) / av.time_base


def _streams_of(container: Any) -> list[Any]:
    """A recorder gives each speaker a track, and those are mixed. A film has one for each language."""
    if not (streams := list(container.streams.audio)):
        raise InvalidRequest("The file has no sound.", "file")
    languages = sorted({each.language for each in streams} - {None, "und"})
    if len(languages) > 1 or len(streams) > limits.AUDIO_TRACKS:
        why = (
            f"in the languages {', '.join(languages):.100}"
            if len(languages) > 1
            else f"and {limits.AUDIO_TRACKS} can be mixed"
        )
        raise InvalidRequest(
            f"The file has {len(streams)} sound tracks, {why}. Send one: ffmpeg -i FILE -map 0:a:0 one.flac", "file"
        )
    return streams


class _Track:
    """Adds one of `count` tracks to the samples, from the one at `position` on."""

    def __init__(self, rate: int, samples: BinaryIO, position: int, count: int) -> None:
        self._rate, self._samples, self._position, self._count = rate, samples, position, count
        self._form = tuple[object, ...]()
        self._resampler: Any = None
        self._products = np.zeros((2, 2))  # of the two channels, over about the last second

    def add(self, frame: Any) -> None:
        # Joined recordings change their rate or channels midway, which one of FFmpeg's resamplers refuses.
        if (form := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._form:
            self.flush()
            layout = "mono" if frame.layout.nb_channels == 1 else "stereo"
            self._form, self._resampler = form, av.AudioResampler("s16p", layout, self._rate)
        frame.pts = None
        for each in self._resampler.resample(frame):
            self._write(each.to_ndarray())

    def flush(self) -> None:
        for each in self._resampler.resample(None) if self._form else ():
            self._write(each.to_ndarray())

    def _write(self, channels: NDArray[np.int16]) -> None:
        if self._position > self._rate * limits.AUDIO_SECONDS:
            raise InvalidRequest(f"The audio is longer than {limits.AUDIO_SECONDS} seconds.", "file")
        sound = channels[0] if len(channels) == 1 else self._mono(channels.astype(np.float64))
        if self._count > 1:
            self._samples.seek(2 * self._position)
            there = self._samples.read(2 * len(sound)).ljust(2 * len(sound), b"\0")
            sound = np.frombuffer(there, np.int16) + np.trunc(sound / self._count)
            self._samples.seek(2 * self._position)
        self._samples.write(sound.astype(np.int16).tobytes())
        self._position += len(sound)

    def _mono(self, channels: NDArray[np.float64]) -> Any:
        """A microphone that was wired wrongly gives opposite phases, whose sum is silence."""
        self._products = self._products * np.exp(-channels.shape[1] / self._rate) + channels @ channels.T
        opposite = self._products[0, 1] < -self._products.trace() / 4
        return np.trunc((channels[0] - channels[1] if opposite else channels[0] + channels[1]) / 2)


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
