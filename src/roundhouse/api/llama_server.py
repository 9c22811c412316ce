"""`/tokenize`, `/detokenize` and `/infill`, in llama-server's shapes. The first two also take vLLM's."""

from collections.abc import Iterable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import Field

from roundhouse.api.dispatch import Json, ask, reply, server_event
from roundhouse.api.http.body import Body, read_json, validate
from roundhouse.api.http.errors import error_body
from roundhouse.api.openai.schema import ChatBody, Common
from roundhouse.api.replies import Writer, converse
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.events import Delta, Event, Usage
from roundhouse.core.requests import Generate, Tokenize
from roundhouse.pool.pool import Pool


class TokenizeBody(Body):
    model: str
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    # vLLM's
    prompt: str | None = None
    add_special_tokens: bool = True


class TokenizeChat(ChatBody):
    with_pieces: bool = False


class DetokenizeBody(Body):
    model: str
    tokens: list[Any]


class Extra(Body):
    filename: str = ""
    text: str


class InfillBody(Common):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[Extra] = Field(default_factory=list, fail_fast=True)  # other files, as context
    prompt: str = ""  # the start of the middle
    n_predict: int | None = None

    def request(self) -> Generate:
        context = "".join(f"{each.filename}\n{each.text}\n\n".lstrip("\n") for each in self.input_extra)
        most = self.max_tokens if self.n_predict is None else self.n_predict
        prefix = context + self.input_prefix + self.prompt
        # With 0, an editor only warms the cache.
        return self._generate(prompts=[prefix], suffix=self.input_suffix, max_tokens=1 if most == 0 else most)


def add_routes(app: FastAPI, pool: Pool) -> None:
    async def read(request: Request) -> Json:
        """llama-server's clients name no model, which will do where there is only one."""
        given, names = await read_json(request), pool.visible(request.scope["caller"])
        return given if given.get("model") or len(names) != 1 else given | {"model": next(iter(names))}

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        given = await read(request)
        body = validate(TokenizeChat, given) if given.get("messages") else validate(TokenizeBody, given)
        if isinstance(body, TokenizeChat):
            asked = Tokenize(body.request())
        elif body.prompt is None:
            asked = Tokenize(body.content, body.add_special, body.parse_special)
        else:
            asked = Tokenize(body.prompt, body.add_special_tokens)
        [found], headers = await ask(pool, request, body.model, asked)
        pairs = zip(found.tokens, found.pieces, strict=False)
        tokens = (
            [{"id": token, "piece": _spelling(piece)} for token, piece in pairs] if body.with_pieces else found.tokens
        )
        context = (await pool.info(pool.resolved(body.model), caller=request.scope["caller"])).context
        return reply({"tokens": tokens, "count": len(found.tokens), "max_model_len": context}, headers)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = validate(DetokenizeBody, await read(request))
        [found], headers = await ask(pool, request, body.model, Tokenize(body.tokens))
        return reply({"content": found.text, "prompt": found.text}, headers)

    @app.post("/infill")
    async def infill(request: Request) -> Response:
        body = validate(InfillBody, await read(request))
        return await converse(pool, request, body.model, body.request(), InfillWriter(body), body.stream)


def _spelling(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


class InfillWriter(Writer):
    def __init__(self, body: InfillBody) -> None:
        self._model, self._silent = body.model, body.n_predict == 0

    def pieces(self, event: Event) -> Iterable[Json]:
        if isinstance(event, Delta) and not (self._silent or event.choice):
            yield {"content": event.text, "stop": False}
        elif isinstance(event, Usage):
            yield self.whole() | {"content": ""}

    def whole(self) -> Json:
        answer, usage = self.answer, self.usage
        return {
            "content": "" if self._silent else answer.text,
            "model": self._model,
            "stop": True,
            "stop_type": "limit" if answer.cut else "word" if answer.finish.stop else "eos",
            "stopping_word": answer.finish.stop if isinstance(answer.finish.stop, str) else "",
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": False,
        }

    def failure(self, error: RoundhouseError) -> Json:
        return error_body(error)

    def framed(self, piece: Json) -> bytes:
        return server_event(piece)
