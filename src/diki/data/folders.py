"""Images in folders, as people keep them."""

import io
import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from diki.data.images import ImageSource, is_image_file, path_of
from diki.data.labelled import LabelledSet
from diki.data.sorted_index import read_index
from diki.errors import DikiError, listed

logger = logging.getLogger("diki")
_CLUTTER = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "thumbs.db",
    "desktop.ini",
}


def read_class_folders(root: Path, multi_label: bool = False) -> LabelledSet:
    """Each folder in `root` is a class, and every image below that folder belongs to it."""
    index = read_index(root)
    folders = {folder: unicodedata.normalize("NFC", folder.name) for folder in subfolders(root)}
    meanings = {folder: index.get(name, [name]) for folder, name in folders.items()}
    names = [name for meaning in meanings.values() for name in meaning or ()]
    LabelledSet.of(str(root), [], [names])  # refuses too many classes before any is walked
    images: list[Path] = []
    labels: list[list[str]] = []
    for folder, meaning in meanings.items():
        found = list(images_below(folder, frozenset([root.resolve()])))
        if meaning is not None and (meaning or multi_label):
            images += found
            labels += [meaning] * len(found)
        elif found:
            logger.warning("%s is no class, so its %d images are left out.", folder, len(found))
    if len(folders) == 1 and not index and len(inner := subfolders(*folders)) > 1:
        raise DikiError(
            f"{root} holds the one folder {names[0]!r}, with {len(inner)} folders in it. If those "
            "are the classes, give that folder. For one class, put its images directly in it."
        )
    beside = (root / name for name in _visible(root))
    if images and (loose := [p.name for p in beside if p.is_file() and is_image_file(p)]):
        logger.warning("Images in no class folder of %s are left out: %s.", root, listed(loose, 3))
    return LabelledSet.of(str(root), images, labels, empty=names, multi_label=multi_label)


def as_many(sources: ImageSource | Iterable[ImageSource]) -> Iterable[ImageSource]:
    single = str | bytes | bytearray | io.IOBase | Image.Image
    many = isinstance(sources, Iterable) and not isinstance(sources, single)
    if not many or (isinstance(sources, np.ndarray) and sources.ndim < 4):
        return [cast(ImageSource, sources)]
    return cast(Iterable[ImageSource], sources)


def each_image(sources: ImageSource | Iterable[ImageSource]) -> Iterator[ImageSource]:
    """One image or many, with each folder replaced by the images below it."""
    for source in as_many(sources):
        path = path_of(source)
        if path and os.path.isdir(path):  # noqa: PTH112 (false for impossible names too)
            yield from _images_or_folder(Path(path))
        else:
            yield source


def _images_or_folder(folder: Path) -> Iterator[Path]:
    """A folder that is empty or cannot be listed stands for itself, and so gets an error row."""
    found = images_below(folder)
    try:
        yield next(found, folder)
        yield from found
    except DikiError:
        yield folder


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in _visible(folder) if (folder / name).is_dir()]


def images_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """In order of name, through links, except those that lead back to a folder `above`."""
    if folder.resolve() in above:
        return
    for name in _visible(folder):
        path = folder / name
        if path.is_dir():
            yield from images_below(path, above | {folder.resolve()})
        elif is_image_file(path):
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
