"""The `image` engine's entry point."""

import logging
import os

from roundhouse.core.engine import Engine, Host
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.formats.diffusion import PREDICTIONS, Diffusion
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.extras import require
from roundhouse.core.tasks import Draw
from roundhouse.engines.pretrained import Placement
from roundhouse.weights.json_config import read_options

DEFAULTS = {"steps": 25, "guidance_scale": 7.5, "sampler": None, "clip_skip": None}
_SLACK_BYTES = 200 * 2**20


class ImageBlueprint:
    def __init__(self, spec: ModelSpec, host: Host) -> None:
        options = read_options(spec, "prediction", "zero_terminal_snr", *DEFAULTS)
        options.only("prediction", *PREDICTIONS)
        options.only("zero_terminal_snr", True, False)
        self._defaults = {name: options.get(name, usual) for name, usual in DEFAULTS.items()}
        try:
            Draw("", **self._defaults)
        except InvalidRequest as error:
            raise ModelError(f"options.{error.message}") from None
        for module in ("torch", "transformers", "diffusers"):
            require(module, "image", "A diffusion model")
        self._host, self._model = host, Diffusion(host.locate(spec.files), spec.options or {})
        self._placement = placement = Placement(spec, host)
        os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
        for name in ("bitsandbytes", "kernels"):  # which diffusers imports, and which warn that they are offline
            logging.getLogger(name).setLevel(logging.ERROR)
        # The VAE's activations are the largest, even beside the UNet's for the largest picture.
        growth = self._model.vae_bytes(1.5 * self._model.side**2) + _SLACK_BYTES
        self.footprint = placement.sized(self._model.weight_bytes(placement.element), growth)

    def load(self) -> Engine:
        from roundhouse.engines.image.engine import ImageEngine

        return ImageEngine(self._model, self._placement, self._host, self._defaults)
