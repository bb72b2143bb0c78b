"""Copies of images in a folder for each label, to be corrected by hand and given to `update`."""

import filecmp
import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from diki.data.folders import each_image, is_clutter
from diki.data.images import ImageSource, path_of
from diki.data.labels import label_key
from diki.data.sorted_index import add_to_index, read_index
from diki.errors import DikiError, listed
from diki.results import Prediction

logger = logging.getLogger("diki")
_UNKNOWN, _REVIEW, _UNTAGGED = "unknown", "review", "no tag"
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
        self._folders: dict[tuple[str, bool], Path] = {}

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
            for place in places:
                if place not in self._folders:
                    self._folders[place] = self._new_folder(*place)
                self.copied += _copy_into(self._folders[place], Path(found.image))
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

    def _new_folder(self, name: str, is_label: bool) -> Path:
        """The first name that is free, or that an earlier run gave the same meaning."""
        self.root.mkdir(parents=True, exist_ok=True)
        meaning = [name] if is_label else [] if name == _UNTAGGED else None
        stem = _UNSAFE.sub("_", name.encode()[:_MAX_BYTES].decode(errors="ignore").strip())
        reserved = (_UNKNOWN, _REVIEW, _UNTAGGED) if is_label else ()
        # Folders that were made by hand stand for their names. Some disks ignore case.
        taken = {entry.name: [entry.name] for entry in self.root.iterdir()} | self._index
        for candidate in _numbered(stem):
            folder, key = self.root / candidate, label_key(candidate)
            others = (its for other, its in taken.items() if label_key(other) == key)
            unusable = folder.is_symlink() or folder.is_file() or is_clutter(candidate)
            if not unusable and key not in reserved and all(its == meaning for its in others):
                break
        if meaning != [candidate] and candidate not in self._index:
            self._index[candidate] = meaning
            add_to_index(self.root, candidate, meaning)
        folder.mkdir(exist_ok=True)
        return folder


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
