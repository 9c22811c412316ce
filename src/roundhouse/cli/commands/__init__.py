"""A file for each group of commands. Importing one registers its commands with `app`."""

from roundhouse.cli.app import app
from roundhouse.cli.commands import (
    data,
    doctor,
    evals,
    keys,
    models,
    modules,
    moving,
    paddlehub,
    pipelines,
    run,
    serve,
    traffic,
    train,
    upkeep,
)

__all__ = [
    "app",
    "data",
    "doctor",
    "evals",
    "keys",
    "models",
    "modules",
    "moving",
    "paddlehub",
    "pipelines",
    "run",
    "serve",
    "traffic",
    "train",
    "upkeep",
]
