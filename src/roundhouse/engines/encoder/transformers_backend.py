"""Any other encoder, and any encoder on a GPU, through `transformers`."""

from collections.abc import Iterator, Sequence
from typing import Any

import tokenizers

from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.core.events import ModelInfo
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.encoder.pooling import Floats, Recipe
from roundhouse.engines.encoder.text_inputs import Text, Texts
from roundhouse.engines.pretrained import Pretrained

_CLASSES = {
    "sequence": "AutoModelForSequenceClassification",
    "tokens": "AutoModelForTokenClassification",
    "picture": "AutoModelForImageClassification",
}
_PADDING = 0.2  # the largest share of a batch's tokens that may be padding
_ACTIVATION_BYTES = 512 * 2**20


class PaddedEncoder:
    texts: Texts

    def __init__(self, spec: ModelSpec, host: Host, recipe: Recipe, output: str) -> None:
        self._pretrained, self._recipe, self._output = Pretrained(spec, host), recipe, output
        self.footprint = self._pretrained.footprint(_ACTIVATION_BYTES)
        self.capacity = 2048 if self._pretrained.device == "cpu" else 16_384

    def load(self) -> None:
        pretrained = self._pretrained
        plain = "AutoModelForTextEncoding" if pretrained.config.get("is_encoder_decoder") else "AutoModel"
        if str(pretrained.config.get("architectures")).endswith("EncoderModel']"):
            plain = "AutoModelForTextEncoding"
        unused = ("pooler.",) if self._output == "hidden" else ()
        self._model = pretrained.model(_CLASSES.get(self._output, plain), unused)
        if self._output == "picture":
            self._processor = pretrained.part("AutoImageProcessor")
            return
        if self._model.main_input_name != "input_ids":
            raise ModelError("This model embeds something other than text, which Roundhouse does not implement.")
        tokenizer, config = pretrained.part("AutoTokenizer"), self._model.config.get_text_config()
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(f"The model's {type(tokenizer).__name__} has no tokenizer.json, and none can be made.")
        table = getattr(getattr(self._model.base_model, "embeddings", None), "position_embeddings", None)
        reserved = -1 if getattr(table, "padding_idx", None) is None else table.padding_idx  # type: ignore[union-attr]
        positions = getattr(config, "max_position_embeddings", 2**15) - reserved - 1
        types = getattr(config, "type_vocab_size", 0) if "token_type_ids" in tokenizer.model_input_names else 0
        self._typed, self._pad = types > 1, getattr(config, "pad_token_id", None)
        self.texts = Texts(
            tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()),
            int(min(self._recipe.longest or tokenizer.model_max_length, positions)),
            config.vocab_size,
            types,
            self._recipe,
        )

    def info(self, *tasks: str) -> ModelInfo:
        return self._pretrained.info(0 if self._output == "picture" else self.texts.context, *tasks)

    def pixels(self, picture: Any) -> Any:
        return self._processor(images=picture, return_tensors="pt")["pixel_values"]

    def run(self, inputs: Sequence[Any]) -> Iterator[tuple[int, Floats]]:
        import torch

        self._pretrained.use_granted_cores()
        if self._output == "picture":
            pixels = torch.cat(list(inputs)).to(self._model.device, self._model.dtype)
            yield from enumerate(self._model(pixel_values=pixels).logits.float().cpu().numpy())
            return
        # A decoder's classifier finds a text's end by the padding, so one that has no such token runs alone.
        alone = self._output == "sequence" and self._pad is None
        for group in by_length([len(text) for text in inputs], -1 if alone else _PADDING):
            for index, rows in zip(group, self._forward([inputs[index] for index in group]), strict=True):
                yield index, rows if self._output == "sequence" else rows[: len(inputs[index])]

    def _forward(self, texts: Sequence[Text]) -> Any:
        import torch

        def padded(rows: Iterator[Sequence[int]], value: int) -> torch.Tensor:
            longest = max(map(len, texts))
            return torch.tensor([[*row, *[value] * (longest - len(row))] for row in rows], device=self._model.device)

        fields = {
            "input_ids": padded((text.ids for text in texts), self._pad or 0),
            "attention_mask": padded(([1] * len(text) for text in texts), 0),
        }
        if self._typed:
            fields["token_type_ids"] = padded((text.types for text in texts), 0)
        result = self._model(**fields)
        if self._output == "pooler":
            return result.pooler_output[:, None].float().cpu().numpy()
        return (result.last_hidden_state if self._output == "hidden" else result.logits).float().cpu().numpy()


def by_length(lengths: Sequence[int], padding: float) -> list[list[int]]:
    """Indices in groups of similar length, each with at most this share of padding."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        joined = [lengths[each] for each in (*groups[-1], index)] if groups else []
        if joined and sum(joined) >= (1 - padding) * joined[0] * len(joined):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups
