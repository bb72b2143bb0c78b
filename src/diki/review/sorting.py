"""Copies of images in a folder for each label, to be corrected by hand and given to `update`."""

import filecmp
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import xxhash

from diki.data.folders import is_clutter
from diki.data.images import ImageSource, path_of
from diki.data.labels import folded
from diki.data.sorted_index import FolderLabels, add_to_index, read_index
from diki.data.unlabelled import each_image
from diki.data.video import frame_at
from diki.errors import DikiError
from diki.results import Prediction
from diki.store.atomic import draft, pieces_of, publish


class _Place(NamedTuple):
    name: str
    is_label: bool = False
    task: str | None = None  # whose label it is


_RESERVED = _UNKNOWN, _REVIEW, _UNTAGGED = "unknown", "review", "no tag"
_UNSAFE = re.compile(
    r'[<>:"/\\|?*\x00-\x1f\x7f]|^\.|\.$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))', re.I
)
_MAX_BYTES = 200


class Sorter:
    """It only ever makes new files and folders, and all of them directly below `root`."""

    def __init__(self, root: Path):
        self.root = root
        self.copied = 0
        if os.path.lexists(root) and not root.is_dir():
            raise DikiError(f"{root} is a file. Give --sort-into a folder.")
        self._index = read_index(root)
        self._folders: dict[_Place, Path] = {}
        self._unread: dict[int, list[Path]] = defaultdict(list)  # labelled files, by their size
        self._placed: dict[int, set[int]] = {}  # their checksums, once an image has that size
        for file in root.glob("*/*"):
            if (
                self._index.get(file.parent.name, FolderLabels([])).labels is not None
                and file.is_file()
            ):
                self._unread[file.stat().st_size].append(file)

    def unsorted(self, paths: Iterable[str], *, videos: bool) -> Iterator[ImageSource]:
        """The images at those paths, without the copies, which may lie in a folder among them."""
        root = self.root.resolve()
        for path in paths:
            asked_for = Path(os.path.realpath(path)).is_relative_to(root)
            for image in each_image(path, videos=videos):
                if asked_for or root not in Path(os.path.realpath(str(path_of(image)))).parents:
                    yield image

    def copy(self, found: Prediction) -> None:
        if found.error is not None or found.image is None:
            return
        if found.label is None or found.is_unknown:
            places = [_Place(_UNKNOWN)]
        elif found.accepted is False:
            places = [_Place(_REVIEW)]
        else:
            labels = [found.label] if found.labels is None else found.labels
            places = [_Place(label, True, found.task) for label in labels] or [_Place(_UNTAGGED)]
        try:
            with _as_file(found.image, found.time) as image:
                if not self._was_placed(image):
                    self.copied += sum(_copy_into(self._folder(place), image) for place in places)
        except OSError as error:
            raise DikiError(
                f"Cannot copy {found.image} into {self.root} ({error.strerror}). Give another "
                "folder, or free some space."
            ) from error

    def _folder(self, place: _Place) -> Path:
        if not self._folders:  # these keep their meaning, even if a person is the one to make them
            self.root.mkdir(parents=True, exist_ok=True)
            self._folders = {it: self._free_folder(it) for it in map(_Place, _RESERVED)}
        if place not in self._folders:
            self._folders[place] = self._free_folder(place)
        self._folders[place].mkdir(exist_ok=True)
        return self._folders[place]

    def _free_folder(self, place: _Place) -> Path:
        """The first name that is free, or that an earlier run gave the same meaning.

        A label that another task has taken a folder for gets its own task's name after it.
        """
        labels = [place.name] if place.is_label else [] if place.name == _UNTAGGED else None
        meaning = FolderLabels(labels, place.task)
        # Folders that were made by hand stand for their names. Some disks ignore case.
        taken = {
            entry.name: FolderLabels([entry.name]) for entry in self.root.iterdir()
        } | self._index
        rivals = (its for its in taken.values() if its.task not in (None, place.task))
        theirs = {folded(label) for its in rivals for label in its.labels or ()}
        is_shared = place.task and folded(place.name) in theirs
        own = [name for name, its in self._index.items() if place.task and its == meaning]
        name = f"{place.name} ({place.task})" if is_shared else place.name
        stem = _UNSAFE.sub("_", name.encode()[:_MAX_BYTES].decode(errors="ignore").strip())
        for candidate in itertools.chain(filter(_is_safe, own), _numbered(stem)):
            folder, key = self.root / candidate, folded(candidate)
            others = (its for other, its in taken.items() if folded(other) == key)
            unusable = folder.is_symlink() or folder.is_file() or is_clutter(candidate)
            if not unusable and all(its in (meaning, FolderLabels(labels)) for its in others):
                break
        if meaning != self._index.get(candidate, FolderLabels([candidate])):
            self._index[candidate] = meaning
            add_to_index(self.root, candidate, meaning)
        return folder

    def _was_placed(self, image: Path) -> bool:
        """Whether it had a label here before this run. A person may have corrected that one."""
        size = image.stat().st_size
        if size in self._unread:
            self._placed[size] = set(map(_checksum, self._unread.pop(size)))
        return size in self._placed and _checksum(image) in self._placed[size]


@contextmanager
def _as_file(path: str, time: float | None) -> Iterator[Path]:
    """Give an image's file, or else save a video's frame as one, with the very same pixels."""
    if time is None:
        yield Path(path)
        return
    with TemporaryDirectory() as folder:
        file = Path(folder, f"{Path(path).stem[:50]} {time:09.3f}.png")
        frame_at(path, time).save(file, compress_level=3)
        yield file


def _is_safe(name: str) -> bool:
    return bool(name) and not _UNSAFE.search(name)


def _checksum(file: Path) -> int:
    return xxhash.xxh3_128_intdigest(file.read_bytes())


def _copy_into(folder: Path, source: Path) -> bool:
    """False if the folder has that very file already."""
    stem = os.fsdecode(os.fsencode(source.stem.lstrip("."))[:_MAX_BYTES]) or "image"
    for name in _numbered(stem):
        target = folder / f"{name}{source.suffix}"
        if not os.path.lexists(target):
            break
        if target.is_file() and filecmp.cmp(source, target, shallow=False):
            return False
    with draft(target, pieces_of(source), like=source, folder=folder.parent) as drafted:
        publish(drafted, target, replace=False)
    return True


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name} ({number})" for number in itertools.count(2))
