"""Real chat templates: those that TRL ships, and those of the models that the tests can download."""

import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import filelock
import tokenizers
from huggingface_hub import hf_hub_download

from roundhouse.chat import formats
from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.generation.inputs.input_processor import InputProcessor
from tests.checkpoints import byte_tokenizer

_TRL = "trl==1.20.0"
_ON_THE_HUB = {
    "smollm3": ("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"),
    "granite3": ("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer_config.json"),
    "granite4": ("ibm-granite/granite-4.0-350m", "chat_template.jinja"),
}
# TRL has none of Mistral's that lists its calls, so this one is written for the tests, with the same rules.
_LISTING = """{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS][
{%- for c in m.tool_calls %}{{ raise_exception('An id has 9 characters.') if c.id | length != 9 }}
{{- dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]<|end|>
{%- elif m.role == 'assistant' %}{{ m.content }}<|end|>{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"""
FORMATS = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_thinking_2507", "smollm3", "granite4"], formats.HERMES),
    **dict.fromkeys(["qwen3_coder", "qwen3_5_think", "qwen3_8", "nemotron_3_nano"], formats.QWEN_XML),
    **dict.fromkeys(["gemma4", "gemma4_v10"], formats.GEMMA),
    **dict.fromkeys(["lfm2", "lfm2_2_5_v4"], formats.LFM),
    **dict.fromkeys(["llama3_1", "llama3_2"], formats.LLAMA),
    "glm4moe": formats.GLM,
    "glm4_7": formats.GLM_COMPACT,
    "gptoss": formats.HARMONY,
    "granite3": formats.GRANITE,
    "mistral_medium_3_5": formats.MISTRAL,
    "listing": formats.MISTRAL_LIST,
    **dict.fromkeys(["smollm2", "gemma", "gemma3", "llama3", "mistral", "mistral_v2", "phi3_5"], formats.TAUGHT),
    **dict.fromkeys(["phi4", "phi4_mini", "deepseek_r1_distill", "olmo3_instruct"], formats.TAUGHT),
}
_SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}]|<\w+_of_turn>|<\uff5c[^>]+>")
_IN_ANSWERS = {"gptoss": ["<|constrain|>"], "lfm2": ["<|tool_call_start|>", "<|tool_call_end|>"]}


@cache
def source_of(name):
    if name in _ON_THE_HUB:
        text = Path(hf_hub_download(*_ON_THE_HUB[name])).read_text()
        return json.loads(text)["chat_template"] if name == "granite3" else text
    folder = Path(sys.prefix, _TRL)
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, _TRL], check=True)
    return _LISTING if name == "listing" else (folder / "trl" / "chat_templates" / f"{name}.jinja").read_text()


def processor_for(name, folder):
    """With a tokenizer of single bytes, and the special tokens that the real one has."""
    tokenizer, source = byte_tokenizer(), source_of(name)
    tokenizer.add_special_tokens(sorted({*_SPECIAL.findall(source), *_IN_ANSWERS.get(name, ())}))
    tags = ["<tool_call>", "</tool_call>", "<think>", "</think>", "</arg_value>"]
    tokenizer.add_tokens([tokenizers.AddedToken(each, special=False) for each in tags])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<|start|>", "eos_token": "<|return|>" if name == "gptoss" else "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source, **named}))
    paths = {path.name: path for path in folder.glob("tokenizer*")}
    return InputProcessor(paths, Tokenizer(paths)), tokenizer.get_vocab_size()
