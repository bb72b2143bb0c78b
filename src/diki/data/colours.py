"""Convert an image of any colour space, bands, transparency and depth to 8-bit sRGB.

A deep image, of 16 or 32 bits or of floats, is brought to 8 bits under one linear scale. A task
chooses the values that become black and white from its training images, and keeps them, so that
brightness stays comparable between its images. Any other deep image is scaled by itself.
"""

import io
import itertools
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms

Levels = tuple[float, float]  # the values that become black and white

_FULL_SCALES = (255, 4095, 65535)  # 8, 12 and 16 bits
_SLACK = 0.1  # the share by which values may overshoot a scale, as filtered floats do
_HEADROOM = 0.25  # the share of a stretched range that is added at each end for later images
# The usual range holds nine in ten images of each class. A stray is over so many widths beyond it.
_STRAY = 8
_NARROW_SET = 1 / 4  # a set that uses less of its full scale is stretched
_NARROW_IMAGE = 1 / 64  # the same for one image; it is lower, since the image may just be dull
_STRIP_PIXELS = 2**21  # pixels converted at a time, which avoids a float copy of a whole picture
_SAMPLE_SIDE = 256
_NEARLY_WHITE = 224
_MODE_OF_SPACE = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}


class Extent(NamedTuple):
    """The range of an image's values, without its hot and dead pixels."""

    low: float
    high: float
    is_float: bool


class Scaler:
    """A scaler brings the bands of one image to 8 bits, and records their range and any problem."""

    def __init__(self, levels: Levels | None = None, verbatim: bool = False):
        self.levels, self.verbatim = levels, verbatim
        self.extent: Extent | None = None  # None for an image of 8 bits
        self.scale_problem: str | None = None  # why the levels do not suit the image

    def __call__(self, values: np.ndarray, *, zero_is_blank: bool = False) -> np.ndarray:
        if values.dtype == np.uint8:
            return values
        if self.verbatim:
            return scaled_by_extremes(values)
        steps = (max(side // _SAMPLE_SIDE, 1) for side in values.shape[:2])
        sample = _floats(values[tuple(slice(None, None, step) for step in steps)], zero_is_blank)
        sample = sample[~np.isnan(sample)]
        self.extent = _extent(values, sample, zero_is_blank)
        if self.levels and _is_off_scale(sample, self.extent, self.levels):
            self.scale_problem = (
                f"its values, {self.extent.low:g} to {self.extent.high:g}, do not fit the task's "
                f"scale of {self.levels[0]:g} to {self.levels[1]:g}; save it in the units of the "
                "task's other images or, if it is in those, teach a new task all kinds at once"
            )
        return _scaled(values, self.levels or _levels(self.extent, _NARROW_IMAGE))


def levels_of_set(extents_by_class: Collection[Sequence[Extent]]) -> Levels:
    """Choose one scale that holds every image, except strays that would flatten all the others."""
    low = min(
        np.quantile([it.low for it in its], 0.1, method="nearest") for its in extents_by_class
    )
    high = max(
        np.quantile([it.high for it in its], 0.9, method="nearest") for its in extents_by_class
    )
    margin = _STRAY * (high - low)
    extents = [extent for its in extents_by_class for extent in its]
    held = Extent(
        min(it.low for it in extents if it.low >= low - margin),
        max(it.high for it in extents if it.high <= high + margin),
        any(it.is_float for it in extents),
    )
    return _levels(held, _NARROW_SET)


def scaled_by_extremes(values: np.ndarray) -> np.ndarray:
    """Scale values to 8 bits by their true extremes, for transparency and `verbatim` tasks."""
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.uint16 and values.shape[2:] > (1,) and values.max() > _FULL_SCALES[1]:
        # Pillow reads full 16-bit colour this way, and stored tasks identify images by its pixels.
        return np.right_shift(values, 8, out=np.empty(values.shape, np.uint8), casting="unsafe")
    extremes = [float(each) for _, strip in _strips(values) for each in (strip.min(), strip.max())]
    extent = Extent(min(extremes), max(extremes), values.dtype.kind == "f")
    white = _full_scale(extent)
    return _scaled(values, (0, white) if white else (extent.low, extent.high))


def row_strips(height: int, width: int, multiple: int = 1) -> list[slice]:
    step = max(_STRIP_PIXELS // width // multiple, 1) * multiple
    return [slice(top, min(top + step, height)) for top in range(0, height, step)]


def _levels(extent: Extent, narrow: float) -> Levels:
    """Choose black and white. The full scale is preferred: it matches the image's 8-bit version."""
    low, high, _ = extent
    white = _full_scale(extent)
    if white and (low == high or high - low >= narrow * white):
        return 0.0, float(white)
    room = _HEADROOM * ((high - low) or abs(high))
    return max(low - room, 0.0) if low >= 0 else low - room, high + room


def _full_scale(extent: Extent) -> int | None:
    """Return the first of 1 (floats only), 255, 4095 and 65535 that holds the values."""
    slack = _SLACK * extent.is_float
    for white in (1, *_FULL_SCALES) if extent.is_float else _FULL_SCALES:
        if -slack * white <= extent.low and extent.high <= (1 + slack) * white:
            return white
    return None


def _extent(values: np.ndarray, sample: np.ndarray, zero_is_blank: bool) -> Extent:
    """Find the range of values that a hundredth of the pixels, or a whole 3 × 3 square, reach."""
    low, high = 0.0, 0.0
    if len(sample):
        low = np.quantile(sample, 0.01, method="higher")
        high = max(np.quantile(sample, 0.99, method="lower"), low)
    for rows in row_strips(len(values), values[0].size):
        strip = _floats(values[rows.start : rows.stop + 2], zero_is_blank)
        low = np.fmin.reduce(_over_squares(np.maximum, strip), axis=None, initial=low)
        high = np.fmax.reduce(_over_squares(np.minimum, strip), axis=None, initial=high)
    return Extent(float(low), float(high), values.dtype.kind == "f")


def _over_squares(pick: np.ufunc, x: np.ndarray) -> np.ndarray:
    x = pick(pick(x[:-2], x[1:-1]), x[2:])
    return np.asarray(pick(pick(x[:, :-2], x[:, 1:-1]), x[:, 2:]))


def _is_off_scale(sample: np.ndarray, extent: Extent, levels: Levels) -> bool:
    """Say whether an image's values do not fit a task's levels.

    They do not if most of them lie beyond the scale, if some lie beyond it by the scale's own
    width, or if they are fractions from 0 to 1 where the task has counts.
    """
    black, white = levels
    width = white - black
    beyond = np.abs(sample - (black + white) / 2) > (0.5 + _SLACK) * width
    is_far = extent.low < black - width or extent.high > white + width
    holds_shares = extent.high > 0 and _full_scale(extent) == 1 and white >= _FULL_SCALES[0]
    return 2 * int(beyond.sum()) > len(sample) or is_far or holds_shares


def _scaled(values: np.ndarray, levels: Levels) -> np.ndarray:
    black, white = levels
    scaled = np.empty(values.shape, np.uint8)
    for rows, strip in _strips(values):
        scaled[rows] = ((strip - black) * (255 / (white - black or 1))).round().clip(0, 255)
    return scaled


def _strips(values: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    for rows in row_strips(len(values), values[0].size):
        yield rows, np.nan_to_num(values[rows].astype(np.float32), posinf=0, neginf=0)


def _floats(values: np.ndarray, zero_is_blank: bool) -> np.ndarray:
    """Convert values to floats, with NaN wherever nothing was measured."""
    floats = values.astype(np.float32)
    if values.dtype.kind == "f" or zero_is_blank:
        floats[np.isinf(floats) | (zero_is_blank & (floats == 0))] = np.nan
    return floats


def as_rgb(picture: Image.Image, scaler: Scaler, profile: bytes | None) -> Image.Image:
    """Convert a picture to opaque 8-bit sRGB. `profile` is the ICC profile to apply."""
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
    """Build a profile's transform to sRGB.

    The result is None if the profile changes nothing or is broken. Viewers ignore those too.
    """
    if not profile:
        return None
    try:
        source: Any = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _MODE_OF_SPACE[source.profile.xcolor_space.strip()]
        shared = ImageCms.Flags.NOCACHE  # so that threads can share the transform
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
    """Lay a transparent picture over white, or over black if nothing could be seen on white."""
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
    """Shrink a picture by averaging each square of `factor` × `factor` pixels."""
    mode = "RGBA" if picture.has_transparency_data else "RGB"
    if _is_deep(picture):
        mode = "F" if picture.mode == "F" else "I"
    small = Image.new(mode, (-(-picture.width // factor), -(-picture.height // factor)))
    for rows in row_strips(picture.height, picture.width, factor):
        strip = picture.crop((0, rows.start, picture.width, rows.stop))
        small.paste(strip.convert(mode).reduce(factor), (0, rows.start // factor))
    return small


def picture_of_bands(colour: np.ndarray, alpha: np.ndarray | None, mode: str = "") -> Image.Image:
    """Make a picture from `colour`, which is (height, width, bands) of 8 bits, and `alpha`."""
    bands = colour if alpha is None else np.dstack([colour, scaled_by_extremes(alpha)])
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
