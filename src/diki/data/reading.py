"""What a source says of each image: its labels, its split and its group."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from diki.data.images import ImageSource
from diki.data.labels import number_key
from diki.data.video import check_every
from diki.reporting import Warnings

NO_COLUMN = "none"  # as the name of a column of splits or groups, it says that there is none


@dataclass(frozen=True)
class ReadOptions:
    """The options with which one call reads its labelled sets."""

    data_format: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    image_folder: str | os.PathLike[str] | None = None
    every: float | None = None  # seconds between a video's frames; None passes videos over
    multi_label: bool = False
    taught: frozenset[str] = frozenset()  # the `label_key` of each class that is known already
    task: str | None = None  # the stored task that the set is meant for
    bgr: bool = False  # arrays are in OpenCV's order of colours
    is_second: bool = False  # the options were meant for another set, and hold where they fit
    warn: Callable[[str], None] = field(default_factory=lambda: Warnings().add)

    def __post_init__(self) -> None:
        check_every(self.every)

    def for_second_set(self) -> "ReadOptions":
        return replace(self, is_second=True)

    @property
    def expects_table(self) -> bool:
        return any((self.image_column, self.label_column, self.image_folder))


class Entry(NamedTuple):
    image: Any
    labels: tuple[str, ...] | None  # None if the source does not say; an image may have no tag
    split: str = ""
    group: str = ""

    @property
    def keys(self) -> frozenset[str]:
        return frozenset(map(number_key, self.labels or ()))


@dataclass(eq=False)
class Claims:
    """What something in some format says of its images."""

    format: str
    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what had to be guessed

    @property
    def labelled(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.labels is not None]

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(name for entry in self.entries for name in entry.labels or ()))


@dataclass(eq=False)
class Listing(Claims):
    """What one table says. It may give splits or groups, and no labels."""

    name: str = ""
    columns: dict[str, str] = field(default_factory=dict)  # the header that plays each part
    unread: dict[str, list[str]] = field(default_factory=dict)  # the cells of the other columns
    lacking: str = ""  # why it gave no labels
    is_declared: bool = False  # its format or its name says that it holds the labels
    may_part: bool = False  # no cell parts its tags by a sign, so spaces may
    is_elsewhere: bool = False  # its own folder may lie far from its images

    @property
    def file(self) -> Path:
        return Path(self.name)


@dataclass(eq=False)
class Reading(Claims):
    """One way to read a whole source: by its folders, by its tables, or by both."""

    listings: list[Listing] = field(default_factory=list)
    folders: dict[str, str] = field(default_factory=dict)  # where each split's classes lie
    empty: dict[str, list[str]] = field(default_factory=dict)  # by split, classes with no image
    fetch: Callable[[Any], ImageSource] | None = None  # gives the image that an entry stands for
    left_out: dict[str, list[str]] = field(default_factory=dict)  # names, by the reason
    doubts: list[str] = field(default_factory=list)  # what it does not account for

    @classmethod
    def of(cls, listing: Listing) -> "Reading":
        return cls(listing.format, listing.entries, listing.notes, [listing])
