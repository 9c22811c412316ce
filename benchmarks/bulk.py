"""The peak memory of `pipeline batch`, of its server and of its worker, over a table and over ten times that table.

python -m benchmarks.bulk
"""

import argparse
import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.servers import COMMAND, Server, environment

FLOW = """
from roundhouse.pipeline import Pipeline, ReadOp, op

Pipeline("count", op(ReadOp())(lambda row: {"words": len(row["text"].split())}))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--output", default="csv", choices=["csv", "xlsx", "parquet", "jsonl"])
    options = parser.parse_args()
    for rows in (options.rows // 10, options.rows):
        with tempfile.TemporaryDirectory() as folder:
            (home := Path(folder)).joinpath("count.py").write_text(FLOW)
            with (home / "in.csv").open("w") as file:
                file.write("id,text\n")
                file.writelines(f"{number},{f'Ticket {number} is late. ' * 10}\n" for number in range(rows))
            with Server(home, home / "count.py") as server:
                given = ["count", "in.csv", "-o", f"out.{options.output}", "--port", str(server.port)]
                began = time.monotonic()
                command = subprocess.Popen([*COMMAND, "pipeline", "batch", *given], cwd=home, env=environment(home))
                pids = {
                    "command": command.pid,
                    "server": server.process.pid,
                    "worker": server.model("count")["pids"][0],
                }
                peaks = dict.fromkeys(pids, 0)
                while command.poll() is None:
                    with contextlib.suppress(psutil.Error):
                        peaks = {
                            key: max(peaks[key], psutil.Process(pid).memory_info().rss) for key, pid in pids.items()
                        }
                    time.sleep(0.1)
        assert command.returncode == 0
        memory = ", ".join(f"{key} {size / 2**20:.0f} MiB" for key, size in peaks.items())
        print(f"{rows} rows, {rows / (time.monotonic() - began):.0f} a second: {memory}", flush=True)


if __name__ == "__main__":
    main()
