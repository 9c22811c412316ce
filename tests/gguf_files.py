"""GGUF files, made by llama.cpp's own converter and quantiser."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
from filelock import FileLock
from huggingface_hub import snapshot_download

from tests.checkpoints import SMALL, download
from tests.samples import MINI

_OWN = Path(sys.prefix, "llama.cpp", "bin", "llama-server")  # where `run.py test` puts it
LLAMA_SERVER = str(_OWN) if _OWN.exists() else shutil.which("llama-server")
needs_llama_server = pytest.mark.skipif(not LLAMA_SERVER, reason="llama.cpp's llama-server is not installed")
SOURCE = Path(sys.prefix, "llama.cpp-source")


def run_tool(name, *arguments):
    command = [Path(LLAMA_SERVER).with_name(f"llama-{name}"), *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, errors="replace", text=True).stdout


def convert_all(*commands):
    """Each is a folder, a file to write, and flags. They share a process, since its imports take longest."""
    jobs = json.dumps([list(map(str, each)) for each in commands])
    subprocess.run([sys.executable, "-P", Path(__file__).with_name("gguf_converter.py"), SOURCE, jobs], check=True)


def converted(cache):
    """Real models, once for all of a run's processes."""
    files = {name: cache.parent / f"{name}.gguf" for name in ("smol", "mini")}
    with FileLock(cache.parent / "converting"):
        if not files["mini"].exists():
            convert_all([download(SMALL), files["smol"], "--outtype", "q8_0"], [snapshot_download(MINI), files["mini"]])
    return files


def quantize(path, kind, *flags):
    run_tool("quantize", *flags, path, target := path.with_stem(f"{path.stem}-{kind}"), kind, 1)
    return target


def rewrite(path, target, values=(), tensors=lambda name, data: {name: data}):
    """A copy with other `values`, where None removes one, and with what `tensors` makes of each."""
    reader = gguf.GGUFReader(path)
    own = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: field.contents() for key, field in own.items()} | dict(values)
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"))
    for key, value in values.items():
        if key in own and type(value) is type(own[key].contents()):
            writer.add_key_value(key, value, *own[key].types)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        for name, data in tensors(tensor.name, tensor.data).items():
            writer.add_tensor(name, data, raw_dtype=tensor.tensor_type if data.dtype == "uint8" else None)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return target
