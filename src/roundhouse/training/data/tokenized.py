"""Examples as one base model's tokens."""

from dataclasses import replace

from roundhouse.chat.gguf_settings import with_gguf_settings
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.examples import Example, is_learned, rejected_of
from roundhouse.core.spec import ModelSpec
from roundhouse.generation.inputs.input_processor import load_input_processor
from roundhouse.generation.inputs.training_labels import Segment, segments_of, takes_reasoning
from roundhouse.models.registry import load_architecture
from roundhouse.store.files import blobs
from roundhouse.store.home import Home
from roundhouse.training.data.examples import Dataset


class Tokenizing:
    """With the prompts that a version's requests get."""

    def __init__(self, home: Home, spec: ModelSpec) -> None:
        paths, self._spec = blobs.verified(home, spec.files), spec
        self.model, self.checkpoint = load_architecture(paths, spec.files)
        paths_with_settings = with_gguf_settings(paths, spec.files, home.cache)
        self.processor = load_input_processor(paths_with_settings, self.model, spec.template)
        if spec.adapter:
            self.processor = self.processor.adapted(None, blobs.verified(home, spec.adapter))

    def __call__(self, dataset: Dataset, longest: int, *, pairs: bool = False) -> list[tuple[Example, list[Segment]]]:
        """Examples that are too long, or that the template refuses, move to the dataset's rejects."""
        kept, results, unreasoned = [], [], 0
        longest = min(longest, self.model.context, self._spec.context or longest)
        for number, example in dataset.examples:
            try:
                if not (segments := segments_of(served := self._spec.as_served(example), self.processor, longest)):
                    raise InvalidRequest("it has no token to learn")
                segments += self._rejected(example, longest) if pairs else []
            except InvalidRequest as error:
                dataset.rejects.append((number, error.message))
            else:
                kept.append((number, example))
                results.append((example, segments))
                if any(is_learned(turn) and "reasoning_content" in turn for turn in example.get("messages", ())):
                    unreasoned += not takes_reasoning(self.processor.chat, served["template_options"])
        dataset.examples = kept
        if unreasoned:
            why = "thinking is off" if self.processor.chat.traits(tools=False).reasoning else "it has no format for it"
            dataset.notes.append(f"Examples whose reasoning is left out for this base, since {why}: {unreasoned}.")
        return results

    def _rejected(self, example: Example, longest: int) -> list[Segment]:
        if "rejected" not in example:
            raise InvalidRequest("it has no rejected answer, which the method dpo needs")
        segments = segments_of(self._spec.as_served(rejected_of(example)), self.processor, longest)
        return [
            replace(each, weights=[-weight for weight in each.weights or [1] * len(each.labels)]) for each in segments
        ]
