"""Draws one request at a time, in the order of arrival, each with its own LoRA or none."""

import asyncio
import io
import secrets
from collections.abc import Generator, Mapping
from contextlib import aclosing, closing
from dataclasses import replace
from typing import Any

import torch

from roundhouse.core import limits
from roundhouse.core.engine import Events, Host
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.events import Footprint, Picture, Progress
from roundhouse.core.formats.diffusion import LORA, TITLES, Diffusion
from roundhouse.core.requests import Attach, Detach, Request
from roundhouse.core.tasks import Draw
from roundhouse.engines.image.denoising import draw
from roundhouse.engines.image.layer_names import layers_of
from roundhouse.engines.image.loading import load_parts
from roundhouse.engines.image.lora import Change, applied, read_lora
from roundhouse.engines.pretrained import Placement
from roundhouse.engines.worker_thread import WorkerThread


class ImageEngine:
    def __init__(self, model: Diffusion, placement: Placement, host: Host, defaults: Mapping[str, Any]) -> None:
        self._placement, self._host = placement, host
        self._defaults = {"width": model.side, "height": model.side, **defaults}
        host.report(Progress("Loading weights", 0, 1))
        dtype = getattr(torch, placement.dtype)
        self._parts = load_parts(model, placement.folder, torch.device(placement.device), dtype)
        host.report(Progress("Loading weights", 1, 1))
        self._layers = list(layers_of(self._parts.networks))
        self._adapters: dict[str, list[Change]] = {}
        self._thread, self._turn = WorkerThread(host.working), asyncio.Lock()
        try:
            list(self._draw(self._settled(Draw("", 64, 64, steps=4)), []))
        except Exception as error:
            raise ModelError(f"The model cannot draw: {error!s:.300}") from None
        details = {"family": TITLES[model.family], "prediction": model.prediction, "size": f"{model.side}x{model.side}"}
        self.info = replace(placement.info(limits.PICTURE_TOKENS, "draw", "adapt"), details=details)

    async def run(self, request: Request) -> Events:
        if isinstance(request, Attach):
            yield await asyncio.to_thread(self._attach, request)
        elif isinstance(request, Detach):
            self._adapters.pop(request.key, None)
        elif not isinstance(request, Draw):
            raise InvalidRequest("This model only draws.", "model")
        else:
            steps = self._draw(self._settled(request), self._adapters[request.adapter] if request.adapter else [])
            async with self._turn, aclosing(self._thread.iterate(steps)) as pictures:
                async for picture in pictures:
                    yield picture

    def _attach(self, request: Attach) -> Footprint:
        if LORA not in request.files:
            raise ModelError("A diffusion model's adapter is a LoRA in one .safetensors file.")
        changes = read_lora(self._host.locate(request.files)[LORA], self._layers, self._parts.dtype)
        self._adapters[request.key] = changes
        return Footprint({self._placement.resource: sum(each.down.nbytes + each.up.nbytes for each in changes)})

    def _settled(self, request: Draw) -> Draw:
        model = self._parts.model
        request = replace(
            request, **{key: usual for key, usual in self._defaults.items() if getattr(request, key) is None}
        )
        assert request.width and request.height and request.guidance_scale is not None
        if request.width * request.height > (most := limits.PICTURE_AREAS * model.side**2):
            raise InvalidRequest(f"This model draws {model.side}x{model.side}, and at most {most} pixels.", "size")
        if request.lora_strength is not None and not request.adapter:
            raise InvalidRequest("lora_strength needs a name that has a LoRA, and this one has none.", "lora_strength")
        if request.negative_prompt and request.guidance_scale <= 1:
            raise InvalidRequest("negative_prompt has an effect only if guidance_scale is above 1.", "negative_prompt")
        if model.xl and request.clip_skip not in (None, 2):
            raise InvalidRequest("SDXL always has a clip_skip of 2.", "clip_skip")
        if (request.clip_skip or 1) > model.encoder_layers:
            raise InvalidRequest(f"clip_skip can be at most {model.encoder_layers} for this model.", "clip_skip")
        return request

    def _draw(self, request: Draw, changes: list[Change]) -> Generator[Picture | None, None, None]:
        first = secrets.randbits(32) if request.seed is None else request.seed
        with applied(changes, 1 if request.lora_strength is None else request.lora_strength):
            for seed in range(first, first + request.n):
                picture = yield from self._granted(draw(self._parts, request, seed))
                picture.save(file := io.BytesIO(), request.format, quality=request.quality)
                yield Picture(file.getvalue(), seed, *picture.size)

    def _granted(self, steps: Generator[None, None, Any]) -> Generator[None, None, Any]:
        """Each step on the cores that are granted by then."""
        with closing(steps):
            while True:
                self._placement.use_granted_cores()
                try:
                    next(steps)
                except StopIteration as end:
                    return end.value
                yield None
