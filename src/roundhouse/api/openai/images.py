"""`/v1/images/generations`."""

import base64
import time
from typing import Annotated, Literal

from fastapi import FastAPI, Request, Response

from roundhouse.api.dispatch import ask, reply
from roundhouse.api.http.body import Body, only, read_json, validate
from roundhouse.core.tasks import Draw, read_size
from roundhouse.pool.pool import Pool

_OURS = {"n", "steps", "seed", "negative_prompt", "guidance_scale", "lora_strength", "sampler", "clip_skip"}


class GenerationBody(Body):
    model: str
    prompt: str
    n: int = 1
    size: str = "auto"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = 100
    response_format: Annotated[str, only("b64_json")] = "b64_json"
    quality: Annotated[str, only("auto", "standard")] = "auto"
    background: Annotated[str, only("auto", "opaque")] = "auto"
    stream: Annotated[bool, only(False)] = False
    partial_images: Annotated[int, only(0)] = 0
    # Beyond OpenAI's
    steps: int | None = None
    seed: int | None = None
    negative_prompt: str | None = None
    guidance_scale: float | None = None
    lora_strength: float | None = None
    sampler: str | None = None
    clip_skip: int | None = None


def add_routes(app: FastAPI, pool: Pool) -> None:
    @app.post("/v1/images/generations")
    async def generate(request: Request) -> Response:
        body = validate(GenerationBody, await read_json(request))
        options = body.model_dump(include=_OURS)
        options.update(format=body.output_format, quality=body.output_compression)
        pictures, headers = await ask(pool, request, body.model, Draw(body.prompt, *read_size(body.size), **options))
        data = [{"b64_json": base64.b64encode(each.data).decode(), "seed": each.seed} for each in pictures]
        facts = {"output_format": body.output_format, "size": f"{pictures[0].width}x{pictures[0].height}"}
        return reply({"created": int(time.time()), "data": data, **facts}, headers)
