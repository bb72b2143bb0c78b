"""The one image reader: a file, bytes, an array or a PIL image, as the pixels that a model reads.

`opened_picture` gives an upright RGB picture, `Preprocessing` scales it, and `decode` does both.
"""

import io
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

from diki.data.colours import Extent, Levels, Scaler, as_rgb, shrunk, transform_of
from diki.data.deep import ImageHeader, open_deep_png, open_tiff
from diki.data.file_kinds import (
    HEADER_BYTES,
    RAW,
    is_deep_colour_png,
    is_tiff,
    open_image,
    unsupported_kind,
)
from diki.data.video import VideoFrame, file_and_time, frame_at
from diki.errors import DikiError, UnreadableImageError, is_out_of_memory

MAX_ASPECT = 20
ImageSource: TypeAlias = str | os.PathLike[str] | bytes | np.ndarray | Image.Image | VideoFrame

MAX_PIXELS = 300_000_000
MAX_SIDE = 1_000_000  # scaling takes memory by the side, whatever the area
PIXELS_IN_FLIGHT = 64_000_000  # in all threads together; a larger image is read alone

# Pillow's own limit would refuse a 200-megapixel photo.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
# Each thread's allocator keeps freed blocks of up to 32 MiB. Larger ones go back to the system.
Image.core.set_block_size(max(Image.core.get_block_size(), 64 * 2**20))
_loading = threading.Lock()  # a caller's PIL image may be lazy and reach several threads
T = TypeVar("T")
_WORKERS = min(os.cpu_count() or 1, 16)
_OVERSAMPLING = 3  # a JPEG reduced less than this scales to nearly the full decode's pixels


class Budget:
    """A bound on what all threads hold at once. A claim that exceeds the bound runs alone."""

    def __init__(self, total: int):
        self._total = total
        self._claimed = 0
        self._changed = threading.Condition()

    @contextmanager
    def claim(self, amount: int) -> Iterator[None]:
        amount = min(amount, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._claimed + amount <= self._total)
            self._claimed += amount
        try:
            yield
        finally:
            with self._changed:
                self._claimed -= amount
                self._changed.notify_all()


_in_flight = Budget(PIXELS_IN_FLIGHT)


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes a model's input.

    A backbone has its own, for zero-shot, and each task keeps the one that it learned with.
    """

    size: int
    shorter_side: int | None  # CLIP scales to this and crops the centre; None squashes the picture
    resample: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    levels: Levels | None = None  # for deep images; None until the task has been taught one
    verbatim: bool = False  # no colour profile, a stack's first page, and each image's own scale
    height: int | None = None  # of a frame, which is `size` wide; None for a square

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "Preprocessing":
        """Rebuild a preprocessing from the JSON of its fields."""
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()
        }
        return cls(**values)

    def scaler(self) -> Scaler:
        return Scaler(self.levels, self.verbatim)

    @property
    def sides(self) -> tuple[int, int]:
        return self.size, self.height or self.size

    def scaled(self, picture: Image.Image) -> np.ndarray:
        """Turn an RGB picture into uint8 pixels, (height, width, 3). The tower normalises them."""
        if self.shorter_side is None:
            return np.array(picture.resize(self.sides, self.resample))
        shortest = min(picture.size)
        # Scaled whole, a long thin picture would grow without bound.
        kept = [min(side, MAX_ASPECT * shortest) for side in picture.size]
        picture = _centre(picture, *kept)
        width, height = (int(self.shorter_side * side / shortest) for side in picture.size)
        picture = picture.resize((width, height), self.resample)
        return np.array(_centre(picture, self.size, self.size))


def _centre(picture: Image.Image, width: int, height: int) -> Image.Image:
    if picture.size == (width, height):
        return picture
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height))


class OpenedPicture(NamedTuple):
    rgb: Image.Image
    size: tuple[int, int]  # of the upright image, before any reduction
    warning: str | None
    is_plain: bool  # the picture is known to come out the same under any `Scaler`


class Unpacked(os.PathLike[str]):
    """A temporary copy of a file from an archive. Its `name` is its place in that archive."""

    def __init__(self, copy: Path, name: str, folder: object):
        self._copy = copy
        self.name = name
        self._folder = folder  # keeps the temporary folder alive as long as this file

    def __fspath__(self) -> str:
        return os.fspath(self._copy)


@contextmanager
def opened_picture(
    source: ImageSource, scaler: Scaler, *, at_least: int, max_pixels: int = MAX_PIXELS
) -> Iterator[OpenedPicture]:
    """Open an image as an upright RGB picture.

    The picture counts against `PIXELS_IN_FLIGHT` until the block ends, so scale it there. A large
    JPEG is decoded at a reduced size, with no side below `at_least` pixels. `max_pixels` bounds
    what is decoded.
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
                long, short = sorted(image.size, reverse=True)
                size = (long, short) if rgb.width > rgb.height else (short, long)
                yield OpenedPicture(rgb, size, warning, is_plain and not scaler.verbatim)
                picture.close()
    except DikiError:
        raise
    except Exception as error:  # decoders raise nearly every type on a damaged file
        raise UnreadableImageError(_explain(error)) from error


def read_picture(
    source: ImageSource, *, at_least: int, scaler: Scaler | None = None
) -> Image.Image:
    with opened_picture(source, scaler or Scaler(), at_least=at_least) as picture:
        return picture.rgb


def from_bgr(source: ImageSource) -> ImageSource:
    """Reorder an array's colours from OpenCV's BGR to RGB. Other sources stay as they are."""
    if isinstance(source, np.ndarray) and source.shape[2:] in ((3,), (4,)):
        return source[..., [2, 1, 0, 3][: source.shape[2]]]
    return source


def path_of(source: ImageSource) -> str | None:
    if isinstance(source, Unpacked | VideoFrame):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


@contextmanager
def _unread(source: ImageSource, scaler: Scaler, at_least: int) -> Iterator[ImageHeader]:
    if isinstance(source, VideoFrame):
        if isinstance(source.picture, UnreadableImageError):
            raise source.picture
        source = source.picture
    video, time = file_and_time(path_of(source) or "")
    if time is not None:
        source = frame_at(video, time)
    if isinstance(source, Image.Image) or is_array(source):
        picture = source if isinstance(source, Image.Image) else _from_array(source)

        def copy() -> tuple[Image.Image, None]:
            with _loading:
                return ImageOps.exif_transpose(picture), None

        yield ImageHeader(picture.size, picture.width * picture.height, copy)
        return
    with _stream(source) as stream:
        yield _open(stream, path_of(source) or "", scaler, at_least)


def _stream(source: object) -> IO[bytes]:
    if isinstance(source, bytes | bytearray):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise UnreadableImageError(
            f"a {type(source).__name__} is no image; pass a path, bytes, a uint8 array, "
            "a tensor or a PIL image"
        )
    if Path(source).is_dir():
        raise UnreadableImageError("this folder has no images, or not all of it can be listed")
    if not Path(source).is_file():
        raise UnreadableImageError("no such file; check the path")
    if Path(source).stat().st_size == 0:
        raise UnreadableImageError("the file is empty; copy it again")
    return Path(source).open("rb")


def _open(stream: IO[bytes], name: str, scaler: Scaler, at_least: int) -> ImageHeader:
    header = stream.read(HEADER_BYTES)
    unsupported, frame = unsupported_kind(name, header), 0
    if is_tiff(header):
        if unsupported is RAW:
            raise UnreadableImageError(RAW.reason)
        if isinstance(found := open_tiff(stream, scaler), ImageHeader):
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
    decoded = size if picture.info.get("progressive") else picture.size  # all scans are in memory

    def load() -> tuple[Image.Image, None]:
        picture.load()
        return picture, None

    return ImageHeader(size, math.prod(decoded), load)


def is_array(source: object) -> bool:
    return isinstance(source, np.ndarray) or hasattr(source, "is_floating_point")  # as torch's has


def _from_tensor(tensor: Any) -> np.ndarray:
    """Read a tensor as torchvision makes it: channels first, in uint8 or in floats from 0 to 1."""
    tensor = tensor.detach().cpu()
    if tensor.ndim == 3 and tensor.shape[0] in (1, 3, 4):
        tensor = tensor.permute(1, 2, 0)
    if tensor.is_floating_point():
        if not bool(((tensor - 0.5).abs() < 0.55).all()):  # scaling overshoots a little
            raise UnreadableImageError(
                "a tensor of floats must lie from 0 to 1; pass it before it is normalised"
            )
        tensor = (tensor.float().clamp(0, 1) * 255).round().byte()
    return np.asarray(tensor.numpy())


def _from_array(given: Any) -> Image.Image:
    array = given if isinstance(given, np.ndarray) else _from_tensor(given)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if array.dtype != np.uint8 or not shaped:
        raise UnreadableImageError(
            f"a {array.dtype} array of shape {array.shape} is no image; pass uint8 of shape "
            "(height, width) or (height, width, 3 or 4)"
        )
    return Image.fromarray(array)


def _check_size(image: ImageHeader, max_pixels: int) -> None:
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
    """Choose a factor that leaves a huge picture about 4,000 pixels a side, ample for any model."""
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


class Decoded(NamedTuple):
    """An image under one preprocessing. If it was read under several, `views` has them all."""

    path: str | None
    pixels: np.ndarray | None  # uint8, (height, width, 3)
    error: str | None
    size: tuple[int, int] = (0, 0)  # the width and height of the upright image
    warning: str | None = None
    extent: Extent | None = None  # of a deep image's values
    scale_problem: str | None = None  # why the levels for deep images do not suit it
    views: Mapping[Preprocessing, "Decoded"] = MappingProxyType({})
    again: Callable[..., "Decoded"] | None = None  # decodes it anew under other preprocessings

    def under(self, preprocessing: Preprocessing) -> "Decoded":
        return self.views[preprocessing]._replace(views=self.views) if self.views else self

    def problem(self, row: int, source: str) -> str:
        name = self.path or f"image {row} of {source}"
        return f"{name}: {self.error or self.scale_problem or self.warning}"


def digest(pixels: np.ndarray) -> int:
    """Hash pixels, to identify a picture whatever its file is called. The hash fits an int64."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(pixels).data) >> 1


def decode(
    source: ImageSource | Decoded, *preprocessings: Preprocessing, max_pixels: int = MAX_PIXELS
) -> Decoded:
    """Decode an image under each preprocessing, and return the first view. If one fails, all do."""
    if isinstance(source, Decoded):  # the server decodes an upload before it joins a batch
        is_stale = not source.error and any(each not in source.views for each in preprocessings)
        return source.again(*preprocessings) if source.again and is_stale else source
    views: dict[Preprocessing, Decoded] = {}
    try:
        for each in sorted(preprocessings, key=lambda each: (each.verbatim, min(each.sides))):
            if each not in views:
                views |= _views(source, each, preprocessings, max_pixels)
    except UnreadableImageError as error:
        return Decoded(path_of(source), None, str(error))
    return views[preprocessings[0]]._replace(views=views)


def _views(
    source: ImageSource, first: Preprocessing, wanted: Sequence[Preprocessing], max_pixels: int
) -> dict[Preprocessing, Decoded]:
    """Decode an image under `first`, and under any of `wanted` that would be decoded just so."""
    path, scaler, side = path_of(source), first.scaler(), min(first.sides)
    at_least = _OVERSAMPLING * side
    scaled: dict[object, np.ndarray] = {}
    views = {}
    with opened_picture(source, scaler, at_least=at_least, max_pixels=max_pixels) as picture:
        for each in wanted:
            has_colours = (each.levels, each.verbatim) == (first.levels, first.verbatim)
            is_finer = min(each.sides) > side and picture.rgb.size == picture.size
            if (picture.is_plain or has_colours) and (is_finer or min(each.sides) == side):
                if (shape := (each.sides, each.shorter_side)) not in scaled:
                    scaled[shape] = each.scaled(picture.rgb)
                facts = picture.size, picture.warning, scaler.extent, scaler.scale_problem
                views[each] = Decoded(path, scaled[shape], None, *facts)
    return views


def decode_all(
    sources: Iterable[ImageSource | Decoded], *preprocessings: Preprocessing, ahead: int
) -> Iterator[Decoded]:
    """Decode images in threads, in order, and in constant memory however many there are."""
    with ThreadPoolExecutor(_WORKERS) as pool:
        pending: deque[Future[Decoded]] = deque()
        try:
            for source in sources:
                pending.append(pool.submit(decode, source, *preprocessings))
                if len(pending) > ahead + _WORKERS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C waits for no image that has not begun


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
