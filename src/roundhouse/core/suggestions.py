"""A few models to begin with, and how fast this machine would run them."""

from dataclasses import dataclass

from roundhouse.core.system import extras
from roundhouse.core.system.bandwidth import bandwidth

_MB = 10**6
_SLOWEST = 3  # tokens a second, below which a chat is no pleasure


@dataclass(frozen=True)
class Suggestion:
    name: str
    source: str
    purpose: str
    download: int  # bytes
    memory: int
    tokens_per_second: int | None  # for one client, on the processor


# In MB: the download, its share of the budget, and the weights that each token reads. Then the extra that it needs.
_MODELS = [
    ("smollm3", "HuggingFaceTB/SmolLM3-3B", "Chat, reasoning and tools", 6170, 3700, 3200, None),
    ("granite", "ibm-granite/granite-3.1-1b-a400m-instruct", "Quick chat and tools", 2670, 1700, 480, None),
    ("smollm2", "HuggingFaceTB/SmolLM2-360M-Instruct", "A small base for fine-tuning", 730, 600, 380, None),
    ("smolvlm", "HuggingFaceTB/SmolVLM-256M-Instruct", "Questions about pictures", 520, 600, 150, None),
    ("embedder", "sentence-transformers/all-MiniLM-L6-v2", "Embeddings for search", 90, 200, None, None),
    ("whisper", "openai/whisper-small", "Transcription", 970, 3300, None, "speech"),
]


def suggest(budget: int) -> list[Suggestion]:
    """Those that fit the memory `budget`. One client's tokens come as fast as the weights can be read."""
    found = []
    for name, source, purpose, download, memory, read, extra in _MODELS:
        speed = round(bandwidth() / (read * _MB)) if read else None
        if memory * _MB <= budget and (speed is None or speed >= _SLOWEST) and not (extra and extras.missing(extra)):
            found.append(Suggestion(name, source, purpose, download * _MB, memory * _MB, speed))
    return found
