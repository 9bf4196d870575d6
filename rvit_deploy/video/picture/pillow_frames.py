"""Decodes with Pillow: picture queries, and the files that FFmpeg reads wrongly or not at all.

Import it where it is used: Pillow is slow to load, and most runs never need it.
"""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from rvit_deploy.errors import VideoError
from rvit_deploy.utils import Pixels
from rvit_deploy.video.options import MAX_PIXELS, check_picture_size
from rvit_deploy.video.picture.tone_mapping import HDR_TRANSFERS, USUAL_PEAK, tone_map

# Not all of Pillow's: for EPS it would run another program. TGA has no signature, so it is tried last.
_FORMATS = (
    *("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF"),
    *("JPEG2000", "PPM", "ICO", "PSD", "QOI", "SGI", "DDS", "PCX", "TGA"),
)
# White, as on a page, unless that hides too much of what is drawn.
_GROUNDS, _HIDDEN_WITHIN_LEVELS, _MOST_HIDDEN = (255, 0, 128), 48, 0.03
_HDR_SIDE = 1024  # tone-mapping a whole photo would take gigabytes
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
                yield _upright_rgb(image, data), image.info.get("duration", 0) / 1000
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


def _upright_rgb(image: Image.Image, data: bytes) -> Pixels:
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
    alpha = upright.convert("RGBA").getchannel("A") if upright.has_transparency_data else None
    upright.info.pop("transparency", None)
    rgb = _in_srgb(upright, image, data)
    return np.asarray(rgb if alpha is None else _on_a_ground(rgb, alpha.resize(rgb.size)))


def _in_srgb(upright: Image.Image, file: Image.Image, data: bytes) -> Image.Image:
    profile = file.info.get("icc_profile") or b""
    header = data[: max(0, data.find(b"IDAT" if file.format == "PNG" else b"mdat"))]
    primaries, transfer = _code_points(file, header, profile)
    if transfer in HDR_TRANSFERS:
        signal = np.asarray(upright.convert("RGB").reduce(max(1, min(upright.size) // _HDR_SIDE)), np.uint16)
        peak = _stated_peak(header) or USUAL_PEAK
        return Image.fromarray(tone_map(257 * signal, transfer=transfer, primaries=primaries, peak=peak))
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers too ignore a damaged profile
            stored = upright if upright.mode in ("L", "CMYK") else upright.convert("RGB")
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(stored, io.BytesIO(profile), srgb, outputMode="RGB") or stored
    return upright.convert("RGB")


def _code_points(file: Image.Image, header: bytes, profile: bytes) -> tuple[int, int]:
    """The primaries and the transfer function of ITU-T H.273, or zeros. Pillow tells only a HEIC's."""
    if stated := file.info.get("nclx_profile"):
        return stated["color_primaries"], stated["transfer_characteristics"]
    box = {"AVIF": rb"(?s)colrnclx\0(.)\0(.)", "PNG": rb"(?s)\0\0\0\x04cICP(.)(.)"}.get(file.format or "")
    found = (box and re.search(box, header)) or re.search(rb"(?s)cicp\0\0\0\0(.)(.)", profile)
    return (ord(found[1]), ord(found[2])) if found else (0, 0)


def _stated_peak(header: bytes) -> float | None:
    """The brightest light in the picture, or else that of its mastering display, in units of 100 nits."""
    boxes = {rb"\x0cclli(..)": 100, rb"\x08cLL[Ii](.{4})": 1e6, rb"(?:\x20mdcv|\x18mDC[Vv]).{16}(.{4})": 1e6}
    for box, unit in boxes.items():
        if (found := re.search(b"\0\0\0" + box, header, re.DOTALL)) and any(found[1]):
            return max(1.0, int.from_bytes(found[1]) / unit)
    return None


def _on_a_ground(rgb: Image.Image, alpha: Image.Image) -> Image.Image:
    """Ink may be dark or light, and its shading may be in the alpha alone."""
    step = max(1, min(rgb.size) // 512)
    ink, cover = (np.asarray(each)[::step, ::step].astype(np.int16) for each in (rgb, alpha))
    if not alpha.getbbox():  # some programs leave the channel empty
        return rgb

    def hidden(ground: int) -> float:
        is_hidden = abs(ink - ground).max(axis=2) < _HIDDEN_WITHIN_LEVELS
        return max(float(cover[is_hidden].sum() / max(cover.sum(), 1)), _MOST_HIDDEN)

    return Image.composite(rgb, Image.new("RGB", rgb.size, (min(_GROUNDS, key=hidden),) * 3), alpha)
