import textwrap
import zipfile

HEAD = """
import asyncio, os, pathlib, signal, threading, time
from roundhouse import InvalidRequest
from roundhouse.pipeline import *

read = ReadOp()

def until(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def note(name, text="."):
    with open(name, "a") as file:
        file.write(text)
"""
HEAD_LINES = HEAD.count("\n")
SCORER = """
class Order(BaseModel):
    amount: float = Field(gt=0, description="In euros.")
    country: Literal["de", "fr"] = "de"

@dataclass
class Score:
    risk: float
    day: datetime.date

class Scorer:
    @roundhouse.serving
    def score(self, order: Order, weight: int = 1, picture: numpy.ndarray = None) -> Score:
        "Scores an order."
        if error := {403: roundhouse.Forbidden, 404: roundhouse.NotFound, 500: KeyError}.get(order.amount):
            raise error("Not this one.")
        return Score(order.amount * weight, datetime.date(2030, 1, 2))
"""


def write(folder, body, name="flow.py"):
    """Its last op is called `last`. It runs in `folder`, where `note` and `until` let a test watch and steer it."""
    text = HEAD + textwrap.dedent(body)
    (folder / name).write_text(text if "Pipeline(" in text else f"{text}\nPipeline('flow', last)\n")
    return folder / name


def noted(path):
    return path.read_text() if path.exists() else ""


def write_module(folder, body, head=""):
    """Its last class is the module."""
    imports = (
        "import datetime, time, numpy, roundhouse\nfrom dataclasses import dataclass\nfrom typing import Literal\n"
        "from pydantic import BaseModel, Field\n"
    )
    before, _, after = f"{imports}{body}\n".rpartition("\nclass ")
    folder.mkdir(exist_ok=True)
    (folder / "module.py").write_text(f"{head}{before}\n@roundhouse.moduleinfo('{folder.name}', '1')\nclass {after}")
    return folder


def write_wheel(folder, name, version):
    """A package that has only its version."""
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", f"VERSION = {version!r}")
        about = f"{name}-{version}.dist-info"
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")
