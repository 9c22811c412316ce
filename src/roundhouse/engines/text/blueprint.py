"""The text engine's entry point."""

from roundhouse.core.engine import Host
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.options import read_options
from roundhouse.engines.text.batch import Chunk
from roundhouse.engines.text.engine import TextEngine
from roundhouse.engines.text.intake import Intake
from roundhouse.engines.text.layout import Layout
from roundhouse.engines.text.runner import Runner
from roundhouse.engines.text.tokenizer import Tokenizer


class TextBlueprint:
    """Reads all but the weights, so that most faults show before another model has made room for this one."""

    def __init__(self, spec: ModelSpec, host: Host) -> None:
        read_options(spec)
        self._host, self._layout = host, Layout(spec, host)
        self._intake = Intake(self._layout.paths, Tokenizer(self._layout.paths))
        self.footprint = self._layout.footprint()

    def load(self) -> TextEngine:
        runner = Runner(self._layout, self._host)
        runner.forward([Chunk([0], 0, [0], 1)])  # brings the weights into memory before the first request
        return TextEngine(self._intake, runner, self._host)
