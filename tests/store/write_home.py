"""Writes `homes/COMMIT.tar.xz` for `test_releases.py`: a home that a release has used, and what it then answered.

PYTHONPATH=THAT_RELEASE/src python -m tests.store.write_home COMMIT NEW_FOLDER
"""

import json
import sys
import tarfile
import time
from pathlib import Path

from tests.checkpoints import make_adapter, make_model
from tests.servers import Server, command, wait_for

CHAT = [{"role": "user", "content": "Hello"}]
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def observe(server, user_key, response):
    """All that its users can see of the home."""
    client, models = server.client, server.ok("GET", "/admin/models")["models"]
    kept = ("name", "version", "source", "adapter", "spec", "settings", "split", "history")
    versions = [f"{m['name']}@{each['version']}" for m in models for each in (m, m["split"], *m["history"]) if each]
    jobs, batches = server.ok("GET", "/admin/jobs")["jobs"], server.ok("GET", "/v1/batches")["data"]
    scoring = {"prompt": "Once upon", "echo": True, "logprobs": 0, "max_tokens": 0}
    return {
        "models": [{key: model[key] for key in kept} for model in models],
        "logprobs": {
            each: client.completions.create(model=each, **scoring).choices[0].logprobs.token_logprobs[1:]
            for each in versions
        },
        "jobs": [server.ok("GET", f"/admin/jobs/{job['id']}") for job in jobs],
        "events": [server.ok("GET", f"/v1/fine_tuning/jobs/{job['id']}/events") for job in jobs],
        "batches": batches,
        "files": {each.id: client.files.content(each.id).text for each in client.files.list()},
        "response": client.with_options(api_key=user_key).responses.retrieve(response).to_dict(),
    }


def main(commit, folder):
    (home := folder / "home").mkdir(parents=True)
    first, second = (make_model(folder / name, seed=seed, **_SIZES) for seed, name in enumerate(("first", "second")))
    adapter = make_adapter(folder / "adapter", first)
    (data := folder / "tickets.csv").write_text("question,answer\n" + "".join(f"Ticket {n},yes\n" for n in range(40)))
    admin = command(home, "keys", "create", "ops", "--admin").stdout.strip()
    user = command(home, "keys", "create", "shop", "--rate", 600).stdout.strip()
    (home / "roundhouse.toml").write_text('[models.chat]\nsource = "../first"\nsampling.temperature = 0.5\n')
    with Server(home, key=admin) as server:
        server.put("chat", second)
        server.ok("PATCH", "/admin/models/chat", {"idle_timeout": 90})
        server.put("team/trial:v2", first)
        server.put("team/trial:v2", second, split=0.25)
        server.put("tuned", first, adapter=str(adapter))
        command(
            home, "train", first, data, "--name", "support", "--epochs", 2, "--set", "force=true", "--port", server.port
        )
        line = {"custom_id": "a", "body": {"model": "tuned", "messages": CHAT, "max_tokens": 4}}
        file = server.client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
        batch = server.client.batches.create(
            input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
        )
        wait_for(lambda: server.client.batches.retrieve(batch.id).status == "completed")
        time.sleep(1)  # a key and a response of the same second cannot be put in order
        response = server.client.with_options(api_key=user).responses.create(
            model="chat", input="Hi", max_output_tokens=4
        )
        facts = {"admin": admin, "user": user, "response": response.id, "seen": observe(server, user, response.id)}
        command(home, "stop", "--port", server.port)
    (folder / "facts.json").write_text(json.dumps(facts | {"folder": str(folder)}))

    def without_owner(entry):
        left_out = entry.name in ("home/cache", "home/logs", "home/run") or entry.name.endswith(
            ("log.txt", "/checkpoints")
        )
        return None if left_out else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    (homes := Path(__file__).with_name("homes")).mkdir(exist_ok=True)
    with tarfile.open(homes / f"{commit}.tar.xz", "w:xz") as archive:
        for name in ("home", "first", "facts.json"):
            archive.add(folder / name, name, filter=without_owner)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
