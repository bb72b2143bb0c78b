"""Find the images in folders, skipping the clutter that operating systems leave there."""

import io
import logging
import math
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image

from diki.data.formats import VIDEO, Unsupported, kind_of_file, report_unsupported
from diki.data.images import ImageSource, path_of
from diki.data.video import frames_of, is_video
from diki.defaults import EVERY
from diki.errors import DikiError

logger = logging.getLogger("diki")
_CLUTTER = {
    *("__macosx", "network trash folder", "temporary items", "__pycache__", "lost+found"),
    *("$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"),
    # Network disks keep deleted files, old versions and thumbnails in these.
    *("#recycle", "#snapshot", "~snapshot", "@eadir", "@tmp", "@sharesnap"),
    *("@recycle", "@recently-snapshot", "@__thumb", "@transcode"),
}
PassedOver = Callable[[tuple[Path, Unsupported]], object]


def as_many(sources: ImageSource | Iterable[ImageSource]) -> Iterable[ImageSource]:
    single = str | bytes | bytearray | io.IOBase | Image.Image
    many = isinstance(sources, Iterable) and not isinstance(sources, single)
    if not many or (isinstance(sources, np.ndarray) and sources.ndim < 4):
        return [cast(ImageSource, sources)]
    return cast(Iterable[ImageSource], sources)


def at_hand(sources: ImageSource | Iterable[Any]) -> Iterable[Iterable[ImageSource]]:
    """Split sources into runs that can be read ahead without waiting.

    One with no length may be a camera, so each of its items is a run. An item may be a list.
    """
    many = as_many(sources)
    return [many] if isinstance(many, Sized) else map(as_many, many)


def each_image(
    sources: ImageSource | Iterable[ImageSource], *, videos: bool = False
) -> Iterator[ImageSource]:
    """Yield one image or many, with each folder replaced by the images below it."""
    for source in as_many(sources):
        path = path_of(source)
        if path and os.path.isdir(path):  # noqa: PTH112 (false for impossible names too)
            yield from _images_or_folder(Path(path), videos)
        else:
            yield source


def each_frame(sources: Iterable[ImageSource], every: float | None) -> Iterator[ImageSource]:
    """Do as `each_image` does, and read videos too. Those in a folder count only with `every`."""
    for source in each_image(sources, videos=every is not None):
        if is_video(path := path_of(source)):
            yield from frames_of(path or "", every or EVERY)
        else:
            yield source


def _images_or_folder(folder: Path, videos: bool) -> Iterator[Path]:
    """Yield a folder's images. If it is empty or unreadable, yield it, so it gets an error row."""
    unsupported: list[tuple[Path, Unsupported]] = []
    found = images_among(files_below(folder), unsupported.append, videos=videos)
    try:
        yield next(found, folder)
        yield from found
    except DikiError:
        yield folder
    for warning in report_unsupported(folder, unsupported):
        logger.warning("%s", warning)


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in _visible(folder) if (folder / name).is_dir()]


def files_in(folder: Path) -> list[Path]:
    return [folder / name for name in _visible(folder) if not (folder / name).is_dir()]


def images_below(folder: Path) -> Iterator[Path]:
    return images_among(files_below(folder))


def images_among(
    files: Iterable[Path], passed_over: PassedOver | None = None, *, videos: bool = False
) -> Iterator[Path]:
    for file in files:
        kind = kind_of_file(file)
        if kind is True or (videos and kind is VIDEO):
            yield file
        elif kind and passed_over:
            passed_over((file, kind))


def files_below(
    folder: Path, seen: set[Path] | None = None, levels: float = math.inf
) -> Iterator[Path]:
    """Yield files in order of name, following links, but enter no folder twice or in `seen`."""
    seen = set() if seen is None else seen
    if levels < 0 or (real := folder.resolve()) in seen:
        return
    seen.add(real)
    for name in _visible(folder):
        if (path := folder / name).is_dir():
            yield from files_below(path, seen, levels - 1)
        else:
            yield path


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _visible(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries]
    except OSError as error:
        raise DikiError(f"Cannot list {folder} ({error.strerror}). Make it readable.") from error
    kept = (name for name in names if not is_clutter(name))
    return sorted(kept, key=lambda name: unicodedata.normalize("NFC", name))
