"""RWKV's tensors as the official `.pth` files name them, from the names in Hugging Face folders."""

import re

_RENAMES = [
    # transformers' own version 4, and RWKV's ports of 5 and 6
    (r"^rwkv\.embeddings\.", "emb."),
    (r"^rwkv\.", ""),
    (r"\.pre_ln\.", ".ln0."),
    (r"\.attention\.", ".att."),
    (r"\.feed_forward\.", ".ffn."),
    (r"\.time_mix_(k|v|r|g)(?:ey|alue|eceptance|ate)$", r".time_mix_\1"),
    # flash-linear-attention's version 7, whose small matrices are stored the other way round
    (r"^model\.embeddings\.", "emb."),
    (r"^model\.norm\.", "ln_out."),
    (r"^lm_head\.", "head."),
    (r"^model\.layers\.", "blocks."),
    (r"\.pre_norm\.", ".ln0."),
    (r"\.attn_norm\.", ".ln1."),
    (r"\.ffn_norm\.", ".ln2."),
    (r"\.attn\.", ".att."),
    (r"\.g_norm\.", ".ln_x."),
    *((rf"\.{name[0]}_proj\.", f".{name}.") for name in ("receptance", "key", "value", "output")),
    (r"\.([wavg])_lora\.lora\.0\.weight$", r".\g<1>1.weight"),
    (r"\.([wavg])_lora\.lora\.2\.weight$", r".\g<1>2.weight"),
    (r"\.([wav])_lora\.lora\.2\.bias$", r".\g<1>0"),
]
_IN_ADAPTER = "base_model.model."


def official(name: str) -> str:
    """Also for the tensors of a PEFT adapter."""
    prefix, name = _IN_ADAPTER * name.startswith(_IN_ADAPTER), name.removeprefix(_IN_ADAPTER)
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return prefix + name


def speakers(vocabulary: int) -> dict[str, str]:
    """By role. The models from before the World tokenizer were tuned with other names."""
    user, assistant = ("User", "Assistant") if vocabulary >= 65_536 else ("Bob", "Alice")
    return {"system": "System", "user": user, "assistant": assistant, "tool": "Observation"}
