"""The installed version, for the layers that may not import the package's root."""

from importlib.metadata import version

VERSION = version("roundhouse-server")
