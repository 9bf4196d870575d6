"""Decodes with Pillow: picture queries, and the files that FFmpeg reads wrongly or not at all.

Import it where it is used: Pillow is slow to load, and most runs never need it.
"""

import io
import warnings
from collections.abc import Iterator
from itertools import count

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from rvit_deploy.errors import VideoError
from rvit_deploy.utils import Pixels
from rvit_deploy.video.options import MAX_PIXELS, check_picture_size

# Not all of Pillow's: for EPS it would run another program. TGA has no signature, so it is tried last.
_FORMATS = (
    *("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF"),
    *("JPEG2000", "PPM", "ICO", "PSD", "QOI", "SGI", "DDS", "PCX", "TGA"),
)
register_heif_opener()
Image.init()


class UnknownFormatError(VideoError):
    """Pillow does not know the file's format."""


def pillow_frames(data: bytes) -> Iterator[tuple[Pixels, float]]:
    """A file's upright RGB pictures, each with its seconds on screen, or 0. Only WebP gives several."""
    # Not `catch_warnings`, which is unsafe among threads. The limit on pixels is checked below.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    try:
        with Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            check_picture_size(*image.size)
            for number in count(1):
                yield _upright_rgb(image), image.info.get("duration", 0) / 1000
                if image.format != "WEBP" or number == getattr(image, "n_frames", 1):
                    return
                image.seek(number)
    except Image.DecompressionBombError:
        raise VideoError(f"Its picture is over the limit of {MAX_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        raise UnknownFormatError(
            "It is not a picture that Pillow can read, or its header is damaged."
        ) from None
    except (VideoError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise VideoError(f"It is damaged ({str(error).strip()}).") from None


def _upright_rgb(image: Image.Image) -> Pixels:
    image.load()
    # `exif_transpose` would write the tags back, and fail on one of the wrong type. Once read, they are kept.
    image.getexif()
    for key in ("exif", "Raw profile type exif"):
        image.info.pop(key, None)
    upright = ImageOps.exif_transpose(image)
    # Pillow would clip these to 8 bits, not scale them. Floats run from 0 to 1.
    if upright.mode.startswith("I"):
        upright = Image.fromarray((np.asarray(upright).clip(0, 65535) >> 8).astype(np.uint8))
    elif upright.mode == "F":
        levels = np.rint(255 * np.nan_to_num(np.asarray(upright)).clip(0, 1))
        upright = Image.fromarray(levels.astype(np.uint8))
    upright.info.pop("transparency", None)
    return np.asarray(upright.convert("RGB"))
