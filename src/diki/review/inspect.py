"""Say how a labelled set is read, without a model."""

import os
from collections import Counter

from diki.data.images import Unpacked, path_of
from diki.data.labelled import LabelledSet
from diki.data.reading import ReadOptions
from diki.data.sources import Data, SplitReader
from diki.data.video import is_on_disk
from diki.results import DataReport, SplitReport, TableReport


def inspect(
    data: Data,
    *,
    multi_label: bool = False,
    every: float | None = None,
    data_format: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    image_folder: str | os.PathLike[str] | None = None,
) -> DataReport:
    """Read a labelled set as `Bank.learn` would, and refuse what it would refuse to read."""
    columns = image_column, label_column, split_column, group_column
    options = ReadOptions(
        data_format, *columns, image_folder, every, multi_label, warn=lambda _: None
    )
    parts = SplitReader(data, options)
    splits = ("train", "val", "test")
    sets = {split or "all": found for split in ("", *splits) if (found := parts.get(split))}
    if not sets:
        parts.first(*splits)  # which raises, with the reason
    reading = parts.reading
    return DataReport(
        format=reading.format,
        tables=[TableReport(it.name, it.columns, [*it.unread]) for it in reading.listings],
        splits={split: _summary(found) for split, found in sets.items()},
        left_out=reading.left_out,
        missing=[] if reading.fetch else [it for found in sets.values() for it in _missing(found)],
        warnings=reading.notes,
    )


def _summary(data: LabelledSet) -> SplitReport:
    counts = Counter(label for labels in data.labels for label in labels)
    classes = {name: counts[at] for at, name in enumerate(data.classes)}
    return SplitReport(len(data), classes, len({*data.groups} - {""}))


def _missing(data: LabelledSet) -> list[str]:
    files = ((os.fspath(it) if isinstance(it, Unpacked) else path_of(it), it) for it in data.images)
    return [path_of(image) or file for file, image in files if file and not is_on_disk(file)]
