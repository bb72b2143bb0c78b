"""Read TIFF and PNG files with more bits or bands than Pillow keeps, as instruments write them."""

import math
from collections.abc import Callable
from itertools import islice
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from diki.data.colours import Scaler, picture_of_bands, scaled_by_extremes
from diki.data.file_kinds import RAW
from diki.errors import UnreadableImageError

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _CMYK = 0, 1, 2, 3, 5  # PhotometricInterpretation
_CODED_MODES = {6: "YCbCr", 8: "LAB"}
_JPEG = (6, 7)  # these compressions decode to RGB
_PREMULTIPLIED, _ALPHA = 1, 2  # the tag ExtraSamples
_RAW_TAGS = (50706, 50752)  # DNG's version, and Canon's slices
_NO_DATA = 42113  # GDAL's tag for the value that fills the margin of a map
_COMMON_COMPRESSIONS = (1, 5, 6, 7, 8, 32773, 32946)  # none, LZW, JPEG, Deflate and PackBits
_PREVIEWS = 4  # the most preview pages that may come before the picture
_SOLID = 0.25  # in true transparency, over this share of the visible pixels is fully opaque
NOT_TRANSPARENCY = (
    "its last band is marked as transparency, but looks like a measurement such as near-infrared, "
    "so it is ignored"
)


class ImageHeader(NamedTuple):
    """An image of which only the header has been read."""

    size: tuple[int, int]
    pixels: int  # the memory that reading it takes, in pixels of four bytes
    read: Callable[[], tuple[Image.Image, str | None]]  # the picture, and a warning
    has_channels: bool = False  # it has channels beyond the first, which `verbatim` ignores


def open_tiff(stream: IO[bytes], scaler: Scaler) -> ImageHeader | int:
    """Open a TIFF's first picture, or return its frame number if Pillow reads it well."""
    from tifffile import TiffFile

    stream.seek(0)
    tiff = TiffFile(stream)  # TiffFile does not close a stream that it was given
    pages = [page.aspage() for page in islice(tiff.pages, _PREVIEWS + 1)]
    if not pages:
        raise ValueError("it holds no page")
    page = next((each for each in pages if not each.is_reduced), None)
    if (page is None and pages[0].subifds) or any(tag in pages[0].tags for tag in _RAW_TAGS):
        raise UnreadableImageError(RAW.reason)
    page = page or pages[0]
    colours = {_MIN_IS_WHITE: 1, _MIN_IS_BLACK: 1, _RGB: 3, _CMYK: 4}.get(page.photometric)
    bands = page.samplesperpixel
    may_be_stack = bands == 1 and page.dtype != np.bool_ and (len(pages) > 1 or tiff.is_imagej)
    if may_be_stack and not scaler.verbatim and (axes := _axes_of_stack(tiff, page)):
        return _open_stack(tiff, page, axes, scaler)
    is_common = page.compression in _COMMON_COMPRESSIONS and not tiff.is_bigtiff
    is_plain = bands == colours and page.dtype == np.uint8 and is_common
    size = page.imagewidth, page.imagelength
    if colours is None or page.dtype == np.bool_ or is_plain:
        # Pillow opens no big-endian BigTIFF, and no palette of over 256 colours.
        is_deep_palette = page.photometric == _PALETTE and page.bitspersample > 8
        if not is_deep_palette and not (tiff.is_bigtiff and tiff.byteorder == ">"):
            return pages.index(page)
        return ImageHeader(size, math.prod(size), lambda: (_read_coded(page), None))
    if bands > colours + 1 and not (colours == 3 or bands in (3, 4)):
        raise UnreadableImageError(
            f"a TIFF with {bands} bands does not say which to show; save one, or three as RGB"
        )
    if page.dtype is None or page.dtype.kind not in "uif":  # such as complex, or 5-6-5 colour
        raise UnreadableImageError("its kind of TIFF sample is not supported; save it as PNG")
    colours = 3 if colours == 1 and bands > 2 else colours  # as GDAL marks 16-bit colour
    pixels = max(math.prod(page.shaped[1:4]), page.nbytes // 4)
    has_channels = bands == 2 and {_PREMULTIPLIED, _ALPHA}.isdisjoint(page.extrasamples)
    colours = 2 if has_channels and not scaler.verbatim else colours
    return ImageHeader(size, pixels, lambda: _read_page(page, colours, scaler), has_channels)


def _axes_of_stack(tiff: "TiffFile", page: "TiffPage") -> dict[str, int]:
    """Find the length of each axis, such as C for channels, along which pages like `page` stack."""
    series = tiff.series[0]
    lengths = zip(series.axes, series.shape, strict=True)
    axes = {axis: length for axis, length in lengths if length > 1 and axis not in "YX"}
    alike = sum(each.shape == page.shape for each in tiff.series)
    return axes or ({"I": alike} if alike > 1 else {})


def _open_stack(
    tiff: "TiffFile", page: "TiffPage", axes: dict[str, int], scaler: Scaler
) -> ImageHeader:
    if [*axes] != ["C"] or axes["C"] > 3:
        raise UnreadableImageError(
            f"a TIFF stack of {math.prod(axes.values())} planes does not say which to show; save "
            "one plane, a projection, or up to three that are marked as channels"
        )

    def read() -> tuple[Image.Image, None]:
        planes = tiff.series[0].asarray(maxworkers=1).reshape(-1, *page.shape)
        return picture_of_bands(_three_bands(scaler(np.moveaxis(planes, 0, -1))), None), None

    pixels = max(page.size, axes["C"] * page.nbytes // 4)
    return ImageHeader((page.imagewidth, page.imagelength), pixels, read, has_channels=True)


def _three_bands(colour: np.ndarray) -> np.ndarray:
    """Show two channels as red and green, by adding an empty blue one."""
    return np.pad(colour, ((0, 0), (0, 0), (0, 1))) if colour.shape[2] == 2 else colour


def open_deep_png(stream: IO[bytes], header: Image.Image, scaler: Scaler) -> ImageHeader:
    def read() -> tuple[Image.Image, None]:
        from imagecodecs import png_decode

        stream.seek(0)
        values = png_decode(stream.read())
        colours = 3 if values.shape[2] > 2 else 1
        alpha = values[..., colours] if values.shape[2] > colours else None
        picture = picture_of_bands(scaler(values[..., :colours]), alpha)
        picture.info = {
            key: header.info[key] for key in header.info.keys() & {"exif", "icc_profile"}
        }
        return picture, None

    return ImageHeader(header.size, 2 * header.width * header.height, read)


def _bands(page: "TiffPage") -> np.ndarray:
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, height, width, bands)
    return np.asarray(planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1))


def _read_coded(page: "TiffPage") -> Image.Image:
    """Read a page whose values are no brightness: a palette's indices, bits, YCbCr or Lab."""
    values, mode = _bands(page), ""
    if page.photometric == _PALETTE and page.colormap is not None:
        values = (page.colormap.T >> 8).astype(np.uint8)[values[..., 0].astype(np.uint16)]
    elif page.dtype == np.bool_:
        values = (values != (page.photometric == _MIN_IS_WHITE)) * np.uint8(255)
    elif page.dtype != np.uint8 or page.photometric not in _CODED_MODES:
        raise UnreadableImageError("its kind of TIFF colour is not supported; save it as PNG")
    elif page.compression not in _JPEG:
        mode = _CODED_MODES[page.photometric]
    return _with_tags(picture_of_bands(values, None, mode), page)


def _with_tags(picture: Image.Image, page: "TiffPage") -> Image.Image:
    picture.info["icc_profile"] = page.iccprofile
    picture.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
    return picture


def _read_page(page: "TiffPage", colours: int, scaler: Scaler) -> tuple[Image.Image, str | None]:
    values = _bands(page)
    if no_data := page.dtype != np.uint8 and page.tags.valueof(_NO_DATA):
        for row in values:  # the tag's text may have fewer digits than the value
            row[np.isclose(row, np.float64(no_data), rtol=1e-6, atol=0)] = 0
    marks = page.extrasamples[colours - page.samplesperpixel :]
    alpha, mode, warning = None, "", None
    if page.photometric == _CMYK:
        mode = "CMYK"
    elif values.shape[2] > colours and marks and marks[0] in (_PREMULTIPLIED, _ALPHA):
        alpha = scaled_by_extremes(values[..., colours])
        if np.count_nonzero(alpha == 255) <= _SOLID * np.count_nonzero(alpha):
            alpha, warning = None, NOT_TRANSPARENCY
        elif marks[0] == _PREMULTIPLIED and colours == 3:
            mode = "RGBa"
    colour = scaler(values[..., :colours], zero_is_blank=bool(no_data))
    colour = ~colour if page.photometric == _MIN_IS_WHITE else colour
    picture = picture_of_bands(_three_bands(colour), alpha, mode)
    if mode == "RGBa":
        picture = picture.convert("RGBA")
    return _with_tags(picture, page), warning
