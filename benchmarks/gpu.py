"""Output tokens a second on a GPU against transformers, with generated weights in the shape of Llama 3 8B.

python -m benchmarks.gpu [--strategy "cuda bf16"]

One sequence is compared with `generate`, and 64 with `generate_batch`, its continuous batching. Roundhouse answers over
HTTP. The weights are random, so speculative decoding is switched off: their loops would flatter it.
"""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch
import transformers

from benchmarks.load import spread
from tests.checkpoints import byte_tokenizer
from tests.servers import Server

SHAPE = {"hidden_size": 4096, "intermediate_size": 14_336, "num_attention_heads": 32, "num_key_value_heads": 8}
PROMPT, ANSWER = 128, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="cuda bf16")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--shrink", type=int, default=1, help="divides the widths, to try the command on a CPU")
    parser.add_argument("--rounds", type=int, default=3)
    options, rng = parser.parse_args(), random.Random(0)
    device, dtype = ("cuda", torch.bfloat16) if options.strategy.startswith("cuda") else ("cpu", torch.float32)
    sizes = {name: max(1, size // options.shrink) for name, size in (SHAPE | {"vocab_size": 128_256}).items()}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=options.layers, eos_token_id=None)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    greedy = transformers.GenerationConfig(max_new_tokens=ANSWER, do_sample=False, pad_token_id=0)

    def theirs(prompts: list[list[int]]) -> int:
        if len(prompts) == 1:
            return len(model.generate(torch.tensor(prompts, device=device), greedy)[0].tolist()) - PROMPT
        batching = transformers.ContinuousBatchingConfig(max_memory_percent=0.3)
        answers = model.generate_batch(prompts, greedy, batching, persistent_manager=True)
        return sum(len(each.generated_tokens) for each in answers.values())

    def ours(prompts: list[list[int]]) -> int:
        bodies = [{"model": "m", "prompt": each, "max_tokens": ANSWER, "ignore_eos": True} for each in prompts]
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = pool.map(lambda body: server.ok("POST", "/v1/completions", body), bodies)
            return sum(each["usage"]["completion_tokens"] for each in answers)

    def rate(generate, count: int) -> float:
        prompts, began = [rng.choices(range(config.vocab_size), k=PROMPT) for _ in range(count)], time.perf_counter()
        assert generate(prompts) == count * ANSWER
        return count * ANSWER / (time.perf_counter() - began)

    with tempfile.TemporaryDirectory() as home, Server(Path(home)) as server:
        model.save_pretrained(folder := Path(home, "model"))
        byte_tokenizer().save(str(folder / "tokenizer.json"))
        server.put("m", folder, strategy=options.strategy, options={"speculate": False})
        print(server.model("m")["backend"], torch.cuda.get_device_name() if device == "cuda" else "")
        for count in (1, 64):
            _, *pairs = [(rate(ours, count), rate(theirs, count)) for _ in range(1 + options.rounds)]  # one warms up
            rates = "{:.0f} against {:.0f}".format(*map(median, zip(*pairs, strict=True)))
            print(f"{count} at once: {rates}, {spread(a / b for a, b in pairs)}", flush=True)
        model.destroy_cached_continuous_batching_manager()


if __name__ == "__main__":
    main()
