"""Where an example came from: its id, its file, and the group that the user or a tool put it in.

The file's name goes into the task's file, and its folder never does.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import NamedTuple

import xxhash

from diki.data.labels import folded, label_key

_EXPORTED = re.compile(r"(.+)\.rf\.[0-9A-Za-z]+(\.\w+)?")


class Origin(NamedTuple):
    name: str  # relative to the labelled set, with forward slashes
    folder: str = ""  # where that set lay; empty if the bank does not know

    @classmethod
    def of(cls, path: str, folder: str | None, labels: Iterable[str]) -> "Origin":
        """Name a file relative to the labelled set at `folder`, if it lies in that set."""
        file = Path(absolute(path))
        if folder and file.is_relative_to(folder):
            return cls(file.relative_to(folder).as_posix(), folder)
        return cls.outside_a_set(file, labels)

    @classmethod
    def outside_a_set(cls, file: PurePath, labels: Iterable[str]) -> "Origin":
        """Name a file by its own name, with its folder's only if that is one of its labels."""
        is_class = label_key(file.parent.name) in map(label_key, labels)
        folder = file.parent.parent if is_class else file.parent
        return cls(file.relative_to(folder).as_posix(), str(folder))

    @property
    def path(self) -> str:
        return str(Path(self.folder, self.name))


Origins = tuple[Origin, ...]  # of one picture, the latest first


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (resolving would follow a link's name away)


def group_number(name: str) -> int:
    """Hash a group's name, since it may be a patient's. An image in no group has 0."""
    key = folded(name).encode(errors="backslashreplace")
    return xxhash.xxh3_64_intdigest(key) >> 1 if key else 0


def stated_group(number: int, origins: Origins, labels: object, digest: int) -> int:
    """Give an image's group without its features: the user's, its file name's, or its own."""
    return number or next(
        (group_number(f"{labels} {name}") for name in original_names(origins)), digest
    )


def original_names(origins: Origins) -> list[str]:
    """List the NAMEs among `origins` of Roboflow's augmented copies, called `NAME.rf.HASH`.

    Files of two classes often had one name, such as `001`, so it counts only within a class.
    """
    return [found[1] for it in origins if (found := _EXPORTED.fullmatch(PurePath(it.name).name))]


def example_id(digest: int) -> str:
    """Spell a digest as the id by which messages and `forget` name an example."""
    return f"{digest % 2**64:016x}"


def example_digest(identity: str) -> int:
    return int.from_bytes(bytes.fromhex(identity), signed=True)
