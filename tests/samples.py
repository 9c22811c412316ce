"""Real sentences and pictures that come with Python and scikit-learn, and the real models that tests use."""

import base64
import io
import random
import re
from pydoc_data.topics import topics

MINI, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
BERT, RERANKER = "google-bert/bert-base-uncased", "cross-encoder/ms-marco-MiniLM-L6-v2"
MOOD, NAMES = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "dslim/bert-base-NER"
RESNET, WHISPER = "microsoft/resnet-50", "openai/whisper-tiny"
VOICE = "rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def sentences(count, seed=0):
    """Of 3 to 80 words."""
    text = " ".join(" ".join(text for _, text in sorted(topics.items())).split())
    prose = [
        each for each in re.split(r"(?<=[a-z)][.?]) (?=[A-Z])", text) if not re.search(r"[=|*+-]{3}|::=|>>>", each)
    ]
    return random.Random(seed).sample(sorted({each for each in prose if 3 <= len(each.split()) <= 80}), count)


def photo(name="flower.jpg"):
    from PIL import Image
    from sklearn.datasets import load_sample_image

    return Image.fromarray(load_sample_image(name))


def file_of(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_uri(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
