"""What modules import from `paddlehub` beside that in `roundhouse.module`."""

import logging

__all__ = ["logger"]

logger = logging.getLogger("paddlehub")
