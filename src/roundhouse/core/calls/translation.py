"""Any model as a function from named values to named values, which is how pipelines see it."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from roundhouse.core.checks import check_flag, check_keys, check_text, check_whole, unknown_key
from roundhouse.core.engine import Events
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.events import (
    Accepted,
    Delta,
    Finish,
    Heard,
    Labels,
    ModelInfo,
    Picture,
    Piece,
    Relevance,
    Result,
    Segment,
    Sound,
    Usage,
    Vectors,
)
from roundhouse.core.formats.arrays import Array
from roundhouse.core.formats.uris import read_base64
from roundhouse.core.messages import Message, read_messages
from roundhouse.core.requests import Generate, Question, Sampling, Stops
from roundhouse.core.tasks import Call, Classify, Draw, Embed, Pair, Rerank, Speak, Transcribe, classified, read_size

_SAMPLING = {field.name for field in fields(Sampling)}
_STOPS = {"stop": "strings", "stop_token_ids": "token_ids", "stop_token_sequences": "sequences"} | {
    name: name for name in ("encounters", "max_time", "ignore_eos")
}
_OTHERS = {"chat_template_kwargs": "template_options"} | {
    name: name for name in ("max_tokens", "truncate_prompt_tokens", "thinking_budget")
}
_DRAWING = ("steps", "seed", "negative_prompt", "guidance_scale", "lora_strength", "sampler", "clip_skip")
GENERATE_OPTIONS = sorted({*_SAMPLING, *_STOPS, *_OTHERS})

# By task: the keys that can hold what is asked, of which the first that is there counts; and the other keys.
_KEYS: dict[str, tuple[Sequence[str], Sequence[str]]] = {
    "generate": (("messages", "prompt", "input", "text"), ("system", "raw", *GENERATE_OPTIONS)),
    "embed": (("input", "text"), ("dimensions", "prompt_name", "truncate")),
    "rerank": (("documents",), ("query", "top_n", "truncate")),
    "classify": (("input", "text", "image", "data"), ("text_pair", "top_k", "truncate")),
    "transcribe": (("audio", "data", "input"), ("language", "prompt", "temperature", "translate")),
    "speak": (("input", "text"), ("voice", "speed", "response_format")),
    "draw": (("prompt", "input", "text"), ("size", "output_format", *_DRAWING)),
}


def generate_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """From `GENERATE_OPTIONS` to the fields of a `Generate`."""
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    return {
        "sampling": Sampling(**{name: given[name] for name in _SAMPLING & given.keys()}),
        "stops": Stops(**{field: given[name] for name, field in _STOPS.items() if name in given}),
        **{field: given[name] for name, field in _OTHERS.items() if name in given},
    }


class Translation:
    """An earlier op's result may hold more than a model needs, so a key is refused only if it looks like a slip."""

    def __init__(self, call: Call, info: ModelInfo) -> None:
        self._values = values = {
            name: value for name, value in {**call.arguments, **call.fixed}.items() if value is not None
        }
        self._defaults = dict(call.defaults or {})
        if "stop" in values:
            self._defaults.pop("encounters", None)  # which count the caller's stops
        tasks = [task for task in info.tasks or ["call"] if task in _KEYS]
        self._single, self._bulk = True, call.bulk
        self.request: Question = call
        if "call" in info.tasks or not tasks:
            return
        task = next((task for task in ("rerank", *tasks) if task in tasks and values.keys() & _KEYS[task][0]), tasks[0])
        mains, others = _KEYS[task]
        check_keys("arguments", call.fixed, [*mains, *others])
        for key in values.keys() - {*mains, *others}:
            if get_close_matches(str(key)[:100], [*mains, *others], 1, 0.88):
                raise unknown_key(key, key, [*mains, *others])
        if not (main := next((key for key in mains if key in values), None)):
            there = ", ".join(map(str, values)) or "nothing"
            raise InvalidRequest(
                f"To {task}, it needs the key {' or '.join(map(repr, mains))}, but was given {there:.300}."
            )
        self.request = self._generate(main, info.chat) if task == "generate" else self._task(task, values[main])

    def _generate(self, main: str, chat: bool) -> Generate:
        values, options = self._values, generate_fields(self._defaults | self._values)
        options["bulk"] = self._bulk
        check_flag("raw", values.get("raw"))
        if main != "messages" and (values.get("raw") or not chat):
            prompt = values[main]
            if "system" in values:
                check_text(main, prompt)
                check_text("system", values["system"])
                prompt = f"{values['system']}\n\n{prompt}"
            return Generate(prompts=[prompt], **options)
        messages = read_messages(values[main] if main == "messages" else [{"role": "user", "content": values[main]}])
        system = [Message("system", [values["system"]])] if "system" in values else []
        return Generate(messages=[*system, *messages], **options)

    def _task(self, task: str, given: Any) -> Question:
        get, bulk = self._values.get, self._bulk
        if task == "transcribe":
            audio = given if isinstance(given, bytes) else read_base64("audio", given)
            return Transcribe(
                audio, bool(get("translate")), get("language"), get("prompt"), get("temperature", 0), bulk
            )
        if task == "speak":
            return Speak(given, get("voice"), get("speed", 1), get("response_format", "wav"), bulk)
        if task == "draw":
            options = {name: self._values[name] for name in _DRAWING if name in self._values}
            return Draw(
                given, *read_size(get("size", "auto")), format=get("output_format", "png"), bulk=bulk, **options
            )
        truncate = -1 if get("truncate", task == "rerank") else None
        if task == "rerank":
            check_whole("top_n", get("top_n"), 1, 2**31)
            return Rerank(get("query"), given, truncate, None, bulk)  # type: ignore[arg-type]
        self._single = not isinstance(given, list)
        if task == "embed":
            return Embed([given] if self._single else given, get("dimensions"), get("prompt_name"), truncate, bulk)
        given = Pair(given, self._values["text_pair"]) if "text_pair" in self._values else given
        return Classify(classified([given] if self._single else given), get("top_k"), truncate, bulk)

    async def answer(self, events: Events) -> Events:
        """A `Result`; or `Piece`s of text, and how they ended. And the tokens that it took."""
        async with aclosing(events):
            if isinstance(self.request, Call):
                async for event in events:
                    yield event
            elif isinstance(self.request, Generate):
                async for event in events:
                    if isinstance(event, Delta) and event.reasoning and not event.text:
                        continue
                    if isinstance(event, Delta):
                        yield Piece({"text": event.text})
                    elif isinstance(event, Finish):
                        cut = event.reason in ("length", "deadline")
                        yield Piece({"text": "", "finish_reason": "length" if cut else "stop"})
                    if isinstance(event, Accepted | Finish | Usage):
                        yield event
            else:
                yield Result(self._result(received := [event async for event in events]))
                if isinstance(received[-1], Usage):
                    yield received[-1]

    def _result(self, events: Sequence[Any]) -> dict[str, Any]:
        cut = sum(event.truncated_tokens for event in events if isinstance(event, Usage))
        result: dict[str, Any] = {"truncated_tokens": cut} if cut else {}
        match events[0]:
            case Vectors(rows):
                return result | (
                    {"embedding": Array(rows.dtype, rows.shape[1:], rows.data)}
                    if self._single
                    else {"embeddings": rows}
                )
            case Labels(items):
                return result | (dict(items[0]) if self._single else {"results": items})
            case Relevance(scores):
                best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._values.get("top_n")]
                documents = self._values["documents"]
                return result | {
                    "results": [{"index": at, "relevance_score": scores[at], "text": documents[at]} for at in best]
                }
            case Picture(data, seed):
                return {"image": data, "seed": seed}
            case Heard(language, seconds) as heard:
                segments = [
                    {"start": each.start, "end": each.end, "text": each.text}
                    for each in events
                    if isinstance(each, Segment)
                ]
                text = "".join(str(each["text"]) for each in segments).strip()
                return {"text": text, "language": language, "duration": seconds, "segments": segments, **heard.warning}
        return {"audio": b"".join(event.data for event in events if isinstance(event, Sound))}
