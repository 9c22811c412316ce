import random

import pytest
import tokenizers
from tokenizers import decoders, normalizers

from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.errors import ModelError
from roundhouse.generation.outputs.detokenizer import Detokenizer


@pytest.fixture
def sentencepiece(tmp_path):
    """In the style of Llama 2 and Mistral."""
    spellings = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    model = tokenizers.models.BPE({s: i for i, s in enumerate(spellings)}, [("▁", "a"), ("a", "b")], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.enable_truncation(4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.mark.parametrize("model", ["small", "tiny", "sentencepiece"])
def test_pieces_spell_the_text(model, request):
    tokenizer, rng = Tokenizer({"tokenizer.json": request.getfixturevalue(model) / "tokenizer.json"}), random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices("ab  \n\tñ漢🙂1", k=rng.randint(1, 20)))
        transcript = Detokenizer([], [], tokenizer.strips_space)
        for token in [0, *tokenizer.encode(text)]:
            transcript.push(token, tokenizer.visible_piece(token))
        assert transcript.take(final=True)[0] == text


def test_an_unknown_decoder_is_refused(sentencepiece):
    path = sentencepiece / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.save(str(path))
    with pytest.raises(ModelError, match="WordPiece"):
        Tokenizer({path.name: path})
