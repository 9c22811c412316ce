"""The text engine's entry point."""

from collections import Counter
from dataclasses import replace

from roundhouse.core.engine import Blueprint, Host
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Footprint
from roundhouse.core.formats.file_names import DRAFT
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.gguf import own_or_llama_server
from roundhouse.engines.text.engine import TextEngine
from roundhouse.generation.disk_cache import open_disk_cache
from roundhouse.generation.engine_core import EngineCore
from roundhouse.generation.inputs.input_processor import load_input_processor
from roundhouse.generation.memory_plan import MemoryPlan
from roundhouse.generation.model_runner import ModelRunner
from roundhouse.generation.spec_decode.draft_model import DraftModel
from roundhouse.generation.spec_decode.proposer import Proposer
from roundhouse.runtime.batch import Chunk

_PROBE = "The 2 quick naïve foxes\n\tdef jump(over): 狐 #1234"


def plan(spec: ModelSpec, host: Host) -> Blueprint:
    return own_or_llama_server(TextBlueprint, spec, host)


class TextBlueprint:
    """Reads all but the weights, so that most faults show before another model has made room for this one."""

    def __init__(self, spec: ModelSpec, host: Host) -> None:
        self._files = spec.files
        self._host, self._plan = host, MemoryPlan(spec, host)
        self._processor = load_input_processor(self._plan.paths, self._plan.model, spec.template)
        self._processor.see(self._plan.tower, self._plan.why_blind)
        self._draft, self.footprint = self._plan_draft(spec), self._plan.footprint()
        if self._draft:
            own, more = self.footprint, self._draft.footprint(alone=False)
            private, growth = Counter(own.private) + Counter(more.private), Counter(own.growth) + Counter(more.growth)
            self.footprint = Footprint(dict(private), dict(growth), {**own.shared, **more.shared}, own.capacity)

    def load(self) -> TextEngine:
        runner, draft = self._warm(self._plan), None
        if self._draft:
            draft = DraftModel(self._warm(self._draft), self._plan.vocab_size)
        proposer = Proposer(draft, replays=self._plan.model.is_recurrent) if self._plan.speculates else None
        disk = open_disk_cache(runner, self._files, self._host) if self._plan.disk_cache else None
        return TextEngine(self._processor, runner, self._host, EngineCore(runner, proposer, disk))

    def _warm(self, planned: MemoryPlan) -> ModelRunner:
        runner = ModelRunner(planned, self._host)
        runner.forward([Chunk([0], 0, [0], 1)])  # brings the weights into memory before the first request
        return runner

    def _plan_draft(self, spec: ModelSpec) -> MemoryPlan | None:
        """It runs as the model's first layers do, and caches as many tokens."""
        files = {name.removeprefix(DRAFT): each for name, each in spec.files.items() if name.startswith(DRAFT)}
        if not files:
            return None
        if not self._plan.speculates:
            raise ModelError("A draft model is of no use with the option speculate set to false.")
        strategy, probed = self._plan.stages[0].segment.name, self._processor.tokenizer.encode(_PROBE)
        try:
            draft = MemoryPlan(replace(spec, files=files, strategy=strategy), self._host, max(self._plan.cache_sizes))
            alike = load_input_processor(draft.paths, draft.model).tokenizer.encode(_PROBE) == probed
        except ModelError as error:
            raise ModelError(f"The draft model: {error.message}") from None
        if not alike:
            raise ModelError("The draft model must have the model's own tokenizer.")
        return draft
