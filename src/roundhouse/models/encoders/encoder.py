"""What the encoder engine asks of a family."""

from collections.abc import Sequence

from roundhouse.runtime.architecture import Architecture, Floats
from roundhouse.runtime.stage import Stage


class Encoder(Architecture):
    kind: str  # its `model_type`
    intermediate_size: int
    type_vocab_size = 0
    is_causal = False

    def embed(self, stage: Stage, ids: Sequence[int], types: Sequence[int]) -> Floats:
        return stage.embed(self.embedding, ids)
