"""Writes random Q4_K_M weights in the shape of Qwen3-30B-A3B: python -m benchmarks.generated_gguf VOCABULARY FILE

VOCABULARY is any GGUF file with a chat template.
"""

import math
import sys

import gguf
import numpy as np

_LAYERS, _HIDDEN, _EXPERTS, _INNER, _HEADS, _KV_HEADS, _HEAD, _TOKENS = 48, 2048, 128, 768, 32, 4, 128, 151_936
_F32, _Q4, _Q6 = (gguf.GGMLQuantizationType[each] for each in ("F32", "Q4_K", "Q6_K"))


def _tensors() -> dict[str, tuple[tuple[int, ...], gguf.GGMLQuantizationType]]:
    tensors = {"token_embd": ((_TOKENS, _HIDDEN), _Q4), "output": ((_TOKENS, _HIDDEN), _Q6)}
    for index in range(_LAYERS):
        wide = _Q6 if not 6 <= index < 42 or index % 3 == 2 else _Q4  # as llama-quantize chooses
        layer = {f"{each}_norm": ((_HIDDEN,), _F32) for each in ("attn", "ffn")}
        layer |= {f"attn_{each}_norm": ((_HEAD,), _F32) for each in "qk"}
        layer |= {f"ffn_{each}_exps": ((_EXPERTS, _INNER, _HIDDEN), _Q4) for each in ("gate", "up")}
        layer |= {
            "attn_q": ((_HEADS * _HEAD, _HIDDEN), _Q4),
            "attn_k": ((_KV_HEADS * _HEAD, _HIDDEN), _Q4),
            "attn_v": ((_KV_HEADS * _HEAD, _HIDDEN), wide),
            "attn_output": ((_HIDDEN, _HEADS * _HEAD), _Q4),
            "ffn_gate_inp": ((_EXPERTS, _HIDDEN), _F32),
            "ffn_down_exps": ((_EXPERTS, _HIDDEN, _INNER), wide),
        }
        tensors |= {f"blk.{index}.{name}": each for name, each in layer.items()}
    return tensors | {"output_norm": ((_HIDDEN,), _F32)}


def main(vocabulary: str, path: str) -> None:
    writer, rng, tensors = gguf.GGUFWriter(path, "qwen3moe"), np.random.default_rng(0), _tensors()
    sizes = {"block_count": _LAYERS, "context_length": 40_960, "embedding_length": _HIDDEN, "feed_forward_length": 6144}
    sizes |= {"expert_count": _EXPERTS, "expert_used_count": 8, "expert_feed_forward_length": _INNER}
    sizes |= {"attention.head_count": _HEADS, "attention.head_count_kv": _KV_HEADS, "attention.key_length": _HEAD}
    for key, size in sizes.items():
        writer.add_uint32(f"qwen3moe.{key}", size)
    for key, field in gguf.GGUFReader(vocabulary).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    shapes = {name: gguf.quants.quant_shape_to_byte_shape(*each) for name, each in tensors.items()}
    for name, shape in shapes.items():
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.uint8), math.prod(shape), tensors[name][1])
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_ti_data_to_file):
        step()
    for name, (shape, kind) in tensors.items():
        if kind == _F32:
            writer.write_tensor_data(rng.standard_normal(shape, np.float32))
            continue
        halves = rng.bit_generator.random_raw(math.prod(shapes[name]) // 8).view(np.float16)
        blocks = halves.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1] // 2)
        blocks[:, [0, 1] if kind == _Q4 else [-1]] = [1e-4, 7.5e-4] if kind == _Q4 else [1e-5]  # their scales
        writer.write_tensor_data(halves)
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
