"""An ONNX file: sized, then opened on the device that its strategy names."""

from typing import Any

from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Footprint, ModelInfo
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.extras import require
from roundhouse.engines.options import WORKER_BYTES, only_segment

_ACTIVATION_BYTES = 256 * 2**20


class Session:
    def __init__(self, spec: ModelSpec, host: Host) -> None:
        require("onnxruntime", "onnx", "An ONNX file")
        names = [name for name in spec.files if name.endswith(".onnx")]
        if len(names) != 1:
            raise ModelError(f"The {spec.engine} engine needs one .onnx file.")
        self._engine, self._cores, self._gpu = spec.engine, host.cores, only_segment(spec, "cpu fp32").gpu
        self.path = host.folder(spec.files) / names[0]
        size = sum(path.stat().st_size for path in host.locate(spec.files).values())
        self.footprint = Footprint({"ram": WORKER_BYTES + 2 * size}, {"ram": _ACTIVATION_BYTES})

    def open(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._cores, 4
        options.enable_cpu_mem_arena = False  # or one large input would keep its memory for good
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other models share these cores
        providers: list[Any] = ["CPUExecutionProvider"]
        if self._gpu is not None:
            if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
                raise ModelError("This ONNX Runtime has no CUDA. Install onnxruntime-gpu, or use 'cpu fp32'.")
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": self._gpu}))
        try:
            session = onnxruntime.InferenceSession(self.path, options, providers)
        except Exception as error:  # its errors have no common class
            cause = str(error).replace(str(self.path), self.path.name)
            raise ModelError(
                f"{self.path.name} is damaged, or not a model that ONNX Runtime runs: {cause:.300}"
            ) from None
        self._provider = session.get_providers()[0].removesuffix("ExecutionProvider").lower()
        return session

    def info(self, task: str) -> ModelInfo:
        reason = "the file sets the precision"
        return ModelInfo(self._engine, self._provider, f"onnxruntime ({self._provider})", 0, False, reason, {}, [task])
