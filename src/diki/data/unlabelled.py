"""Images to be answered, however they are given: one or many, folders, videos or a DataFrame."""

import io
import logging
import os
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import Any, cast

from PIL import Image

from diki.data.folders import images_below, report_left_out
from diki.data.formats.python import images_of_frame, is_frame
from diki.data.images import ImageSource, is_array, path_of
from diki.data.video import frames_of, is_video
from diki.defaults import EVERY
from diki.errors import DikiError

logger = logging.getLogger("diki")


def as_many(sources: ImageSource | Iterable[ImageSource]) -> Iterable[ImageSource]:
    if is_frame(sources):
        return images_of_frame(sources)
    single = str | bytes | bytearray | io.IOBase | Image.Image
    many = isinstance(sources, Iterable) and not isinstance(sources, single)
    if not many or (is_array(sources) and cast(Any, sources).ndim < 4):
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
    left_out: dict[str, list[str]] = {}
    found = images_below(folder, left_out, videos=videos)
    try:
        yield next(found, folder)
        yield from found
    except DikiError:
        yield folder
    for warning in report_left_out(str(folder), left_out):
        logger.warning("%s", warning)
