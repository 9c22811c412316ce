"""Small generated models that see, and what `transformers` makes of a prompt with pictures."""

import json
import re
from copy import deepcopy

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import GEMMA, byte_tokenizer
from tests.families import EXPERTS, FAMILIES

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'PICTURE' }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Heads of 24 values, which like the real ones of 72 must be filled up; and patches that must be too.
SIZES = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 6}
SIGLIP = SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 36}
QWEN = SIZES | {"depth": 3, "num_heads": 2, "out_hidden_size": 96, "num_position_embeddings": 25}
GEMMA4 = SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24}
GEMMA4 |= {"position_embedding_size": 256}
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_QWEN_PROCESSOR = {"patch_size": 6, "size": {"shortest_edge": 40**2, "longest_edge": 150**2}}
_QWEN_PROCESSOR |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}
_IN_GGUF = {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6, "num_hidden_layers": 6}  # it can hold no others
_MROPE = {"rope_theta": 100.0, "mrope_interleaved": True}
_QWEN_TEXT = {"head_dim": 32, "rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}}
_QWEN_HYBRID = {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1]}}
_QWEN = (_QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>", "Qwen2VL", _QWEN_PROCESSOR)
_GEMMA4 = (["<|image|>", "<|image>", "<image|>"], "<|image|>", "Gemma4", {"patch_size": 6, "max_soft_tokens": 70})

# The type and the language model's, the configs, the special tokens (the first is a tile's), what the template writes,
# and the processor with its settings.
SEEING = {
    "idefics3": (
        ("idefics3", "llama", {"architectures": ["VLlama3ForCausalLM"]}),
        {"vision_config": SIGLIP, "scale_factor": 2},
        ["<image>", "<fake_token_around_image>", "<global-img>"],
        "<image>",
        "Idefics3",
        {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 36}},
    ),
    "gemma3": (
        ("gemma3", "gemma3_text", GEMMA | _IN_GGUF),
        {"vision_config": SIGLIP | {"image_size": 144}, "mm_tokens_per_image": 144},
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        "Gemma3",
        {"size": {"height": 144, "width": 144}, "image_seq_length": 144},
    ),
    "qwen3-vl": (
        ("qwen3_vl", "qwen3_vl_text", _QWEN_TEXT),
        {"vision_config": QWEN | {"deepstack_visual_indexes": [0, 2]}},
        *_QWEN,
    ),
    "qwen3-vl-moe": (
        ("qwen3_vl_moe", "qwen3_vl_moe_text", _QWEN_TEXT | EXPERTS | {"moe_intermediate_size": 32}),
        {"vision_config": QWEN | {"deepstack_visual_indexes": [1]}},
        *_QWEN,
    ),
    "qwen3.5": (
        ("qwen3_5", "qwen3_5_text", FAMILIES["qwen3.5"][1] | _QWEN_HYBRID),
        {"vision_config": QWEN},
        *_QWEN,
    ),
    "qwen3.5-moe": (
        ("qwen3_5_moe", "qwen3_5_moe_text", FAMILIES["qwen3.5-moe"][1] | _QWEN_HYBRID | {"attention_bias": False}),
        {"vision_config": QWEN},
        *_QWEN,
    ),
    "gemma4-small": (
        ("gemma4", "gemma4_text", FAMILIES["gemma4"][1] | {"vocab_size_per_layer_input": 272}),
        {"vision_config": GEMMA4 | {"use_clipped_linears": True}},
        *_GEMMA4,
    ),
    "gemma4-large": (
        ("gemma4", "gemma4_text", FAMILIES["gemma4-moe"][1] | {"use_bidirectional_attention": "vision"}),
        {"vision_config": GEMMA4 | {"standardize": True}},
        *_GEMMA4,
    ),
}


def make_seeing(folder, name, **changes):
    """The `changes` are to the language model."""
    (kind, text_kind, text), settings, special, written, processor, processing = deepcopy(SEEING[name])
    (tokenizer := byte_tokenizer()).add_special_tokens(special)
    if kind == "gemma4":  # whose converter cuts only one of its two tables to the tokenizer's size
        tokenizer.add_special_tokens([f"<unused{index}>" for index in range(272 - tokenizer.get_vocab_size())])
    sizes = {"vocab_size": 272, "hidden_size": 96, "intermediate_size": 176, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    text = {key: value for key, value in (sizes | text | changes).items() if key != "dtype"}
    text = transformers.AutoConfig.for_model(text_kind, **text, bos_token_id=0, eos_token_id=1, pad_token_id=0)
    ids = {"image_token_index" if kind == "gemma3" else "image_token_id": tokenizer.token_to_id(special[0])}
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(kind, text_config=text, **settings, **ids)
    )
    for key, tensor in model.state_dict().items():
        mean = {"min": -1.5, "max": 1.5}.get(key[-3:], bool(re.search(r"norm\w*\.weight|scalar$|scale$", key)))
        tensor.normal_(float(mean), 0.1)
        tensor *= 0.25 if "q_norm" in key else 1
    model.save_pretrained(folder)
    if kind == "gemma3":  # as Google's files have it
        tensors = load_file(path := folder / "model.safetensors")
        save_file({key.replace("vision_tower.", "vision_tower.vision_model."): tensors[key] for key in tensors}, path)
    if kind == "qwen3_vl_moe":  # as Qwen's have it
        tensors = load_file(path := folder / "model.safetensors")
        save_file({key: each.mT.contiguous() if ".experts." in key else each for key, each in tensors.items()}, path)
    getattr(transformers, f"{processor}ImageProcessorPil")(**processing).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"eos_token": "<|end|>", "tokenizer_class": "TokenizersBackend"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(named | {"chat_template": TEMPLATE.replace("PICTURE", written)})
    )
    return folder


def reference_log_probabilities(folder, name, tokens, tiles, pictures):
    """It refuses tiles that have other numbers of tokens than its own processor gives them."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = getattr(transformers, f"{SEEING[name][4]}ImageProcessorPil").from_pretrained(folder)
    inputs = processor(images=[pictures], return_tensors="pt")
    ids, kinds = torch.tensor([tokens]), torch.zeros(1, len(tokens), dtype=torch.long)
    for tile in tiles:
        ids[0, tile.start : tile.stop], kinds[0, tile.start : tile.stop] = model.config.image_token_id, 1
    inputs = {key: each for key, each in inputs.items() if not key.startswith("num_")}
    inputs |= {"gemma3": {"token_type_ids": kinds}, "idefics3": {}}.get(name, {"mm_token_type_ids": kinds})
    with torch.no_grad():
        return model(input_ids=ids, **inputs).logits[0].log_softmax(-1).numpy()
