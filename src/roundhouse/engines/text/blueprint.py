"""The text engine's entry point."""

from collections import Counter
from dataclasses import replace

from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Footprint
from roundhouse.core.spec import DRAFT, ModelSpec
from roundhouse.engines.text.engine import TextEngine
from roundhouse.generation.loader import open_intake
from roundhouse.generation.memory_plan import Layout
from roundhouse.generation.model_runner import Runner
from roundhouse.generation.spec_decode.draft_model import DraftModel
from roundhouse.generation.spec_decode.proposer import Drafter
from roundhouse.runtime.batch import PAGE, Chunk

_PROBE = "The 2 quick naïve foxes\n\tdef jump(over): 狐 #1234"


class TextBlueprint:
    """Reads all but the weights, so that most faults show before another model has made room for this one."""

    def __init__(self, spec: ModelSpec, host: Host) -> None:
        self._host, self._layout = host, Layout(spec, host)
        self._intake = open_intake(self._layout.paths, self._layout.model)
        self._draft, self.footprint = self._plan_draft(spec), self._layout.footprint()
        if self._draft:
            own, more = self.footprint, self._draft.footprint(alone=False)
            private, growth = Counter(own.private) + Counter(more.private), Counter(own.growth) + Counter(more.growth)
            self.footprint = Footprint(dict(private), dict(growth), {**own.shared, **more.shared}, own.capacity)

    def load(self) -> TextEngine:
        runner, draft = self._warm(self._layout), None
        if self._draft:
            draft = DraftModel(self._warm(self._draft), self._layout.vocabulary)
        return TextEngine(self._intake, runner, self._host, Drafter(draft) if self._layout.speculates else None)

    def _warm(self, layout: Layout) -> Runner:
        runner = Runner(layout, self._host)
        runner.forward([Chunk([0], 0, [0], 1)])  # brings the weights into memory before the first request
        return runner

    def _plan_draft(self, spec: ModelSpec) -> Layout | None:
        """It runs as the model's first layers do, and caches as many tokens."""
        files = {name.removeprefix(DRAFT): each for name, each in spec.files.items() if name.startswith(DRAFT)}
        if not files:
            return None
        if not self._layout.speculates:
            raise ModelError("A draft model is of no use to RWKV, or with the option speculate set to false.")
        strategy, probed = self._layout.plans[0].segment.name, self._intake.tokenizer.encode(_PROBE)
        try:
            draft = Layout(replace(spec, files=files, strategy=strategy), self._host, self._layout.pages * PAGE)
            alike = not draft.recurrent and Tokenizer(draft.paths).encode(_PROBE) == probed
        except ModelError as error:
            raise ModelError(f"The draft model: {error.message}") from None
        if not alike:
            raise ModelError("The draft model must be a transformer with the model's own tokenizer.")
        return draft
