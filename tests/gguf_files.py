"""Real models as GGUF files, written with llama.cpp's own package."""

import json
import shutil
import sys
from pathlib import Path

import gguf
import pytest
from safetensors.torch import load_file

_OWN = Path(sys.prefix, "llama.cpp", "bin", "llama-server")  # where `run.py test` puts it
LLAMA_SERVER = str(_OWN) if _OWN.exists() else shutil.which("llama-server")
needs_llama_server = pytest.mark.skipif(not LLAMA_SERVER, reason="llama.cpp's llama-server is not installed")


def convert(folder, path):
    """A Llama with a byte-level vocabulary, or a mean-pooled BERT."""
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    bert, heads, layers = config["model_type"] == "bert", config["num_attention_heads"], config["num_hidden_layers"]
    writer, vocabulary = gguf.GGUFWriter(path, config["model_type"]), tokenizer["model"]["vocab"]
    tokens, special = sorted(vocabulary, key=vocabulary.get), {each["content"] for each in tokenizer["added_tokens"]}
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    if bert:
        writer.add_layer_norm_eps(config["layer_norm_eps"])
        writer.add_causal_attention(False)
        writer.add_pooling_type(gguf.PoolingType.MEAN)
        writer.add_token_type_count(2)
        writer.add_tokenizer_model("bert")
        writer.add_token_list(
            [each if each in special else each[2:] if each[:2] == "##" else f"▁{each}" for each in tokens]
        )
    else:
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokens)
        writer.add_add_bos_token(False)
        gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT if bert else gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring pairs
            tensor = (
                tensor.reshape(-1, 2, config["hidden_size"] // heads // 2, tensor.shape[1])
                .transpose(1, 2)
                .flatten(0, 2)
            )
        if not name.startswith(("pooler", "embeddings.position_ids")):
            stored = tensor.half() if tensor.ndim == 2 and not bert else tensor.float()
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored.numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path
