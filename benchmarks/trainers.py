"""The two trainers, and TRL's, on a folder with train.csv and test.csv, whose columns are question and answer.

python -m benchmarks.trainers compare FOLDER BASE [ROWS]    one epoch with each: speed, memory, accuracy, estimates
python -m benchmarks.trainers trl FOLDER BASE ROWS    TRL's SFTTrainer on the first rows (needs `pip install trl`)
python -m benchmarks.trainers dpo    the loss on pairs, beside that of TRL's DPOTrainer
python -m benchmarks.trainers long FILE.gguf    steps on examples of 512 tokens, while the same file answers chats
"""

import contextlib
import json
import random
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks import load
from benchmarks.training import BASE, accuracy, read, write
from tests.servers import Server, wait_for

MIB = 2**20


def watched(server: Server, body: dict[str, Any], meanwhile: Callable[[], None] | None = None) -> dict[str, Any]:
    """A job's figures. Its memory counts the mapped weights in full; that of all counts them once.

    One that has something done `meanwhile` is not judged.
    """
    serving, identity = set(server.workers()), server.ok("POST", "/admin/jobs", body)["id"]
    own = whole = 0
    while (job := server.ok("GET", f"/admin/jobs/{identity}?after={2**40}"))["phase"]:
        if meanwhile and job["progress"] and job["phase"] != "training":
            server.ok("POST", f"/admin/jobs/{identity}/cancel", {})
            break
        if job["phase"] == "training":
            with contextlib.suppress(psutil.Error):
                tree = {pid: psutil.Process(pid) for pid in (server.process.pid, *server.workers())}
                new = [each for pid, each in tree.items() if pid not in serving and pid != server.process.pid]
                own = max(own, sum(each.memory_info().rss for each in new))
                whole = max(whole, sum(each.memory_full_info().pss for each in tree.values()))
            if meanwhile:
                meanwhile()
        time.sleep(1)
    assert not job["error"], job["error"]
    summary, events = job["summary"], server.ok("GET", f"/admin/jobs/{identity}")["events"]
    speed = job["progress"]["examples_per_second"]
    return {
        "examples_per_second": round(speed, 3),
        "seconds": round(summary["examples"] * summary["options"]["epochs"] / speed),
        "said": [each["message"] for each in events if each["message"].startswith(("It will", "It takes"))],
        "peak_mib": own // MIB,
        "all_mib": whole // MIB,
        "recomputed_layers": summary["options"]["recomputed"],
    }


def compare(server: Server, folder: str, base: str, rows: str = "1000000") -> None:
    server.put("base", base)
    data = write(server.home / "rows.csv", read(Path(folder, "train.csv"))[: int(rows)])
    for backend in ("cpu", "torch"):
        options = {"backend": backend, "epochs": 1, "force": True, "holdout": 0}
        found = watched(server, {"base": "base", "data": str(data), "name": backend, "options": options})
        print(
            json.dumps({"backend": backend, **found, "accuracy": accuracy(server, backend, Path(folder))}), flush=True
        )


def trl(server: Server, folder: str, base: str, rows: str) -> None:
    """At rank 16 and batch 8. Its default of recomputing activations suits a GPU, so that is switched off."""
    import datasets
    import peft
    from trl import SFTConfig, SFTTrainer

    turns = [
        {"prompt": [{"role": "user", "content": q}], "completion": [{"role": "assistant", "content": a}]}
        for q, a in read(Path(folder, "train.csv"))[: int(rows)]
    ]
    settings = {"num_train_epochs": 1, "use_cpu": True, "save_strategy": "no", "gradient_checkpointing": False}
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    config = SFTConfig(str(server.home / "trl"), **settings)
    trainer = SFTTrainer(base, config, train_dataset=datasets.Dataset.from_list(turns), peft_config=lora)
    speed = trainer.train().metrics["train_samples_per_second"]
    print(json.dumps({"examples_per_second": speed, "peak_mib": resource.getrusage(0).ru_maxrss // 1024}))


def dpo(server: Server) -> None:
    """The third step's loss, on the one batch that there is. TRL starts from the adapter of the second step."""
    import datasets
    import peft
    import torch
    import transformers
    from trl import DPOConfig, DPOTrainer

    server.put("base", BASE, strategy="cpu fp32")
    rows = [
        {
            "prompt": [{"role": "user", "content": f"What is {a} plus {a + 1}?"}],
            "chosen": [{"role": "assistant", "content": f"It is {2 * a + 1}."}],
            "rejected": [{"role": "assistant", "content": "No idea"}],
        }
        for a in range(8)
    ]
    (data := server.home / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"method": "dpo", "epochs": 3, "checkpoint_seconds": 0, "learning_rate": 2e-4}
    identity = server.ok("POST", "/admin/jobs", {"base": "base", "data": str(data), "name": "x", "options": options})[
        "id"
    ]
    while not (adapter := server.home / "jobs" / identity / "checkpoints" / "2").is_dir():
        time.sleep(0.01)
    adapter = shutil.copytree(adapter, server.home / "two")
    job = wait_for(lambda: not (found := server.ok("GET", f"/admin/jobs/{identity}"))["phase"] and found)
    bases = [transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32) for _ in range(2)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    # Roundhouse learns an answer through its end token, and not the line break that the template puts after that.
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "'<|im_end|>' + '\n'", "'<|im_end|>' + ('\n' if message.role != 'assistant' else '')"
    )
    model = peft.PeftModel.from_pretrained(bases[0], adapter).merge_and_unload()
    config = DPOConfig(str(server.home / "trl"), use_cpu=True, bf16=False, beta=0.1)
    trainer = DPOTrainer(
        model,
        bases[1],
        config,
        train_dataset=(given := datasets.Dataset.from_list(rows)),
        eval_dataset=given,
        processing_class=tokenizer,
    )
    print(
        json.dumps(
            {
                "own": [each["metrics"]["loss"] for each in job["events"] if each["metrics"]],
                "trl_of_the_last": trainer.evaluate()["eval_loss"],
            }
        )
    )


def long(server: Server, file: str) -> None:
    server.put("base", file, thinking=False)
    rng, words = random.Random(0), "the train left north station at nine and came back late with coal".split()  # noqa: SIM905
    (data := server.home / "long.txt").write_text("\n\n".join(" ".join(rng.choices(words, k=510)) for _ in range(4)))
    chats, last = [], [time.perf_counter()]

    def chat() -> None:
        if (began := time.perf_counter()) > last[0] + 20:
            list(load.stream(server.port, "base", f"{rng.random():.6f}: tell me about trains.", 16))
            last[0] = time.perf_counter()
            chats.append(round(last[0] - began, 1))

    options = {"epochs": 1, "batch_size": 2, "max_length": 512, "checkpoint_seconds": 0}
    found = watched(server, {"base": "base", "data": str(data), "name": "long", "options": options}, chat)
    print(json.dumps(found | {"chat_seconds": chats}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, Server(Path(home)) as running:
        {"compare": compare, "trl": trl, "dpo": dpo, "long": long}[sys.argv[1]](running, *sys.argv[2:])
