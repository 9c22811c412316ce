"""Examples as one base model's tokens."""

from roundhouse.core.errors import InvalidRequest
from roundhouse.generation.inputs.input_processor import InputProcessor
from roundhouse.generation.inputs.training_labels import Segment, segments_of
from roundhouse.training.data.examples import Dataset, Example


def tokenize(dataset: Dataset, processor: InputProcessor, longest: int) -> list[tuple[Example, list[Segment]]]:
    """Examples that are too long, or that the template refuses, move to the dataset's rejects."""
    kept, results = [], []
    for number, example in dataset.examples:
        try:
            if not (segments := segments_of(example, processor, longest)):
                raise InvalidRequest("it has no token to learn")
        except InvalidRequest as error:
            dataset.rejects.append((number, error.message))
        else:
            kept.append((number, example))
            results.append((example, segments))
    dataset.examples = kept
    return results
