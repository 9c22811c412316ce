"""The text engine's entry point."""

from roundhouse.core.engine import Host
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.text.batch import Chunk
from roundhouse.engines.text.engine import TextEngine
from roundhouse.engines.text.layout import Layout
from roundhouse.engines.text.opening import open_intake
from roundhouse.engines.text.runner import Runner


class TextBlueprint:
    """Reads all but the weights, so that most faults show before another model has made room for this one."""

    def __init__(self, spec: ModelSpec, host: Host) -> None:
        self._host, self._layout = host, Layout(spec, host)
        self._intake = open_intake(self._layout.paths, self._layout.model)
        self.footprint = self._layout.footprint()

    def load(self) -> TextEngine:
        runner = Runner(self._layout, self._host)
        runner.forward([Chunk([0], 0, [0], 1)])  # brings the weights into memory before the first request
        return TextEngine(self._intake, runner, self._host)
