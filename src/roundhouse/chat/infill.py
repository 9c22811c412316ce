"""Prompts for models that fill in the middle of a text."""

from dataclasses import dataclass

from roundhouse.chat.tokenizer import Tokenizer

# The tokens before the prefix, before the suffix and before the answer. Without the third, the suffix comes first.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("[PREFIX]", "[SUFFIX]"),  # Codestral
)
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<|file_separator|>", "<|repo_name|>", "▁<EOT>")


@dataclass(frozen=True)
class Infill:
    tokenizer: Tokenizer
    markers: list[int]

    @property
    def ends(self) -> list[int]:
        return [*self.markers, *(self.tokenizer.added[each] for each in _ENDS if each in self.tokenizer.added)]

    def tokens(self, prefix: str, suffix: str) -> list[int]:
        before, after = (
            [marker, *self.tokenizer.encode_literally(text)]
            for marker, text in zip(self.markers, (prefix, suffix), strict=False)
        )
        start = self.tokenizer.encode("", add_special=True)[:1]
        return [*start, *before, *after, self.markers[2]] if len(self.markers) == 3 else [*start, *after, *before]


def infill_of(tokenizer: Tokenizer) -> Infill | None:
    found = (markers for markers in _MARKERS if all(each in tokenizer.added for each in markers))
    return next((Infill(tokenizer, [tokenizer.added[each] for each in markers]) for markers in found), None)
