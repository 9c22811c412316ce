"""From a model's files to its architecture, its weights, and the way that its requests are read."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from roundhouse.chat.rwkv_tokenizer import WorldTokenizer
from roundhouse.chat.template import ChatTemplate
from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.errors import ModelError
from roundhouse.generation.inputs.generation_config import Defaults
from roundhouse.generation.inputs.input_processor import InputProcessor
from roundhouse.models import rwkv_names
from roundhouse.models.gemma import Gemma
from roundhouse.models.registry import read_architecture
from roundhouse.models.rwkv import Rwkv
from roundhouse.runtime.ops import Architecture
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

_WORLD, _WORLD_TOKENS, _PILE_TOKENS = "rwkv_vocab_v20230424.txt", 65_536, 50_277
_PILE_REPOSITORY = "EleutherAI/pythia-70m"  # the smallest with GPT-NeoX-20B's tokenizer

# As RWKV's models are trained: a blank line ends a turn, so within one it becomes a single line break.
_TEMPLATE = (
    "{% for message in messages %}{{ NAMES[message.role] }}: "
    "{{ message.content.strip().replace('\\r\\n', '\\n').split('\\n') | select | join('\\n') "
    "if message.role != 'assistant' else message.content.strip() }}{{ '\\n\\n' }}{% endfor %}"
    "{{ NAMES.assistant ~ ':' if add_generation_prompt }}"
)


def load_architecture(paths: Mapping[str, Path], digests: Mapping[str, str]) -> tuple[Architecture, Checkpoint]:
    config = Config.load(paths, "config.json")
    if "config.json" in paths and not str(config.get("model_type")).startswith("rwkv"):
        checkpoint = Checkpoint(paths, digests, Gemma.plain_name if config.get("model_type") == "gemma3" else str)
        return read_architecture(config, checkpoint), checkpoint
    checkpoint = Checkpoint(paths, digests, Rwkv.plain_name)
    return Rwkv(config, checkpoint), checkpoint


def load_input_processor(paths: Mapping[str, Path], model: Architecture) -> InputProcessor:
    if not isinstance(model, Rwkv):
        return InputProcessor(paths, Tokenizer(paths))
    tokenizer, names = (
        _tokenizer(paths, model.embedding.num_embeddings),
        rwkv_names.speakers(model.embedding.num_embeddings),
    )
    processor = InputProcessor(paths, tokenizer, defaults := Defaults(paths))
    defaults.end_tokens = [0, *defaults.end_tokens]
    processor.chat = ChatTemplate(paths, tokenizer, usual=f"{{% set NAMES = {names} %}}{_TEMPLATE}")
    processor.turn_starts = [f"\n\n{name}:" for name in names.values()]
    return processor


def _tokenizer(paths: Mapping[str, Path], vocabulary: int) -> Tokenizer:
    """The model's own, if it has one; else the one that its size calls for."""
    for name in ("tokenizer.json", "tokenizer.txt", _WORLD):
        if name in paths:
            return Tokenizer(paths) if name.endswith(".json") else WorldTokenizer(paths[name])
    if vocabulary >= _WORLD_TOKENS:
        package = find_spec("rwkv")  # which is not imported: it holds the file
        assert package and package.origin
        return WorldTokenizer(Path(package.origin).with_name(_WORLD))
    if vocabulary < _PILE_TOKENS:
        raise ModelError(f"No known tokenizer has {vocabulary} tokens. Give its file with the option tokenizer.")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(_PILE_REPOSITORY, "tokenizer.json")
        path = cached if isinstance(cached, str) else hf_hub_download(_PILE_REPOSITORY, "tokenizer.json")
    except Exception as error:  # the hub's own errors, and those of its HTTP library
        raise ModelError(
            f"The 20B tokenizer could not be fetched from {_PILE_REPOSITORY} ({type(error).__name__}). Give "
            "20B_tokenizer.json with the option tokenizer."
        ) from None
    return Tokenizer({"tokenizer.json": Path(path)})
