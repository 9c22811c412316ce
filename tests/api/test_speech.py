"""A real Piper voice speaks, and a real Whisper listens."""

import io
import re
import shutil
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import ctranslate2
import faster_whisper
import numpy as np
import openai
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from roundhouse.api.openai.audio import subtitles
from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.events import Segment
from roundhouse.core.spec import ModelSpec
from roundhouse.core.tasks import Transcribe
from roundhouse.engines.speech import languages
from roundhouse.engines.speech.audio import decode
from roundhouse.engines.speech.blueprint import Transcriber
from roundhouse.engines.speech.sentences import Word, sentences_of, words_of
from roundhouse.engines.speech.whisper import Whisper
from roundhouse.engines.speech.windows import windows_from
from tests.checkpoints import host_for
from tests.samples import VOICE, WHISPER
from tests.servers import Server, wait_for

SHORT = "The train leaves the station at seven in the morning."
STORY = [
    "Every morning the baker opens his shop before the sun comes up.",
    "The children walk to school along the river.",
    "In the afternoon the market fills with people buying fruit and fish.",
    "When evening comes the streets grow quiet again.",
]


@pytest.fixture(scope="module")
def server(new_home):
    with Server(new_home(), f"ears={WHISPER}", VOICE) as server:
        yield server


def say(server, text, kind="wav", **options):
    return server.client.audio.speech.create(
        model="en_US-ljspeech-medium", voice="alloy", input=text, response_format=kind, **options
    ).content


def samples_of(data):
    decode(data, 16_000, file := io.BytesIO())
    return np.frombuffer(file.getvalue(), np.int16)


def recording(samples, container="wav", codec="pcm_s16le", rate=16_000, layout="mono"):
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None].copy(), format="s16", layout="mono")
        frame.sample_rate, frame.pts = 16_000, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def hear(server, data, **options):
    return server.client.audio.transcriptions.create(model="ears", file=("a", data), **options)


def share_heard(said, heard):
    """A voice varies from run to run, so a word may be misheard."""
    said, heard = (re.findall(r"[a-z]+", each.lower().replace("7", "seven")) for each in (said, heard))
    return sum(word in heard for word in said) / max(len(said), len(heard))


@pytest.fixture(scope="module")
def spoken(server):
    return samples_of(say(server, SHORT))


def test_the_text_is_that_of_transformers(server, spoken):
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER, dtype=torch.float32)
    server.put("exact", WHISPER, strategy="cpu fp32")
    [window], _ = windows_from(io.BytesIO(spoken.tobytes()), 0, len(spoken), 0.4)
    features = processor(window.sound, sampling_rate=16_000, return_tensors="pt").input_features
    for task, route in (("transcribe", "transcriptions"), ("translate", "translations")):
        tokens = model.generate(features, task=task, force_unique_generate_call=True)[0]
        answer = getattr(server.client.audio, route).create(model="exact", file=("a.wav", recording(spoken)))
        assert answer.text == processor.decode(tokens, skip_special_tokens=True).strip()
    assert share_heard(SHORT, hear(server, recording(spoken), language="en", prompt="Trains.").text) > 0.75


@pytest.mark.parametrize(
    "form",
    [
        ("mp3", "mp3", 44_100),
        ("ipod", "aac", 44_100, "stereo"),
        ("ogg", "libopus", 48_000),
        ("webm", "libopus", 48_000),
    ],
)
def test_each_kind_of_file_is_heard(server, spoken, form):
    assert share_heard(SHORT, hear(server, recording(spoken, *form), response_format="text", language="en")) > 0.75


@pytest.mark.long
def test_a_long_recording_has_every_sentence_once_at_its_time(server):
    parts = [np.pad(each, (0, 9 * 16_000 - len(each))) for each in (samples_of(say(server, text)) for text in STORY)]
    data = recording(np.concatenate([*parts, np.zeros(40 * 16_000, np.int16)]))
    answer = hear(server, data, response_format="verbose_json")
    assert (answer.language, answer.duration) == ("english", 76)
    assert share_heard(" ".join(STORY), answer.text) > 0.8
    [market] = [each for each in answer.segments if "market" in each.text]
    assert market.start < 21 and market.end > 19
    times = [time for each in answer.segments for time in (each.start, each.end)]
    assert times == sorted(times)
    *deltas, done = hear(server, data, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == answer.text


def test_subtitles(server, spoken):
    assert re.fullmatch(
        r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\n.*station.*\n\n", hear(server, recording(spoken), response_format="srt")
    )
    assert hear(server, recording(spoken), response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> ")
    segment = Segment(59.9996, 3661.5, " <b>a\n\n--> b", [], 0, 0, 0, 0, 0)
    assert subtitles([segment], "vtt") == "WEBVTT\n\n00:01:00.000 --> 01:01:01.500\n&lt;b>a → b\n\n"


def test_words_are_joined_timed_and_made_into_sentences():
    said = [" Dr", ".", " Lee", " paid", ' "', "4", ".", "50", '"', ".", " Well", "-", "done", " yes"]
    pieces = [Word(text, [at], at, at + 1) for at, text in enumerate(said)]
    words = words_of(pieces, [(0, 0.25), (12.2, 13.75)])
    assert [[(each.text, each.start, each.end) for each in own] for own in sentences_of(words)] == [
        [(" Dr.", 0.25, 1), (" Lee", 2, 3), (" paid", 3, 4), (' "4.50".', 4, 8)],
        [(" Well-done", 10, 12.2)],
        [(" yes", 13.75, 14)],
    ]
    assert [token for each in words for token in each.tokens] == list(range(len(said)))


def test_words_have_faster_whispers_times_and_its_models_are_served(server, tmp_path):
    """That model is written by CTranslate2's own converter."""
    source = Path(hf_hub_download(WHISPER, "tokenizer.json")).parent
    converter = ctranslate2.converters.TransformersConverter(str(source), copy_files=["tokenizer.json"])
    server.put("converted", folder := converter.convert(str(tmp_path / "model"), quantization="float16"))
    sound = np.concatenate([np.pad(samples_of(say(server, text)), (32_000, 0)) for text in STORY[:2]])
    options = {"file": recording(sound), "response_format": "verbose_json", "timestamp_granularities": ["word"]}
    peer = faster_whisper.WhisperModel(folder, compute_type="int8", cpu_threads=1)
    segments, _ = peer.transcribe(sound / np.float32(32768), "en", beam_size=1, word_timestamps=True)
    expected = {word.word.strip(): word for each in segments for word in each.words}
    for name in ("ears", "converted"):
        answer = server.client.audio.transcriptions.create(model=name, **options)
        assert " ".join(each.word for each in answer.words) == answer.text and 1.7 < answer.words[0].start < 2.4
        both = [(each, expected[each.word]) for each in answer.words if each.word in expected]
        assert len(both) > 15 and np.median([[abs(a.start - b.start), abs(a.end - b.end)] for a, b in both]) <= 0.1


def test_windows_hold_all_speech_once_and_no_long_silence(spoken):
    sound = np.concatenate([np.tile(np.pad(spoken, (0, 8000)), 70), np.zeros(300 * 16_000, np.int16), spoken])
    file, position, heard = io.BytesIO(sound.tobytes()), 0, np.zeros(len(sound), int)
    while position < len(sound):
        windows, position = windows_from(file, position, len(sound), 0.4)
        for each in windows:
            assert len(each.sound) <= 30 * 16_000
            heard[round(each.start * 16_000) :][: len(each.sound)] += 1
    assert heard.max() == 1 and heard[abs(sound) > 1000].all() and (heard == 0).sum() > 295 * 16_000


def test_the_languages_are_those_of_transformers():
    from transformers.models.whisper import tokenization_whisper as theirs

    assert (languages.NAMES, languages.CODES) == (theirs.LANGUAGES, theirs.TO_LANGUAGE_CODE)


@pytest.mark.long
def test_a_checkpoint_without_tokenizer_json_is_heard_by_many_at_once(server, spoken, tmp_path):
    for name in ("config.json", "model.safetensors", "vocab.json", "merges.txt", "added_tokens.json"):
        shutil.copy(hf_hub_download(WHISPER, name), tmp_path)
    server.put("tuned", tmp_path)
    clips = [(spoken, "station", {}), (samples_of(say(server, STORY[1])), "school", {"prompt": "Hello."})] * 3
    create = partial(server.client.audio.transcriptions.create, model="tuned")
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda clip: clip[1] in create(file=recording(clip[0]), **clip[2]).text, clips))


def test_silence_has_no_words(server):
    assert hear(server, recording(np.zeros(48_000, np.int16))).text == ""


@pytest.mark.parametrize("kind", ["mp3", "opus", "aac", "flac", "pcm"])
def test_each_kind_of_file_is_spoken(server, spoken, kind):
    data = say(server, SHORT, kind)
    seconds = len(data) / 48_000 if kind == "pcm" else len(samples_of(data)) / 16_000
    assert seconds == pytest.approx(len(spoken) / 16_000, rel=0.25)


def test_speed_and_a_whole_wav_header(server, spoken):
    with wave.open(io.BytesIO(say(server, SHORT, speed=0.5))) as file:
        assert 1.3 < file.getnframes() / file.getframerate() / (len(spoken) / 16_000) < 2.5


def test_bad_audio_and_fields_are_named(server, spoken, tmp_path, monkeypatch):
    (tmp_path / "a.wav").write_bytes(good := recording(spoken))
    for data, options, cause in [
        (b"not audio" * 99, {}, "cannot be read as wav"),
        (recording(spoken, "ipod", "aac")[:3000], {}, "cannot be read as wav"),
        (f"ffconcat version 1.0\nfile {tmp_path}/a.wav\n".encode(), {}, "cannot be read as wav"),
        (good[:78], {}, "has no sound"),
        (b"", {}, "must be a file of 1 to"),
        (good, {"language": "klingon"}, "does not know the language"),
        (good, {"temperature": 3}, "temperature must be"),
        (good, {"extra_body": {"temperature": "hot"}}, "temperature must be"),
        (good, {"timestamp_granularities": ["word", "segment"]}, "need the response_format verbose_json"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            hear(server, data, **options)
    body = {"model": "en_US-ljspeech-medium", "input": "Hi"}
    assert "1 to 20000 characters" in server.refused("/v1/audio/speech", body | {"input": "a" * 20_001})
    assert "must be one of mp3" in server.refused("/v1/audio/speech", body | {"response_format": "ogg"})
    assert "is for transcription, not for speech" in server.refused("/v1/audio/speech", body | {"model": "ears"})
    monkeypatch.setattr(limits, "AUDIO_SECONDS", 1)
    with pytest.raises(InvalidRequest, match="longer than 1 seconds"):
        samples_of(good)


def test_hanging_up_cancels_a_transcription(server, spoken):
    with hear(server, recording(np.tile(np.pad(spoken, (0, 400_000)), 60)), stream=True) as stream:
        next(stream)
    wait_for(lambda: server.metric("requests_total", model="ears", outcome="cancelled") == 1)


def tracks(*sounds, languages=()):
    """Each sound has a row for each channel."""
    with av.open(file := io.BytesIO(), "w", format="matroska") as output:
        layouts = ["mono" if len(each) == 1 else "stereo" for each in sounds]
        streams = [output.add_stream("flac", rate=16_000, layout=layout) for layout in layouts]
        for stream, language in zip(streams, languages, strict=False):
            stream.metadata["language"] = language
        for stream, sound, layout in zip(streams, sounds, layouts, strict=True):
            frame = av.AudioFrame.from_ndarray(np.array(sound), format="s16p", layout=layout)
            frame.sample_rate, frame.pts = 16_000, 0
            output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def test_opposite_phases_and_second_tracks_are_heard(server):
    first, second = (samples_of(say(server, text)) // 2 for text in (SHORT, STORY[1]))
    assert (samples_of(tracks([first, -first])) == first).all() and (samples_of(tracks([first, first])) == first).all()
    text = hear(server, tracks([first], [np.concatenate([0 * first, second])])).text
    assert "station" in text and "school" in text
    with pytest.raises(openai.BadRequestError, match="2 sound tracks, in the languages eng, fra"):
        hear(server, tracks([first], [second], languages=["eng", "fra"]))


@pytest.mark.anyio
async def test_a_transcription_that_is_closed_listens_no_further(spoken, cache, monkeypatch):
    folder, windows = Path(hf_hub_download(WHISPER, "model.safetensors")).parent, []
    host, files = host_for(folder, cache)
    engine, listen = Transcriber(ModelSpec("whisper", files), replace(host, folder=lambda _: folder)), Whisper.hear
    monkeypatch.setattr(Whisper, "hear", lambda *arguments: windows.append(len(arguments[-1])) or listen(*arguments))
    async with aclosing(engine.load().run(Transcribe(recording(np.tile(np.pad(spoken, (0, 400_000)), 9))))) as events:
        await anext(events)
    assert windows == [1, 1] and not engine._batcher._jobs  # the first was at loading


@pytest.mark.parametrize(
    ("container", "codec"), [("mp3", "mp3"), ("adts", "aac"), ("flac", "flac"), ("matroska", "flac")]
)
def test_a_recording_whose_end_is_damaged_is_heard_up_to_there(server, container, codec):
    noise = np.random.default_rng(0).integers(-9, 9, 48_000).astype(np.int16)
    data = recording(np.concatenate([samples_of(say(server, SHORT)), noise]), container, codec)
    tail = len(data) // 10
    for file, damaged in ((data, False), (data[:-tail] + np.random.default_rng(1).bytes(2 * tail), True)):
        raw = server.client.audio.transcriptions.with_raw_response.create(model="ears", file=file, language="auto")
        assert "morning" in raw.parse().text  # its last word. The voice varies, and so do the mistakes in the others
        assert ("damaged" in raw.parse().to_dict().get("warning", ""), "X-Roundhouse-Warning" in raw.headers) == (
            damaged,
        ) * 2
