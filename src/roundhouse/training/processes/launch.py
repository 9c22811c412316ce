"""The command line of a training run. A pure function."""

from collections.abc import Sequence
from dataclasses import dataclass

NODE_GPUS = "ROUNDHOUSE_NODE_GPUS"  # set if the job will run on a cluster: to 1 if its nodes have GPUs, else to 0


@dataclass(frozen=True)
class Program:
    """A trainer. A built-in `module` needs only the job's folder and a home with the base's files, wherever they lie.
    A registered `script` is tied to this machine."""

    module: str | None = None
    script: str | None = None
    flag: str = "--config"  # before the path of `job.toml`
    python: str | None = None  # of the script's own environment
    accelerated: bool = True  # it runs under `accelerate launch`


@dataclass(frozen=True)
class Part:
    """A machine's place in a run. The processes meet at the first machine's address and port."""

    port: int
    address: str = "127.0.0.1"
    rank: int = 0
    nodes: int = 1


@dataclass(frozen=True)
class Launch:
    arguments: list[str]  # for Python
    environment: dict[str, str]


def launch_command(
    *,
    config: str,
    home: str,
    program: Program,
    processes: int,
    gpu_ids: Sequence[int],
    threads: int,
    part: Part,
    platform: str,
) -> Launch:
    """`threads` are shared by this machine's `processes`."""
    each = str(max(1, threads // processes))
    if not program.accelerated:
        return Launch(["-m", program.module or "", "--home", home, program.flag, config], {"OMP_NUM_THREADS": each})
    arguments = ["-m", "accelerate.commands.launch", "--num_machines", str(part.nodes)]
    arguments += ["--machine_rank", str(part.rank), "--num_processes", str(processes * part.nodes)]
    arguments += ["--num_cpu_threads_per_process", each, "--mixed_precision", "no", "--dynamo_backend", "no"]
    environment = {"OMP_NUM_THREADS": each, "PYTHONUNBUFFERED": "1", "TOKENIZERS_PARALLELISM": "false"}
    # Beside requests, OpenMP's threads would spend nearly all of their share in waiting for each other.
    environment |= {"GOMP_SPINCOUNT": "2000", "KMP_BLOCKTIME": "0"}
    # oneDNN keeps code for each shape of a bfloat16 product, and packs have every length: 700 MiB at its usual 1,024.
    environment |= dict.fromkeys(("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "128")
    if gpu_ids:
        arguments += ["--gpu_ids", ",".join(map(str, gpu_ids))]
    else:
        environment |= {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
    if processes * part.nodes > 1:
        # With --cpu, accelerate starts several processes only through MPI. This flag picks torchrun, on any device.
        arguments += ["--multi_gpu", "--main_process_ip", part.address, "--main_process_port", str(part.port)]
        if platform == "win32":  # whose PyTorch builds lack libuv
            environment["USE_LIBUV"] = "0"
            arguments += ["--rdzv_backend", "c10d"]
    elif not gpu_ids:
        arguments.append("--cpu")
    arguments += [program.script] if program.script else ["--module", program.module or "", "--home", home]
    return Launch([*arguments, program.flag, config], environment)
