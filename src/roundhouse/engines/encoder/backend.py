"""What the engine asks of either back end."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from roundhouse.core.events import ModelInfo
from roundhouse.engines.encoder.pooling import Floats
from roundhouse.engines.encoder.text_inputs import Texts


class Backend(Protocol):
    """A loaded model, which gives one `output` for each input.

    That is `hidden` (a row for each token), `pooler` (BERT's one pooled row), or the logits of a `sequence`, of its
    `tokens`, or of a `picture`.
    """

    texts: Texts
    capacity: int  # tokens in a batch, unless one text alone has more

    def info(self, *tasks: str) -> ModelInfo: ...

    def pixels(self, picture: Any) -> Any: ...

    def run(self, inputs: Sequence[Any]) -> Iterator[tuple[int, Floats]]:
        """Each input's index and output, which is valid until the next is asked for."""
