"""Read any supported form of labelled set as its training, validation and test parts."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from diki.data.accounting import read_folder
from diki.data.archives import UnpackedZip
from diki.data.file_kinds import kind_of_file
from diki.data.folders import report_left_out
from diki.data.formats import FORMATS
from diki.data.formats.python import read_object
from diki.data.images import from_bgr, path_of
from diki.data.label_files import read_file
from diki.data.labelled import LabelledSet, LazyImages
from diki.data.labels import label_key, number_key
from diki.data.names import split_of, unlabelled_among
from diki.data.origins import absolute
from diki.data.reading import NO_COLUMN, Claims, Entry, Reading, ReadOptions
from diki.data.tags import spaces_part_tags
from diki.data.video import frame_names, group_of, is_video
from diki.errors import DikiError, UsageError, listed

Data: TypeAlias = str | os.PathLike[str] | Iterable[Any] | LabelledSet

_FORMS = "Give a folder of class folders, a zip of one, or a CSV file."
_NO_NAMES = (
    "train",
    "training",
    "val",
    "valid",
    "validation",
    "dev",
    "test",
    "testing",
    "metadata",
)


class SplitReader:
    """The splits of some data. Whatever is left out of them is named in a warning."""

    def __init__(self, data: Data, options: ReadOptions | None = None):
        self._options = options = options or ReadOptions()
        self.name, self.reading, self.sets = "The dataset", Reading(""), dict[str, LabelledSet]()
        if options.data_format not in (None, *FORMATS):
            raise UsageError(f"Unknown format {options.data_format!r}. Use {', '.join(FORMATS)}.")
        if isinstance(data, LabelledSet):
            self.sets[""] = data
        elif isinstance(data, Mapping):
            if len({split_of(str(key)) for key in data} - {""}) < len(data):
                raise DikiError(
                    f"The dataset has the splits {list(data)}. Call them train, val and test, once "
                    "each. Give classes as (image, label) pairs."
                )
            for key, part in data.items():
                split, whole = split_of(str(key)), replace(options, split_column=NO_COLUMN)
                sets = SplitReader(part, whole.for_second_set() if self.sets else whole).sets
                if found := sets.get(split) or sets.get(""):
                    self.sets[split] = found
        else:
            self._read(data, options)

    def first(self, *splits: str) -> LabelledSet:
        """Give the first of `splits` that the data has, or all the data if it is not split."""
        if found := next(filter(None, map(self.get, ("", *splits))), None):
            return found
        if lacking := [listing.lacking for listing in self.reading.listings if listing.lacking]:
            raise DikiError(lacking[0])
        if self.sets:
            raise DikiError(
                f"{self.name} has labels for {', '.join(self.sets)}, and no labelled "
                f"{next(iter(splits), 'unsplit')} part. Give the part that you mean."
            )
        remedy = "Put each class's images in a folder of its own, or list them in a CSV file."
        said = [*report_left_out(self.name, self.reading.left_out), *self.reading.notes]
        raise DikiError(" ".join([f"No images have a class in {self.name}.", remedy, *said]))

    def get(self, split: str) -> LabelledSet | None:
        """Give exactly that split, or None if it is missing or has no labels."""
        if not (data := self.sets.get(split)):
            return None
        if self._options.every:
            data = _with_frames(data, self._options.every)
        if self._options.bgr:
            given = data.images
            data = replace(data, images=LazyImages(lambda r: from_bgr(given[r]), range(len(data))))
        return data

    def _read(self, data: Any, options: ReadOptions) -> None:
        root = None  # the folder from which the images are named
        if isinstance(data, str | os.PathLike):
            path = Path(data).expanduser()
            self.name, self.reading = str(path), _read_path(path, options)
            root = path if path.is_dir() or path.suffix.lower() == ".zip" else path.parent
        else:
            self.name, self.reading = read_object(data, options)
        reading = self.reading
        _check_columns(reading, self.name, options)
        for split, entries in _by_split(reading, self.name, options).items():
            source = reading.folders.get(split, self.name)
            self.sets[split] = _labelled(source, entries, reading, root, options)
        inside = f"{root}{os.sep}"
        for reason, names in reading.left_out.items():
            reading.left_out[reason] = [name.removeprefix(inside) for name in dict.fromkeys(names)]
        if self.sets:
            for warning in (*reading.notes, *report_left_out(self.name, reading.left_out)):
                options.warn(warning)


def read_labelled(data: Data, *splits: str, options: ReadOptions | None = None) -> LabelledSet:
    return SplitReader(data, options).first(*splits)


def default_name(data: Data) -> str | None:
    """Name a task after its folder or table, or the folder above one with a name like `train`."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = Path(absolute(data))
    names = [path.stem if path.is_file() else path.name, *(above.name for above in path.parents)]
    return next((name for name in names if name.lower() not in _NO_NAMES), None)


def _read_path(path: Path, options: ReadOptions) -> Reading:
    if not os.path.exists(path):  # noqa: PTH110 (false for impossible names too)
        raise DikiError(f"{path} does not exist. {_FORMS}")
    if options.is_second and options.data_format:
        with suppress(DikiError):  # it needs the first set's format only if it is in doubt too
            return _read_path(path, replace(options, data_format=None))
    if path.is_dir():
        return read_folder(path, options)
    if path.suffix.lower() == ".zip":
        return UnpackedZip(path).read(lambda root: read_folder(root, options))
    if kind := kind_of_file(path):
        raise DikiError(
            f"{path} is one image. {_FORMS}" if kind is True else f"{path}: {kind.reason}."
        )
    listing = read_file(path, options)
    if options.data_format not in (None, listing.format):
        raise DikiError(f"{path} is in the format {listing.format!r}. Leave --data-format out.")
    return Reading.of(listing)


def _check_columns(reading: Reading, source: str, options: ReadOptions) -> None:
    """Refuse a column that was named and is not there, since the figures would rest on it."""
    has_splits = any("splits" in listing.columns for listing in reading.listings)
    for part, name, is_there in (
        ("split", options.split_column, has_splits),
        ("group", options.group_column, any(entry.group for entry in reading.entries)),
    ):
        if name not in (None, NO_COLUMN) and not is_there and not options.is_second:
            others = listed([name for listing in reading.listings for name in listing.unread], 20)
            triples = ", or (image, label, group) triples" if part == "group" else ""
            raise UsageError(
                f"There are no {part}s in a column {name!r} of {source}. Give a table or a dataset "
                f"with that column filled in{triples}. Its other columns: {others or 'none'}."
            )
    if options.expects_table and reading.folders and not options.is_second:
        reading.notes.append(f"{source} has no table for the options, so its folders count.")


def _by_split(reading: Reading, source: str, options: ReadOptions) -> dict[str, list[Entry]]:
    """Sort the entries into splits, and set aside those that have no label or no split."""
    spell, splits = _speller(reading, source, options), {it.split for it in reading.labelled}
    waiting = unlabelled_among(reading.classes)
    waiting = {name for name in waiting if label_key(name) not in options.taught}
    # Beside a list of test images, the others are for training.
    unsplit = "" if splits == {""} else None if "train" in splits else "train"
    found = defaultdict(list)
    for row, entry in enumerate(reading.entries):
        if entry.labels is None or not waiting.isdisjoint(entry.labels):
            reason = "they have no label"
        elif (split := entry.split or unsplit) is None:
            reason = "they are in no split"
        else:
            labels = tuple(label for written in entry.labels for label in spell(written))
            found[split].append(entry._replace(labels=labels))
            continue
        reading.left_out.setdefault(reason, []).append(path_of(entry.image) or f"image {row}")
    return found


def _labelled(
    source: str, entries: list[Entry], reading: Reading, root: Path | None, options: ReadOptions
) -> LabelledSet:
    images, labels, splits, groups = zip(*entries, strict=True)
    data = LabelledSet.of(
        source,
        LazyImages(reading.fetch, images) if reading.fetch else list(images),
        labels,
        empty=reading.empty.get(splits[0], ()),
        groups=groups,
        multi_label=options.multi_label,
    )
    if root is None:
        return data
    if not reading.folders:  # sorting a sheet must not change what is learned from it
        keys = [(data.labels[row], Path(path_of(it) or "")) for row, it in enumerate(images)]
        data = data.take(sorted(range(len(data)), key=keys.__getitem__))
    is_elsewhere = any(listing.is_elsewhere for listing in reading.listings)
    return replace(data, folder="" if is_elsewhere else absolute(root))


def _speller(reading: Reading, source: str, options: ReadOptions) -> Callable[[str], list[str]]:
    """Settle for all splits at once whether spaces part tags, and how each number is written."""
    tables = [listing for listing in reading.listings if not listing.lacking]
    may_part = options.multi_label and not reading.folders and all(it.may_part for it in tables)
    parts = may_part and tables and spaces_part_tags(reading.classes, options.taught, source)
    training = Claims("", [entry for entry in reading.entries if entry.split in ("", "train")])
    known = [*sorted(filter(_value, options.taught)), *training.classes]
    # The training part's spelling counts: 1.0 is its 1, and so is 01 if it has no such class.
    spellings = {_value(name): name for name in reversed(known)} | {"": ""}
    exact = {number_key(name): name for name in reversed(known)}

    @cache
    def spell(written: str) -> list[str]:
        if label_key(written) in options.taught:
            return [written]
        names = written.split() if parts else [written]
        return [exact.get(number_key(it)) or spellings.get(_value(it)) or it for it in names]

    return spell


def _value(label: str) -> str:
    """Write a label that is a whole number in one way, and any other as empty text."""
    key = number_key(label)
    return key.lstrip("0") or "0" if key.removeprefix("-").isdigit() else ""


def _with_frames(data: LabelledSet, every: float) -> LabelledSet:
    """Put its frames in place of each video. They are one group, unless the video is in one."""
    rows: list[int] = []
    names: dict[int, str] = {}
    groups: list[str] = []
    for row, path in enumerate(map(path_of, data.images)):
        frames = frame_names(path, every) if path and is_video(path) else []
        group = data.group(row) or (group_of(path) if path and frames else "")
        names |= dict(enumerate(frames, len(rows)))
        rows += [row] * max(len(frames), 1)
        groups += [group] * max(len(frames), 1)
    images = LazyImages(lambda at: names.get(at) or data.images[rows[at]], range(len(rows)))
    return replace(data.take(rows), images=images, groups=groups)
