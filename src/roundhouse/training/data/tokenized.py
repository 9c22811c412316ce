"""Examples as one base model's tokens."""

from roundhouse.chat.gguf_settings import with_gguf_settings
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.spec import ModelSpec
from roundhouse.generation.inputs.input_processor import load_input_processor
from roundhouse.generation.inputs.training_labels import Segment, segments_of
from roundhouse.models.registry import load_architecture
from roundhouse.store.files import blobs
from roundhouse.store.home import Home
from roundhouse.training.data.examples import Dataset, Example


class Tokenizing:
    """With the prompts that a version's requests get."""

    def __init__(self, home: Home, spec: ModelSpec) -> None:
        paths, self._spec = blobs.verified(home, spec.files), spec
        self.model, _ = load_architecture(paths, spec.files)
        paths_with_settings = with_gguf_settings(paths, spec.files, home.cache)
        self.processor = load_input_processor(paths_with_settings, self.model, spec.template)

    def __call__(self, dataset: Dataset, longest: int) -> list[tuple[Example, list[Segment]]]:
        """Examples that are too long, or that the template refuses, move to the dataset's rejects."""
        kept, results, longest = [], [], min(longest, self.model.context, self._spec.context or longest)
        for number, example in dataset.examples:
            try:
                if not (segments := segments_of(self._spec.as_served(example), self.processor, longest)):
                    raise InvalidRequest("it has no token to learn")
            except InvalidRequest as error:
                dataset.rejects.append((number, error.message))
            else:
                kept.append((number, example))
                results.append((example, segments))
        dataset.examples = kept
        return results
