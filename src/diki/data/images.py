"""The one image reader: a file, bytes, an array or a PIL image, as an upright RGB picture."""

import io
import os
import re
import threading
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from diki.errors import UnreadableImageError

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | np.ndarray | Image.Image

MAX_PIXELS = 300_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "PPM", "GIF", "JPEG2000")
_SUFFIX = re.compile(
    r"\.(jpe?g|jfif|png|webp|avif|hei[cf]|tiff?|bmp|p[pgb]m|gif|jp2)", re.IGNORECASE
)
_WHITE_LEVELS = (255, 4095, 65535)  # 8, 12 and 16 bits

register_heif_opener()
# Pillow's own limit would refuse a 200-megapixel photo.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
_loading = threading.Lock()  # a caller's PIL image may be lazy and reach several threads


def read_picture(source: ImageSource, *, at_least: int) -> Image.Image:
    """A large JPEG is decoded at a reduced size, with no side below `at_least` pixels."""
    try:
        if isinstance(source, Image.Image):
            _check_size(source)
            with _loading:
                source.load()
                return _as_rgb(ImageOps.exif_transpose(source))
        if isinstance(source, np.ndarray):
            return _as_rgb(_from_array(source))
        with _open(source) as picture:
            _check_size(picture)
            picture.draft(None, (at_least, at_least))
            picture.load()
            ImageOps.exif_transpose(picture, in_place=True)
            return _as_rgb(picture)
    except UnreadableImageError:
        raise
    except Exception as error:  # decoders raise nearly every type on a damaged file
        raise UnreadableImageError(_explain(error)) from error


def path_of(source: ImageSource) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def is_image_file(path: Path) -> bool:
    """By its name or else its header: a broken `a.jpg` counts, and so does a good `a.dat`."""
    if _SUFFIX.fullmatch(path.suffix):
        return True
    try:
        _open(path).close()
    except Image.DecompressionBombError:
        return True
    except Exception:
        return False
    return True


def _open(source: str | os.PathLike[str] | bytes) -> Image.Image:
    if isinstance(source, bytes | bytearray):
        return Image.open(io.BytesIO(source), formats=FORMATS)
    if not isinstance(source, str | os.PathLike):
        raise UnreadableImageError(
            f"a {type(source).__name__} is no image; pass a path, bytes, a uint8 array "
            "or a PIL image"
        )
    if Path(source).is_dir():
        raise UnreadableImageError("this folder has no images, or not all of it can be listed")
    if not Path(source).is_file():
        raise UnreadableImageError("no such file; check the path")
    if Path(source).stat().st_size == 0:
        raise UnreadableImageError("the file is empty; copy it again")
    return Image.open(source, formats=FORMATS)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if array.dtype != np.uint8 or not shaped:
        raise UnreadableImageError(
            f"a {array.dtype} array of shape {array.shape} is no image; pass uint8 of shape "
            "(height, width) or (height, width, 3 or 4)"
        )
    picture = Image.fromarray(array)
    _check_size(picture)
    return picture


def _check_size(picture: Image.Image) -> None:
    if not 0 < picture.width * picture.height <= MAX_PIXELS:
        raise UnreadableImageError(
            f"{picture.width} × {picture.height} pixels is outside the limit of 1 to "
            f"{MAX_PIXELS:,}; scale it"
        )


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        picture = _eight_bit(picture)
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        canvas = Image.new("RGB", picture.size, "white")
        canvas.paste(picture, mask=picture)
        return canvas
    return picture.convert("RGB")


def _eight_bit(picture: Image.Image) -> Image.Image:
    """White is the first of 1 (floats only), 255, 4095 and 65535 that holds the brightest pixel.

    A fixed level keeps brightness comparable between images, which a stretch would not. Only
    values outside all of these ranges are stretched.
    """
    values = np.nan_to_num(np.asarray(picture).astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    levels = (1, *_WHITE_LEVELS) if picture.mode == "F" else _WHITE_LEVELS
    slack = 0.1 if picture.mode == "F" else 0  # filtering overshoots a float range a little
    for level in levels:
        if -slack * level <= low and high <= (1 + slack) * level:
            low, high = 0, level
            break
    scaled = (values - low) * (255 / (high - low or 1))
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def _explain(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it has more than the limit of {MAX_PIXELS:,} pixels; scale it down"
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a known format; save it as JPEG or PNG"
    if isinstance(error, PermissionError):
        return "permission denied; make the file readable"
    return f"the image is damaged ({str(error).strip()}); copy or export it again"
