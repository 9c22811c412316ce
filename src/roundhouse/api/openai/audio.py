"""`/v1/audio/transcriptions`, `/v1/audio/translations` and `/v1/audio/speech`."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from roundhouse.api.dispatch import Headers, Json, ask, begin, noted, reply, server_event
from roundhouse.api.http.body import Body, only, read_json, validate
from roundhouse.api.http.errors import error_body
from roundhouse.api.http.forms import read_form
from roundhouse.api.http.streaming import Stream
from roundhouse.core import limits
from roundhouse.core.engine import Events
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.events import Heard, Segment, Sound
from roundhouse.core.tasks import Speak, Transcribe
from roundhouse.pool.pool import Pool

_MEDIA = {"mp3": "audio/mpeg", "opus": "audio/ogg", "aac": "audio/aac", "flac": "audio/flac", "wav": "audio/wav"}


class ListenForm(Body):
    model: str
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = 0.0
    stream: Literal["true", "false"] = "false"
    granularity: Literal["segment", "word"] = Field("segment", alias="timestamp_granularities[]")


class SpeechBody(Body):
    model: str
    input: str
    voice: str | None = None
    response_format: str = "mp3"
    speed: float = 1.0
    stream_format: Annotated[str, only("audio")] = "audio"
    instructions: Annotated[str, only("")] = ""


def add_routes(app: FastAPI, pool: Pool) -> None:
    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        return await _listen(pool, request, translate=False)

    @app.post("/v1/audio/translations")
    async def translate(request: Request) -> Response:
        return await _listen(pool, request, translate=True)

    @app.post("/v1/audio/speech")
    async def speak(request: Request) -> Response:
        body = validate(SpeechBody, await read_json(request))
        async with AsyncExitStack() as resources:
            speech = Speak(body.input, body.voice, body.speed, body.response_format)
            events, headers = await begin(pool, request, body.model, speech, resources, streamed=True)
            await anext(events)
            pieces = (event.data async for event in events if isinstance(event, Sound))
            return Stream(pieces, _MEDIA.get(speech.format, "audio/pcm"), headers, resources.pop_all())


async def _listen(pool: Pool, http: Request, *, translate: bool) -> Response:
    async with read_form(http, limits.AUDIO_BYTES) as (file, fields):
        for key, value in fields.multi_items():  # each, since a field may come twice
            values: Json = {"model": "", key: value}
            with suppress(KeyError, ValueError):
                values["temperature"] = float(values["temperature"])
            if key != "file" and value:
                validate(ListenForm, values)
        values = {key: value for key, value in fields.items() if key != "file" and value}
        form = validate(ListenForm, values | {"temperature": float(values.get("temperature", 0))})
        by_word = "word" in fields.getlist("timestamp_granularities[]")
        if by_word and form.response_format != "verbose_json":
            raise InvalidRequest("The times of words need the response_format verbose_json.", "response_format")
        await http.scope["room"].take(http.scope, file.size or 0)
        request = Transcribe(
            await file.read(),
            translate,
            form.language,
            form.prompt,
            form.temperature,
            timed=form.response_format not in ("json", "text"),
        )
    if form.stream == "true":
        if form.response_format not in ("json", "text"):
            raise InvalidRequest("A stream has only text. Leave response_format out.", "response_format")
        async with AsyncExitStack() as resources:
            events, headers = await begin(pool, http, form.model, request, resources, streamed=True)
            heard = await anext(events)
            assert isinstance(heard, Heard)
            return Stream(
                _deltas(http, heard, events), "text/event-stream", _warned(headers, heard), resources.pop_all()
            )
    (heard, *segments, _), headers = await ask(pool, http, form.model, request)
    text, headers = "".join(segment.text for segment in segments).strip(), _warned(headers, heard)
    if form.response_format == "json":
        return reply({"text": text, "usage": {"type": "duration", "seconds": heard.seconds}, **heard.warning}, headers)
    if form.response_format == "verbose_json":
        words = [
            {"word": word.strip(), "start": start, "end": end} for each in segments for word, start, end in each.words
        ]
        details = _details(heard, segments) | ({"words": words} if by_word else {})
        return reply({"task": "translate" if translate else "transcribe", "text": text} | details, headers)
    content = f"{text}\n" if form.response_format == "text" else subtitles(segments, form.response_format)
    return PlainTextResponse(content, headers=headers, media_type="text/vtt" if form.response_format == "vtt" else None)


def _warned(headers: Headers, heard: Heard) -> Headers:
    return headers | ({"X-Roundhouse-Warning": heard.warning["warning"]} if heard.damaged else {})


async def _deltas(http: Request, heard: Heard, events: Events) -> AsyncGenerator[bytes, None]:
    text = ""
    try:
        async for event in events:
            if isinstance(event, Segment):
                text += (delta := event.text if text else event.text.lstrip())
                yield server_event({"type": "transcript.text.delta", "delta": delta})
        yield server_event({"type": "transcript.text.done", "text": text, **heard.warning})
    except Exception as error:
        yield server_event(error_body(noted(http, error)))


def _details(heard: Heard, segments: Sequence[Segment]) -> dict[str, Any]:
    listed = [
        {"id": index, "seek": round(100 * each.window), "start": each.start, "end": each.end, "text": each.text}
        | {"tokens": each.tokens, "temperature": each.temperature, "avg_logprob": each.logprob}
        | {"compression_ratio": each.compression, "no_speech_prob": each.silence}
        for index, each in enumerate(segments)
    ]
    return {"language": heard.language, "duration": heard.seconds, "segments": listed, **heard.warning}


def subtitles(segments: Sequence[Segment], kind: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(1000 * seconds), 1000)
        return (
            f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{'.' if kind == 'vtt' else ','}{thousandths:03}"
        )

    cues = ["WEBVTT\n\n"] if kind == "vtt" else []
    for number, each in enumerate(segments, 1):
        text = " ".join(each.text.split()).replace("-->", "→")  # a blank line or an arrow would begin another cue
        text = text.replace("&", "&amp;").replace("<", "&lt;") if kind == "vtt" else text
        cues += [f"{number}\n" * (kind == "srt"), f"{clock(each.start)} --> {clock(each.end)}\n{text}\n\n"]
    return "".join(cues)
