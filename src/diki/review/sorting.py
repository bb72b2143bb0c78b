"""Copies of images in a folder for each label, to be corrected by hand and given to `update`."""

import filecmp
import itertools
import logging
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from diki.data.folders import each_image, is_clutter
from diki.data.images import ImageSource, path_of
from diki.data.labels import label_key
from diki.data.sorted_index import add_to_index, read_index
from diki.errors import DikiError, listed
from diki.results import Prediction

logger = logging.getLogger("diki")
_Place = tuple[str, bool]  # a folder's name, and whether that is a label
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
        self._tasks: set[str] = set()
        if os.path.lexists(root) and not root.is_dir():
            raise DikiError(f"{root} is a file. Give --sort-into a folder.")
        self._index = read_index(root)
        self._folders: dict[_Place, Path] = {}
        self._unread: dict[int, list[Path]] = defaultdict(list)  # labelled files, by their size
        self._placed: dict[int, set[int]] = {}  # their checksums, once an image has that size
        for file in root.glob("*/*"):
            if self._index.get(file.parent.name, []) is not None and file.is_file():
                self._unread[file.stat().st_size].append(file)

    def unsorted(self, paths: Iterable[str]) -> Iterator[ImageSource]:
        """The images at those paths, without the copies, which may lie in a folder among them."""
        root = self.root.resolve()
        for path in paths:
            asked_for = Path(os.path.realpath(path)).is_relative_to(root)
            for image in each_image(path):
                if asked_for or root not in Path(os.path.realpath(str(path_of(image)))).parents:
                    yield image

    def copy(self, found: Prediction) -> None:
        if found.error is not None or found.image is None or found.label is None:
            return
        if found.task and not found.familiar:
            places = [(_UNKNOWN, False)]
        elif found.accepted is False:
            places = [(_REVIEW, False)]
        else:
            labels = [found.label] if found.labels is None else found.labels
            places = [(label, True) for label in labels] or [(_UNTAGGED, False)]
            self._tasks.update(filter(None, [found.task]))
        try:
            if not self._was_placed(image := Path(found.image)):
                self.copied += sum(_copy_into(self._folder(place), image) for place in places)
        except OSError as error:
            raise DikiError(
                f"Cannot copy {found.image} into {self.root} ({error.strerror}). Give another "
                "folder, or free some space."
            ) from error

    def finish(self) -> None:
        if len(self._tasks) > 1:
            logger.warning(
                "The folders in %s are labels of several tasks (%s), and `update` would teach "
                "them all to one. To correct a task, sort with --task.",
                self.root,
                listed(sorted(self._tasks)),
            )

    def _folder(self, place: _Place) -> Path:
        if not self._folders:  # these keep their meaning, even if a person is the one to make them
            self.root.mkdir(parents=True, exist_ok=True)
            self._folders = {(name, False): self._free_folder(name, False) for name in _RESERVED}
        if place not in self._folders:
            self._folders[place] = self._free_folder(*place)
        self._folders[place].mkdir(exist_ok=True)
        return self._folders[place]

    def _free_folder(self, name: str, is_label: bool) -> Path:
        """The first name that is free, or that an earlier run gave the same meaning."""
        meaning = [name] if is_label else [] if name == _UNTAGGED else None
        stem = _UNSAFE.sub("_", name.encode()[:_MAX_BYTES].decode(errors="ignore").strip())
        # Folders that were made by hand stand for their names. Some disks ignore case.
        taken = {entry.name: [entry.name] for entry in self.root.iterdir()} | self._index
        for candidate in _numbered(stem):
            folder, key = self.root / candidate, label_key(candidate)
            others = (its for other, its in taken.items() if label_key(other) == key)
            unusable = folder.is_symlink() or folder.is_file() or is_clutter(candidate)
            if not unusable and all(its == meaning for its in others):
                break
        if meaning != [candidate] and candidate not in self._index:
            self._index[candidate] = meaning
            add_to_index(self.root, candidate, meaning)
        return folder

    def _was_placed(self, image: Path) -> bool:
        """Whether it had a label here before this run. A person may have corrected that one."""
        size = image.stat().st_size
        if size in self._unread:
            self._placed[size] = set(map(_checksum, self._unread.pop(size)))
        return size in self._placed and _checksum(image) in self._placed[size]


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
    with source.open("rb") as original, target.open("xb") as copy:
        try:
            shutil.copyfileobj(original, copy)
            copy.flush()
        except BaseException:
            target.unlink()
            raise
    return True


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name} ({number})" for number in itertools.count(2))
