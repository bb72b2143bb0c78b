"""The one image reader: a file, bytes, an array or a PIL image, as an upright RGB picture."""

import io
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from diki.data.budget import Budget
from diki.data.colours import as_rgb, shrunk, transform_of
from diki.data.deep import Unread, is_deep_colour_png, open_deep_png, open_tiff
from diki.data.depth import Scaler
from diki.data.formats import HEADER_BYTES, RAW, is_tiff, open_image, unsupported_kind
from diki.errors import UnreadableImageError, is_out_of_memory

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | np.ndarray | Image.Image

MAX_PIXELS = 300_000_000
MAX_SIDE = 1_000_000  # scaling takes memory by the side, whatever the area
PIXELS_IN_FLIGHT = 64_000_000  # in all threads together; a larger image is read alone

# Pillow's own limit would refuse a 200-megapixel photo.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
# Each thread's allocator keeps freed blocks of up to 32 MiB. Larger ones go back to the system.
Image.core.set_block_size(max(Image.core.get_block_size(), 64 * 2**20))
_in_flight = Budget(PIXELS_IN_FLIGHT)
_loading = threading.Lock()  # a caller's PIL image may be lazy and reach several threads


class Picture(NamedTuple):
    rgb: Image.Image
    size: tuple[int, int]  # as it was stored
    warning: str | None
    is_plain: bool  # it is known to come out the same under any `Scaler`


class Unpacked(os.PathLike[str]):
    """A temporary copy of a file in an archive. It is known by its place in that archive."""

    def __init__(self, copy: Path, name: str, folder: object):
        self._copy = copy
        self.name = name
        self._folder = folder  # which lives as long as any of its files

    def __fspath__(self) -> str:
        return os.fspath(self._copy)


@contextmanager
def opened_picture(
    source: ImageSource, scaler: Scaler, *, at_least: int, max_pixels: int = MAX_PIXELS
) -> Iterator[Picture]:
    """The picture counts among the pixels in flight until the block ends, so scale it there.

    A large JPEG is decoded at a reduced size, with no side below `at_least` pixels. `max_pixels`
    bounds what is decoded.
    """
    try:
        with _unread(source, scaler, at_least) as image:
            _check_size(image, max_pixels)
            with _in_flight.claim(image.pixels):
                picture, warning = image.read()
                profile = picture.info.get("icc_profile")
                ImageOps.exif_transpose(picture, in_place=True)
                if (area := picture.width * picture.height) > PIXELS_IN_FLIGHT:
                    whole, picture = picture, shrunk(picture, _factor(area))
                    whole.close()
                rgb = as_rgb(picture, scaler, None if scaler.verbatim else profile)
                is_plain = not (scaler.extent or image.has_channels or transform_of(profile))
                yield Picture(rgb, image.size, warning, is_plain and not scaler.verbatim)
                picture.close()
    except UnreadableImageError:
        raise
    except Exception as error:  # decoders raise nearly every type on a damaged file
        raise UnreadableImageError(_explain(error)) from error


def read_picture(
    source: ImageSource, *, at_least: int, scaler: Scaler | None = None
) -> Image.Image:
    with opened_picture(source, scaler or Scaler(), at_least=at_least) as picture:
        return picture.rgb


def from_bgr(source: ImageSource) -> ImageSource:
    """An array in OpenCV's order of colours as one in ours. Anything else stays as it is."""
    if isinstance(source, np.ndarray) and source.shape[2:] in ((3,), (4,)):
        return source[..., [2, 1, 0, 3][: source.shape[2]]]
    return source


def path_of(source: ImageSource) -> str | None:
    if isinstance(source, Unpacked):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


@contextmanager
def _unread(source: ImageSource, scaler: Scaler, at_least: int) -> Iterator[Unread]:
    if isinstance(source, Image.Image | np.ndarray):
        picture = source if isinstance(source, Image.Image) else _from_array(source)

        def copy() -> tuple[Image.Image, None]:
            with _loading:
                return ImageOps.exif_transpose(picture), None

        yield Unread(picture.size, picture.width * picture.height, copy)
        return
    with _stream(source) as stream:
        yield _open(stream, path_of(source) or "", scaler, at_least)


def _stream(source: str | os.PathLike[str] | bytes) -> IO[bytes]:
    if isinstance(source, bytes | bytearray):
        return io.BytesIO(source)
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
    return Path(source).open("rb")


def _open(stream: IO[bytes], name: str, scaler: Scaler, at_least: int) -> Unread:
    header = stream.read(HEADER_BYTES)
    unsupported, frame = unsupported_kind(name, header), 0
    if is_tiff(header):
        if unsupported is RAW:
            raise UnreadableImageError(RAW.reason)
        if isinstance(found := open_tiff(stream, scaler), Unread):
            return found
        frame = found
    try:
        picture = open_image(stream, header)
    except UnidentifiedImageError as error:
        unknown = "not an image in a known format; save it as JPEG or PNG"
        raise UnreadableImageError(unsupported.reason if unsupported else unknown) from error
    if is_deep_colour_png(header):
        return open_deep_png(stream, picture, scaler)
    if frame:
        picture.seek(frame)
    size = picture.size
    picture.draft(None, (at_least, at_least))
    decoded = size if picture.info.get("progressive") else picture.size  # it holds every scan

    def load() -> tuple[Image.Image, None]:
        picture.load()
        return picture, None

    return Unread(size, math.prod(decoded), load)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if array.dtype != np.uint8 or not shaped:
        raise UnreadableImageError(
            f"a {array.dtype} array of shape {array.shape} is no image; pass uint8 of shape "
            "(height, width) or (height, width, 3 or 4)"
        )
    return Image.fromarray(array)


def _check_size(image: Unread, max_pixels: int) -> None:
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise UnreadableImageError(
            f"{width} × {height} pixels is outside the limit of 1 to {MAX_PIXELS:,}, with "
            f"{MAX_SIDE:,} a side; scale it"
        )
    if image.pixels > max_pixels:
        deep = f" that count as {image.pixels:,} for their depth" * (image.pixels > width * height)
        raise UnreadableImageError(
            f"{width} × {height} pixels{deep} are over the limit of {max_pixels:,}; scale it down"
        )


def _factor(area: int) -> int:
    """It leaves a huge picture about 4,000 pixels a side, far more than any model reads."""
    return math.ceil(math.sqrt(area) / 4000)


def _explain(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it has more than the limit of {MAX_PIXELS:,} pixels; scale it down"
    if is_out_of_memory(error):
        return "there is not enough memory to decode it; scale it down, or free some memory"
    if isinstance(error, PermissionError):
        return "permission denied; make the file readable"
    cause = str(error).strip() or type(error).__name__
    return f"the image is damaged ({cause}); copy or export it again"
