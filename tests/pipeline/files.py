import textwrap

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


def write(folder, body, name="flow.py"):
    """Its last op is called `last`. It runs in `folder`, where `note` and `until` let a test watch and steer it."""
    text = HEAD + textwrap.dedent(body)
    (folder / name).write_text(text if "Pipeline(" in text else f"{text}\nPipeline('flow', last)\n")
    return folder / name


def noted(path):
    return path.read_text() if path.exists() else ""
