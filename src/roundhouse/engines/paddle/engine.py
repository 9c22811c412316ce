"""The `paddle` engine: named tensors in and out of Paddle's own predictor, with `NAME.lod` for ragged ones.

Paddle may come with its own NumPy, so nothing here imports either until it loads.
"""

import re
from collections.abc import Mapping
from typing import Any, Self

from roundhouse.core import environments
from roundhouse.core.engine import Events, Host
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.events import Footprint, ModelInfo, Result
from roundhouse.core.formats.paddle import DTYPES, SERVER_CONFIG, Signature, Variable, program_of
from roundhouse.core.formats.text import read_text
from roundhouse.core.requests import Request
from roundhouse.core.spec import ModelSpec
from roundhouse.core.tasks import Call
from roundhouse.engines.options import WORKER_BYTES, only_segment
from roundhouse.engines.user_values import from_wire, to_wire
from roundhouse.engines.worker_thread import WorkerThread
from roundhouse.weights.json_config import read_options

_LIBRARY_BYTES = _ACTIVATION_BYTES = 256 * 2**20


class PaddleEngine:
    info: ModelInfo

    def __init__(self, spec: ModelSpec, host: Host) -> None:
        read_options(spec)
        if not (program := program_of(spec.files)):
            raise ModelError("The paddle engine needs a .pdmodel or .json file with its .pdiparams, or a __model__.")
        self._host, self._program, self._gpu = host, program, only_segment(spec, "cpu fp32").gpu
        self._folder, self._thread = host.folder(spec.files), WorkerThread(host.working)
        size = sum(path.stat().st_size for path in host.locate(spec.files).values())
        self.footprint = Footprint({"ram": WORKER_BYTES + _LIBRARY_BYTES + 2 * size}, {"ram": _ACTIVATION_BYTES})

    def load(self) -> Self:
        environments.activate(environments.of_version(self._folder, self._host.cache, self._host.report))
        import paddle

        if self._gpu is not None and not paddle.is_compiled_with_cuda():
            raise ModelError("This Paddle has no CUDA. Install paddlepaddle-gpu beside the server, or use 'cpu fp32'.")
        self._predictor = self._thread.block(lambda: self._open(paddle.inference))
        described = self._folder / SERVER_CONFIG
        signature = Signature.read(read_text(described), SERVER_CONFIG) if described.exists() else Signature()
        feeds = {each.name: each for each in signature.feeds}
        self._feeds = [feeds.get(name, Variable(name, name, -1)) for name in self._predictor.get_input_names()]
        self._aliases = {each.name: each.alias for each in signature.fetches}
        device, backend = "cpu" if self._gpu is None else f"cuda:{self._gpu}", f"paddle {paddle.__version__}"
        self.info = ModelInfo("paddle", device, backend, 0, False, "the file sets the precision", {}, ["call"])
        return self

    def _open(self, inference: Any) -> Any:
        graph, weights = self._program
        try:
            config = inference.Config(*[str(self._folder / each) for each in ((graph, weights) if weights else ("",))])
            config.disable_glog_info()
            config.set_cpu_math_library_num_threads(self._host.cores)
            config.switch_ir_optim(False)  # as in Paddle Serving; some passes lose a tensor's lod
            config.disable_gpu() if self._gpu is None else config.enable_use_gpu(100, self._gpu)
            return inference.create_predictor(config)
        except Exception as error:  # its errors have no common class
            raise ModelError(f"{graph} is damaged, or not a model that this Paddle runs: {_cause(error)}") from None

    async def run(self, request: Request) -> Events:
        assert isinstance(request, Call)
        yield Result(await self._thread.run(lambda: self._predict(from_wire({**request.arguments, **request.fixed}))))

    def _predict(self, given: Mapping[str, Any]) -> Any:
        import numpy as np

        for feed in self._feeds:
            if (key := feed.alias if feed.alias in given else feed.name) not in given:
                takes = ", ".join(each.alias for each in self._feeds)
                raise InvalidRequest(f"{feed.alias} is missing. The model takes: {takes}.", feed.alias)
            handle, tensor = self._predictor.get_input_handle(feed.name), _tensor(key, given[key], feed.type)
            lod = given.get(f"{key}.lod")
            handle.copy_from_cpu(tensor)
            if lod is not None or handle.lod():  # a handle keeps its last one
                handle.set_lod([] if lod is None else [_offsets(f"{key}.lod", lod, len(tensor))])
        try:
            self._predictor.run()
        except Exception as error:  # wrong shapes and indices are the usual cause
            raise InvalidRequest(f"The model refused these inputs: {_cause(error)}") from None
        results = {}
        for name in self._predictor.get_output_names():
            handle, key = self._predictor.get_output_handle(name), self._aliases.get(name, name)
            results[key] = handle.copy_to_cpu()
            results |= {f"{key}.lod": np.array(level, np.int32) for level in handle.lod()[:1]}
        return to_wire(results)


def _tensor(name: str, value: object, kind: int) -> Any:
    """With no prototxt to say its type, it keeps its own, but that fractions have 32 bits."""
    import numpy as np

    try:
        if (given := np.asarray(value)).dtype.kind in "biufc" and given.ndim:
            usual = "float32" if given.dtype == "float64" else given.dtype
            return np.ascontiguousarray(given, DTYPES[kind] if 0 <= kind < len(DTYPES) else usual)
    except ValueError:
        pass
    raise InvalidRequest(f"{name} must be a rectangular array of numbers.", name)


def _offsets(name: str, lod: Any, rows: int) -> list[int]:
    """Paddle would read past the tensor's end."""
    offsets = lod.tolist() if hasattr(lod, "tolist") else lod
    valid = isinstance(offsets, list) and len(offsets) > 1 and all(type(each) is int for each in offsets)
    if not (valid and offsets == sorted(offsets) and (offsets[0], offsets[-1]) == (0, rows)):
        raise InvalidRequest(f"{name} must be whole numbers that rise from 0 to the {rows} rows.", name)
    return list(offsets)


def _cause(error: Exception) -> str:
    """Without the traceback of whoever exported it, and the place in Paddle's source."""
    found = re.search(r"(?s)(?:\(\w+\)|\w+Error:) (.*?)(?:\[Hint|\(at |$)", str(error))
    return " ".join((found[1] if found else str(error)).split())[:400]
