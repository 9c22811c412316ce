"""A real Ray cluster on this machine: a head and two workers, each in a network namespace of its own.

The namespaces reach only each other. A worker sees neither the `hidden` folder, where the server's home and the
tests' files are, nor the other nodes' folders. While the cluster is open, the thread that opened it, and whatever
that starts, lives in the head's namespace.
"""

import ctypes
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.servers import environment, is_gone, wait_for

ADDRESSES = {"head": "10.77.0.1", "a": "10.77.0.2", "b": "10.77.0.3"}
HEAD = f"{ADDRESSES['head']}:6379"
MEMORY = 4 * 2**30  # of each worker


def obstacle():
    """Why there can be no cluster here, if so."""
    if sys.platform != "linux" or not shutil.which("ip"):
        return "a cluster of network namespaces needs Linux and iproute2"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "making network namespaces needs root"
    return None


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def _enter(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


class Cluster:
    def __init__(self, hidden, kernels, cores=1, env=None):
        self._hidden, self._kernels, self._cores = hidden, kernels, cores
        self._prefix, self._undo = f"roundhouse-{secrets.token_hex(3)}-", ExitStack()
        self.env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._node_env = self.env | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"} | (env or {})

    def __enter__(self):
        with self._undo:
            self.folder = Path(self._undo.enter_context(tempfile.TemporaryDirectory(prefix="rh")))  # short, for sockets
            (self.folder / "ray").mkdir()
            self._wire()
            own = self._undo.enter_context(open("/proc/thread-self/ns/net"))
            with open(f"/run/netns/{self._prefix}head") as head:
                _enter(head)
            self._undo.callback(_enter, own)
            self._finish(self._begin("head", "--head", "--num-cpus=0", f"--temp-dir={self.folder / 'ray'}"))
            self.start("a", "b")
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def start(self, *nodes):
        flags = (f"--address={HEAD}", f"--num-cpus={self._cores}", f"--memory={MEMORY}")
        # The GPUs are only numbers for Ray to share out.
        more = {"a": ["--labels=zone=a"], "b": ["--labels=zone=b", "--num-gpus=1"]}
        for process in [self._begin(node, *flags, *more[node]) for node in nodes]:
            self._finish(process)

    def kill(self, node):
        """As a power cut would: nothing is said to the others."""
        self.partition(node)
        self._end_all(node)
        self.heal(node)

    def partition(self, node):
        _ip("-n", f"{self._prefix}head", "link", "set", f"port-{node}", "nomaster")

    def heal(self, node):
        _ip("-n", f"{self._prefix}head", "link", "set", f"port-{node}", "master", "net")

    def pids(self, node):
        return [int(pid) for pid in _ip("netns", "pids", self._prefix + node).split() if int(pid) != os.getpid()]

    def ours(self, node):
        """The actors and processes of Roundhouse there."""
        found = []
        for pid in self.pids(node):
            with suppress(psutil.Error):
                line = " ".join(psutil.Process(pid).cmdline())
                if line.startswith(("ray::NodeAgent", "ray::Relay")) or " roundhouse." in line:
                    found.append(pid)
        return found

    def home(self, node):
        return self.folder / "nodes" / node / "home"

    def _wire(self):
        head = f"{self._prefix}head"
        for node, address in ADDRESSES.items():
            _ip("netns", "add", namespace := self._prefix + node)
            self._undo.callback(_ip, "netns", "delete", namespace)
            self._undo.callback(self._end_all, node)
            if node == "head":
                _ip("-n", head, "link", "add", "net", "address", "02:00:00:00:00:01", "type", "bridge")
            else:
                _ip(
                    "-n", head, "link", "add", f"port-{node}", "type", "veth", "peer", "name", "net", "netns", namespace
                )
                _ip("-n", head, "link", "set", f"port-{node}", "master", "net", "up")
            _ip("-n", namespace, "address", "add", f"{address}/24", "dev", "net")
            for device in ("lo", "net"):
                _ip("-n", namespace, "link", "set", device, "up")

    def _begin(self, node, *flags):
        own, seen = self.home(node).parent, self.folder / "own"
        for folder in (own / "ray", own / "home/cache/kernels", seen):
            folder.mkdir(parents=True, exist_ok=True)
        steps = [
            ["mount", "--bind", self._kernels, own / "home/cache/kernels"],  # to compile them once
            ["mount", "--rbind", own, seen],
            ["mount", "--bind", own / "ray", self.folder / "ray"],
            *(["mount", "-t", "tmpfs", "none", each] for each in (self._hidden, self.folder / "nodes")),
        ] * (node != "head")
        start = ["exec", sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", *flags]
        start += [f"--node-ip-address={ADDRESSES[node]}", f"--node-name={node}", f"--object-store-memory={2**28}"]
        start += ["--include-dashboard=false"] * (node == "head")
        script = " && ".join(shlex.join(map(str, step)) for step in [*steps, start])
        with (own / "start.log").open("w") as log:
            command = ["ip", "netns", "exec", self._prefix + node, "sh", "-c", script]
            env = environment(seen / "home", **self._node_env, HOME=str(seen), RAY_TMPDIR=str(self.folder))
            return subprocess.Popen(command, env=env, cwd="/", stdout=log, stderr=log), own / "start.log"

    def _finish(self, starting):
        process, log = starting
        assert process.wait(180) == 0, log.read_text()

    def _end_all(self, node):
        """Only this object has started processes in the namespace."""
        while pids := [pid for pid in self.pids(node) if not is_gone(pid)]:
            for pid in pids:
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).kill()
            wait_for(lambda: all(map(is_gone, pids)))
