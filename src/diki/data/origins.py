"""Where an example came from. Its name goes into the task's file, and its folder never does."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import NamedTuple

from diki.data.labels import label_key


class Origin(NamedTuple):
    name: str  # from the labelled set on, with forward slashes
    folder: str = ""  # where that set lay; empty if the bank does not know

    @classmethod
    def of(cls, path: str, folder: str | None, labels: Iterable[str]) -> "Origin":
        """Of a file in the set at `folder`, or else as `outside_a_set` has it."""
        file = Path(absolute(path))
        if folder and file.is_relative_to(folder):
            return cls(file.relative_to(folder).as_posix(), folder)
        return cls.outside_a_set(file, labels)

    @classmethod
    def outside_a_set(cls, file: PurePath, labels: Iterable[str]) -> "Origin":
        """The name is the file's own, with its folder's only if that tells no more than a label."""
        is_class = label_key(file.parent.name) in map(label_key, labels)
        folder = file.parent.parent if is_class else file.parent
        return cls(file.relative_to(folder).as_posix(), str(folder))

    @property
    def path(self) -> str:
        return str(Path(self.folder, self.name))


Origins = tuple[Origin, ...]  # of one picture, the latest first


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (resolving would follow a link's name away)
