"""The devices that PyTorch offers. Importing it takes seconds, so that happens only when one is asked about."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from roundhouse.core.errors import ModelError
from roundhouse.core.system import machine

if TYPE_CHECKING:
    import torch

CUDA_CONTEXT_BYTES = 512 * 2**20  # of a GPU's memory, for each process that uses it


def default_strategy(*, outgrows_half: bool = False) -> tuple[str, str]:
    """And why. A model whose activations are too large for float16 gets bfloat16, even where that is emulated."""
    half = "bf16" if outgrows_half else "fp16"
    if not machine.gpu_is_likely():
        return "cpu fp32i8", "no GPU was found"
    if not find_spec("torch"):
        return "cpu fp32i8", "the GPU needs the torch extra"
    import torch

    if torch.cuda.is_available():
        dtype = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else half
        return f"cuda {dtype}", "a GPU was found"
    if torch.backends.mps.is_available():
        return f"mps {half}", "a GPU was found"
    return "cpu fp32i8", "PyTorch finds no GPU"


def find_device(name: str) -> "torch.device":
    import torch

    device = torch.device(name.removeprefix("torch-"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ModelError(f"The strategy names {name}, but PyTorch finds {torch.cuda.device_count()} CUDA devices.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ModelError("The strategy names mps, but PyTorch finds no Apple GPU.")
    return device


def gpu_capacity(name: str) -> int:
    import torch

    return int(torch.cuda.get_device_properties(find_device(name)).total_memory)


def gpu_memory_used(name: str) -> int:
    import torch

    return torch.cuda.memory_reserved(name)
