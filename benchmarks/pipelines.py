"""Requests a second through a diamond of four trivial ops, by wrk with 32 connections; and what one op costs.

python -m benchmarks.pipelines --peers PYTHON
"""

import argparse
import contextlib
import http.client
import json
import re
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import peers
from tests.servers import Server, free_port, wait_for

DIAMONDS = Path(__file__).with_name("diamonds.py")
SCRIPT = """wrk.method, wrk.body, wrk.headers["Content-Type"] = "POST", '{"n": 1}', "application/json" """


def answer(port: int) -> object:
    with (
        contextlib.suppress(OSError, ValueError),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link,
    ):
        link.request("POST", "/pipelines/diamond", '{"n": 1}', {"Content-Type": "application/json"})
        return json.load(link.getresponse())
    return None


def rate(port: int, script: Path, name: str = "diamond", connections: int = 32, seconds: int = 8) -> float:
    url = f"http://127.0.0.1:{port}/pipelines/{name}"
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "20s", "-s", script, url]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", help="a Python that has litserve and ray[serve]")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, Server(Path(home), "--pipeline", DIAMONDS) as server:
        (script := Path(home, "post.lua")).write_text(SCRIPT)
        assert answer(server.port) == {"left": 4, "right": 6}
        print(f"Roundhouse: {rate(server.port, script, seconds=3):.0f}", flush=True)
        for connections in (1, 32):
            costs = [
                (
                    1 / rate(server.port, script, "chain41", connections, 2)
                    - 1 / rate(server.port, script, "chain1", connections, 2)
                )
                / 40
                for _ in range(options.rounds)
            ]
            print(f"One more thread op, {connections} connections: {1e6 * median(costs):.0f} µs", flush=True)
        for peer in ("litserve", "ray", "ray_folded") if options.peers else ():
            port, expected = free_port(), {"n": 2} if peer == "litserve" else {"left": 4, "right": 6}
            with peers.started([options.peers, DIAMONDS, peer, port], {"RAY_USAGE_STATS_ENABLED": "0"}):
                wait_for(lambda port=port, expected=expected: answer(port) == expected, 120)
                rate(port, script, seconds=2)
                pairs = [(rate(server.port, script), rate(port, script)) for _ in range(options.rounds)]
            ratios, (ours, theirs) = sorted(a / b for a, b in pairs), map(median, zip(*pairs, strict=True))
            print(
                f"Roundhouse {ours:.0f}, {peer} {theirs:.0f}: {median(ratios):.2f}",
                f"({ratios[0]:.2f} to {ratios[-1]:.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
