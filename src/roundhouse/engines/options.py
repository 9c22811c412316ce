"""What every engine but `text` reads from its spec."""

import logging
from dataclasses import replace

from roundhouse.core import strategy
from roundhouse.core.engine import Host
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.events import Footprint
from roundhouse.core.formats.sizes import parse_memory
from roundhouse.core.spec import ModelSpec
from roundhouse.runtime.devices import default_strategy
from roundhouse.weights.json_config import Config

WORKER_BYTES = 70 * 2**20  # a worker with NumPy, as measured on Linux
_OUTGROW_HALF = ("gemma", "gpt_oss", "t5")  # in the types of models whose activations exceed float16


def only_segment(spec: ModelSpec, default: str) -> strategy.Segment:
    first, *rest = strategy.parse(spec.strategy or default)
    if rest:
        raise ModelError(f"The {spec.engine} engine runs a model on one device, so its strategy cannot have '->'.")
    return first


def chosen_segment(spec: ModelSpec, model_type: object = None) -> tuple[strategy.Segment, str]:
    """The one that was asked for, or else the machine's best without quantisation; and why."""
    outgrows = any(family in str(model_type) for family in _OUTGROW_HALF)
    usual, reason = ("", "asked for") if spec.strategy else default_strategy(outgrows_half=outgrows)
    return only_segment(spec, usual.removesuffix("i8")), reason


def unquantized(segment: strategy.Segment, reason: str) -> tuple[str, str]:
    """A server's strategy is for all of its models, so one that has no quantised form says so rather than refusing."""
    if segment.quantization:
        reason = f"{segment.quantization} is not implemented for this model"
        logging.warning("The model runs as %s %s: %s.", segment.device, segment.dtype, reason)
    return f"{segment.device} {segment.dtype}", reason


def declared_memory(options: Config, host: Host, estimate: Footprint) -> Footprint:
    """For code whose needs cannot be worked out. What the option `memory` declares is charged on top of the rest."""
    try:
        declared = parse_memory("options.memory", options.get("memory", {}))
    except InvalidRequest as error:
        raise ModelError(error.message) from None
    for resource in declared.keys() - host.budget.keys():
        raise ModelError(f"options.memory names {resource}, for which the server has no budget. Give it in --memory.")
    return replace(estimate, growth=declared)
