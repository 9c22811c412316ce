import os

import psutil
import pytest

from roundhouse.core.system import machine


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return write


V1, V2 = {"proc/self/cgroup": "2:cpu,cpuacct:/box\n4:memory:/box"}, {"proc/self/cgroup": "0::/pod/box"}
PERIOD = {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "max 100000"}, 16),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "800000 100000", "sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (V1 | PERIOD | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000"}, 4),
        (V1 | PERIOD | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, 16),
        (
            {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)},
            8,
        ),
    ],
)
def test_cores_respect_quotas_and_siblings(system, files, cores):
    assert machine.cores(system(files)) == cores


def test_cores_respect_affinity(system, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 5, 7})
    assert machine.cores(system({})) == 3


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        (V2 | {"sys/fs/cgroup/pod/memory.max": "123456789"}, 123456789),
        (V1 | {"sys/fs/cgroup/memory/box/memory.limit_in_bytes": "98765432"}, 98765432),
        (V2 | {"sys/fs/cgroup/pod/memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_memory_respects_the_container(system, files, limit):
    assert machine.memory(system(files)) == limit
