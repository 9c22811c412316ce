"""Writes random weights in the shape of Qwen3.5-0.8B into the current folder: python -m benchmarks.generated"""

import torch
import transformers

NAME = "Qwen3.5-0.8B-generated"
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # whose chats have the same form
_SIZES = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262_144,
}


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_TOKENIZER)
    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
    settings = {"rope_parameters": rope, "tie_word_embeddings": True, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **_SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.lm_head.weight.data[len(tokenizer) :] /= 8  # so that no token beyond the tokenizer's is picked
    model.save_pretrained(NAME)
    tokenizer.save_pretrained(NAME)


if __name__ == "__main__":
    main()
