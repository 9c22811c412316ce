"""From a picture's file to its pixels, within the limits."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system import sandbox

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # and none that Pillow hands to another program
_ASPECT = 200  # a model scales the short side up, and the long one with it


def read_sent_picture(data: bytes, field: str, then: Callable[[Any], Any] | None = None) -> Any:
    """For a worker, which a decoder's crash must not end. It gives what `then`, which is pickled, makes of it."""
    crashed = InvalidRequest(f"{field} is a damaged picture: its decoder gave up.", field)
    return sandbox.call(partial(_read, data, field, then), limits.MEDIA_SECONDS, limits.MEDIA_BYTES, crashed)


def _read(data: bytes, field: str, then: Callable[[Any], Any] | None) -> Any:
    return then(read_picture(data, field)) if then else read_picture(data, field)


def read_picture(data: bytes, field: str) -> Any:
    """An RGB image, turned as its EXIF says, with white behind what is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = InvalidRequest(f"{field} has more than the limit of {limits.PIXELS} pixels.", field)
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    try:
        picture: Any = Image.open(io.BytesIO(data), formats=_FORMATS)
        if picture.width * picture.height > limits.PIXELS:
            raise too_large
        if max(picture.size) > _ASPECT * min(picture.size):
            raise InvalidRequest(f"{field} has one side more than {_ASPECT} times as long as the other.", field)
        picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith("I;16"):  # converting would clip it to white
            picture = picture.convert("I").point(lambda value: value / 256)
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")
    except InvalidRequest:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise InvalidRequest(f"{field} is not a picture in one of {', '.join(_FORMATS)}.", field) from None
    except Exception as error:  # each format's decoder fails in its own way
        raise InvalidRequest(f"{field} is a damaged picture: {error!s:.200}.", field) from None
