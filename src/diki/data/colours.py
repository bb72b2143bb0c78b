"""Any colour space, any bands and any transparency, as 8-bit sRGB."""

import io
import itertools
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from diki.data.depth import Scaler, by_brightest, row_strips

_NEARLY_WHITE = 224
_MODE_OF_SPACE = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def as_rgb(picture: Image.Image, scaler: Scaler, profile: bytes | None) -> Image.Image:
    """`profile` is the ICC profile to apply."""
    if _is_deep(picture):
        picture = Image.fromarray(scaler(np.asarray(picture)))
    transform = transform_of(profile)
    if transform is None or (transform.input_mode == "CMYK") != (picture.mode == "CMYK"):
        return _opaque(picture)
    if transform.input_mode == "L" and Image.getmodebase(picture.mode) != "L":
        return _opaque(picture)  # a profile that was left behind by a conversion to colour
    if picture.mode != "CMYK":
        picture = _opaque(picture).convert(transform.input_mode)
    return transform.apply(picture)


@lru_cache(maxsize=16)
def transform_of(profile: bytes | None) -> ImageCms.ImageCmsTransform | None:
    """To sRGB. None for a profile that changes nothing, or is broken: viewers ignore those too."""
    if not profile:
        return None
    try:
        source: Any = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _MODE_OF_SPACE[source.profile.xcolor_space.strip()]
        shared = ImageCms.Flags.NOCACHE  # between threads
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=shared
        )
    except (ImageCms.PyCMSError, OSError, KeyError, ValueError):
        return None
    colours = list(itertools.product(range(0, 256, 51), repeat=Image.getmodebands(mode)))
    probe = Image.frombytes(mode, (len(colours), 1), bytes(itertools.chain(*colours)))
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def _opaque(picture: Image.Image) -> Image.Image:
    """Transparency lies over white, or over black if nothing could be seen on white."""
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    picture = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    on_white = _over("white", picture)
    darkest = min(_shades(on_white))
    if darkest < _NEARLY_WHITE:
        return on_white
    on_black = _over("black", picture)
    return on_black if max(_shades(on_black)) > 255 - darkest else on_white


def shrunk(picture: Image.Image, factor: int) -> Image.Image:
    """The mean of each square of `factor` pixels."""
    mode = "RGBA" if picture.has_transparency_data else "RGB"
    if _is_deep(picture):
        mode = "F" if picture.mode == "F" else "I"
    small = Image.new(mode, (-(-picture.width // factor), -(-picture.height // factor)))
    for rows in row_strips(picture.height, picture.width, factor):
        strip = picture.crop((0, rows.start, picture.width, rows.stop))
        small.paste(strip.convert(mode).reduce(factor), (0, rows.start // factor))
    return small


def picture_of_bands(colour: np.ndarray, alpha: np.ndarray | None, mode: str = "") -> Image.Image:
    """`colour` is (height, width, bands), of 8 bits."""
    bands = colour if alpha is None else np.dstack([colour, by_brightest(alpha)])
    height, width, count = bands.shape
    mode = mode or ("L", "LA", "RGB", "RGBA")[count - 1]
    return Image.frombytes(mode, (width, height), np.ascontiguousarray(bands).data)


def _is_deep(picture: Image.Image) -> bool:
    return picture.mode.startswith(("I", "F"))


def _over(ground: str, picture: Image.Image) -> Image.Image:
    canvas = Image.new("RGB", picture.size, ground)
    canvas.paste(picture, mask=picture)
    return canvas


def _shades(picture: Image.Image) -> list[int]:
    return [at % 256 for at, count in enumerate(picture.histogram()) if count]
