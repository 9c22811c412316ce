import pytest
from accelerate.commands.launch import launch_command_parser

from roundhouse.training.processes.launch import Part, Program, launch_command


def parsed(**given):
    usual = {
        "config": "a b/job.toml",
        "home": "h",
        "program": Program("own"),
        "processes": 1,
        "gpu_ids": [],
        "threads": 8,
        "part": Part(1234),
    }
    launch = launch_command(**usual | {"platform": "linux"} | given)
    assert launch.arguments[:2] == ["-m", "accelerate.commands.launch"]
    return launch_command_parser().parse_args(launch.arguments[2:]), launch.environment


def test_one_cpu_process():
    flags, environment = parsed()
    assert (flags.cpu, flags.multi_gpu, flags.num_cpu_threads_per_process, environment["OMP_NUM_THREADS"]) == (
        True,
        False,
        8,
        "8",
    )
    assert (flags.module, flags.training_script_args) == (True, ["--home", "h", "--config", "a b/job.toml"])


@pytest.mark.parametrize(("gpus", "several"), [([3], False), ([0, 2], True)])
def test_gpus(gpus, several):
    flags, environment = parsed(gpu_ids=gpus, processes=len(gpus), program=Program(script="/x/own.py"))
    assert (flags.cpu, flags.multi_gpu, flags.gpu_ids) == (False, several, ",".join(map(str, gpus)))
    assert (bool(flags.module), flags.training_script) == (
        False,
        "/x/own.py",
    ) and "CUDA_VISIBLE_DEVICES" not in environment


@pytest.mark.parametrize(("platform", "rendezvous", "libuv"), [("linux", "static", None), ("win32", "c10d", "0")])
def test_several_processes(platform, rendezvous, libuv):
    flags, environment = parsed(processes=2, platform=platform)
    assert (flags.num_processes, flags.num_cpu_threads_per_process, flags.main_process_port) == (2, 4, 1234)
    assert (flags.rdzv_backend, environment.get("USE_LIBUV")) == (rendezvous, libuv)
