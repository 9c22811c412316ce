"""Small generated models, saved as `transformers` and PEFT save real ones."""

import json
import re
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download

from roundhouse.core.engine import Host
from roundhouse.core.spec import ModelSpec
from roundhouse.generation.memory_plan import MemoryPlan
from roundhouse.generation.model_runner import ModelRunner
from roundhouse.runtime.batch import INITIAL, Chunk
from roundhouse.runtime.cache import BLOCK_SIZE
from roundhouse.store.files.blobs import digest
from roundhouse.store.home import Home
from roundhouse.weights.formats import FORMATS

SMALL, REAL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
SPECIAL = ["<|start|>", "<|end|>"]
VOCABULARY = 259  # two special tokens, the bytes, and a row of padding
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# A product of 8-bit weights and activations is off by 1%, which these random models magnify. A misplaced weight or
# scale gives about 1. `test_cpu.py` holds the products to their exact values, and `test_real_model.py` the perplexity.
INT8_ERROR = 0.12
GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 48,
    "sliding_window": 21,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
LONGROPE = {  # as Phi-4-mini has it, with heads of 16
    "original_max_position_embeddings": 64,
    "partial_rotary_factor": 0.75,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1, 1.1, 1, 1.5, 1, 2],
        "long_factor": [1, 2, 3, 5, 8, 9],
    },
}


def download(repository):
    return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]))


def byte_tokenizer():
    spellings = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({each: i for i, each in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def on_int8_grid(matrix, step):
    """The nearest matrix that 8 bits hold exactly: whole steps, with 127 of them once in every group."""
    steps = (matrix / step).round().clamp(-127, 127)
    steps[:, ::64] = steps[:, ::64].ge(0) * 254 - 127
    return steps * step


def make_model(folder, kind="llama", *, seed=0, dtype=torch.float32, shard="1GB", original=True, gain=1, **settings):
    """Every parameter is random, norms and biases too, so that leaving one out shows.

    Matrices lie on a grid that the `torch` back end's int8 holds exactly, so that can be held to a tight tolerance.
    Unless it is `original`, tensors have the names and stacks that `transformers` gives them in memory.
    """
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 96,
        "intermediate_size": 176,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
    }
    config = transformers.AutoConfig.for_model(
        kind, **deepcopy(sizes | settings), bos_token_id=0, eos_token_id=1, pad_token_id=1
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    buffers = [(name, each) for name, each in model.named_buffers() if name.endswith(("scalar", "expert_bias"))]
    for name, parameter in [*model.named_parameters(), *buffers]:
        parameter.data.normal_(1.0 if re.search("norm|scalar$|scale$", name) else 0.0, 0.15)
        parameter.data *= gain if "q_norm" in name else 1
        if parameter.ndim == 2 or (parameter.ndim == 3 and "experts" in name):
            rows = parameter.data.mT if parameter.ndim == 3 and kind == "gpt_oss" else parameter.data
            matrix = rows.flatten(0, -2)
            rows[:] = gain * on_int8_grid(matrix, 1 / 256).view_as(rows)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard, save_original_format=original)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": "<|end|>", "tokenizer_class": "TokenizersBackend"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def make_adapter(folder, base, *, seed=0, spread=0.1, **settings):
    import peft

    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(reference(base), peft.LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, spread)
    model.save_pretrained(folder)
    return folder


def edit(path, **changes):
    """Change keys of a JSON file; `...` removes one."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def reference(source, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager", **settings
    )


def reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def files_of(folder, cache):
    paths = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
    return paths, {name: digest(Home(cache.parent), path) for name, path in paths.items()}


def host_for(folder, cache, threads=lambda: 1, report=lambda _: None):
    paths, digests = files_of(folder, cache)
    return Host(lambda _: paths, cache, {"ram": 2**33}, report, threads, None, nullcontext), digests


def open_runner(folder, cache, strategy="cpu fp32", kv_cache=None, options=None, **host):
    host, digests = host_for(folder, cache, **host)
    return ModelRunner(MemoryPlan(ModelSpec("text", digests, strategy, kv_cache, options=options), host), host)


def with_int16_cache(folder, cache, **settings):
    """As `cpu fp32i8` but for its weights, so that the cache can be held to a tight tolerance."""
    with mock.patch("roundhouse.weights.packed_weights.choose_format", lambda *_: FORMATS["float32"]):
        return open_runner(folder, cache, "cpu fp32i8", **settings)


def median_error(logits, expected):
    """Of the rows, since in a few a near tie may choose another expert."""
    return np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


def logits_of(runner, tokens, step=128, adapter=None):
    blocks = range(len(tokens) // BLOCK_SIZE + 1)
    chunks = [(tokens[start : start + step], start) for start in range(0, len(tokens), step)]
    long = len(tokens) > runner.plan.model.short_context
    return np.vstack(
        [
            runner.forward(
                [Chunk(part, at, blocks, len(part), adapter, long, state_source=None if at else INITIAL)]
            ).copy()
            for part, at in chunks
        ]
    )


def some_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, count).tolist()


def picture_error(runner, model):
    """Of the hidden states of a text with foreign rows in it, which see each other, beside a plain text."""
    tokens, mask = some_tokens(30), torch.ones(30, 30, dtype=torch.bool).tril()
    rows = runner.embed(tokens)
    rows[5:22], mask[5:22, 5:22] = np.random.default_rng(0).normal(0, 0.15, rows[5:22].shape), True
    with torch.no_grad():
        mixed = model.model(inputs_embeds=torch.from_numpy(rows)[None], attention_mask=mask.float().log()[None, None])
        expected = np.vstack([model.model(torch.tensor([tokens[:3]]))[0][0, -1:], mixed[0][0]])
    chunks = [Chunk(tokens[:3], 0, [0], 1), Chunk(tokens, 0, [1, 2], 30, embeddings=rows, bidirectional=[range(5, 22)])]
    return np.linalg.norm(runner.forward(chunks, hidden_states=True) - expected) / np.linalg.norm(expected)
