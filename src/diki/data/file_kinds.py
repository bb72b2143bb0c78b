"""Tell whether a file is an image that diki reads, pictures in an unsupported form, or neither."""

import io
from pathlib import Path
from typing import IO, NamedTuple

from PIL import Image

from diki.errors import UnreadableImageError

HEADER_BYTES = 132
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "PPM", "GIF", "JPEG2000")
_SUFFIXES = "jpg jpeg jfif png webp avif heic heif tif tiff bmp ppm pgm pbm gif jp2"
_TIFF_SIGNS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"hei", b"hev", b"mif1", b"msf1")  # AVIF, which Pillow reads, has the last two too


class Unsupported(NamedTuple):
    """A kind of file that holds pictures, and that we do not read."""

    reason: str
    suffixes: str


DICOM = Unsupported("DICOM is not supported; export the images as PNG or TIFF", "dcm dicom ima")
RAW = Unsupported(
    "camera RAW is not supported, and its preview is not the picture; develop it to JPEG or TIFF",
    "3fr arw cr2 cr3 crw dng erf iiq kdc mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srw x3f",
)
VIDEO = Unsupported(
    "a video is no image; `learn`, `update`, `evaluate` and `predict` take its frames with --every",
    "3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts webm wmv",
)
_UNSUPPORTED = (
    DICOM,
    RAW,
    VIDEO,
    Unsupported(
        "a zip or other archive is not opened here; unpack it", "7z bz2 gz rar tar tgz xz zip"
    ),
    Unsupported(
        "that format is not supported; export the images as PNG or TIFF",
        "czi dds dm3 dm4 eps exr fit fits h5 hdr ico jxl lif mha mrc nd2 nii nii.gz npy npz nrrd "
        "pcx pdf psd svg tga",
    ),
)
_BY_SUFFIX = {f".{each}": kind for kind in _UNSUPPORTED for each in kind.suffixes.split()}
IMAGE_SUFFIXES = tuple(f".{each}" for each in _SUFFIXES.split())


def open_image(stream: IO[bytes], header: bytes) -> Image.Image:
    """Open an image with Pillow. The HEIC plugin is under the GPL, so only a HEIC file loads it."""
    if not _is_heic(header):
        return Image.open(stream, formats=_FORMATS)
    try:
        from pillow_heif import register_heif_opener
    except ImportError as error:
        raise UnreadableImageError(
            "reading HEIC needs pillow-heif; run: pip install pillow-heif, or save it as JPEG"
        ) from error
    register_heif_opener()
    return Image.open(stream, formats=("HEIF",))


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_tiff(header: bytes) -> bool:
    return header.startswith(_TIFF_SIGNS)


def is_deep_colour_png(header: bytes) -> bool:
    """Detect 16-bit colour PNG. Pillow keeps only the high byte, so 12-bit data looks black."""
    return header.startswith(b"\x89PNG") and header[24] == 16 and header[25] != 0


def unsupported_kind(name: str, header: bytes) -> Unsupported | None:
    """Find which unsupported kind a file is, if any, from its header or its suffix."""
    if header[128:132] == b"DICM":
        return DICOM
    path = Path(name.lower())
    return _BY_SUFFIX.get("".join(path.suffixes[-2:])) or _BY_SUFFIX.get(path.suffix)


def kind_of_file(path: Path, *, videos: bool = False) -> bool | Unsupported:
    """Return True for an image, the kind of an unsupported file, or False for anything else.

    A file is an image by its name or else by its header, so a broken `a.jpg` counts, and so does a
    good `a.dat`. With `videos`, a video counts as one too.
    """
    if has_image_suffix(path.name):
        return True
    header = b""
    try:
        with path.open("rb") if path.is_file() else io.BytesIO() as stream:  # never a pipe
            header = stream.read(HEADER_BYTES)
            if is_tiff(header):  # most RAW files are TIFFs that hold a preview
                return RAW if unsupported_kind(path.name, header) is RAW else True
            if not _is_heic(header):
                open_image(stream, header)
    except Image.DecompressionBombError:
        return True
    except Exception:
        kind = unsupported_kind(path.name, header)
        return (videos and kind is VIDEO) or kind or False
    return True


def _is_heic(header: bytes) -> bool:
    brands = header[8 : int.from_bytes(header[:4])] if header[4:8] == b"ftyp" else b""
    return b"avi" not in brands and any(brand in brands for brand in _HEIF_BRANDS)
