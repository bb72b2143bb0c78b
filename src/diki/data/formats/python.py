"""Labelled sets that are already in Python: pairs, Hugging Face datasets and pandas DataFrames.

Neither of those libraries is imported.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from diki.data.columns import image_column, read_columns
from diki.data.formats.records import class_names
from diki.data.images import ImageSource
from diki.data.locating import Locator
from diki.data.reading import Entry, Reading, ReadOptions
from diki.data.tables import Table, as_seen
from diki.data.tags import labels_of
from diki.errors import DikiError, UsageError


def read_object(data: Any, options: ReadOptions) -> tuple[str, Reading]:
    """Read what a program passes, and say what messages call it."""
    if is_frame(data):
        return "the given DataFrame", _read_frame(data, options)
    if hasattr(data, "features") and hasattr(data, "cast_column"):
        return "the given dataset", _read_dataset(data.with_format(None), options)
    return "the given pairs", _read_pairs(data, options)


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "iloc")


def images_of_frame(frame: Any) -> list[ImageSource]:
    table = _table_of_frame(frame)
    try:
        return table.column(image_column(table, ReadOptions(), pictures_first=True))
    except DikiError as error:
        remedy = "Pass the column of the images, as in frame['photo']."
        raise UsageError(table.lacking(["image"], remedy)) from error


def _read_pairs(pairs: Iterable[Any], options: ReadOptions) -> Reading:
    """Images are fetched by index, so a lazy sequence stays lazy."""
    try:
        indexed = hasattr(pairs, "__getitem__") and hasattr(pairs, "__len__")
        rows: Any = pairs if indexed else list(pairs)
        given = [_label_and_group(rows[row]) for row in range(len(rows))]
    except (TypeError, ValueError, KeyError) as error:
        raise UsageError(
            f"A {type(pairs).__name__} of this kind is no labelled set. Pass a folder, a table, "
            "a Hugging Face dataset, or a sequence of (image, label) pairs or "
            "(image, label, group) triples."
        ) from error
    reading = Reading("pairs", fetch=lambda row: rows[row][0])
    for row, (label, group) in enumerate(given):
        labels = labels_of(label, f"Pair {row}", multi_label=options.multi_label)
        if not labels and not options.multi_label:
            raise DikiError(f"Pair {row} has no label. Filter such pairs out.")
        reading.entries.append(Entry(row, labels, group=group))
    return reading


def _label_and_group(item: Any) -> tuple[Any, str]:
    _, label, *group = item
    if isinstance(item, str | dict) or len(group) > 1:
        raise TypeError
    return label, as_seen(*group) if group else ""


def _read_frame(frame: Any, options: ReadOptions) -> Reading:
    """A cell holds an image, or a path from the working folder."""
    table = _table_of_frame(frame)
    listing = read_columns(table, image_column(table, options, pictures_first=True), options)
    if options.image_folder is not None:
        Locator(options.image_folder)(listing, [Path()])
    return Reading.of(listing)


def _table_of_frame(frame: Any) -> Table:
    columns = [frame.iloc[:, at] for at in range(len(frame.columns))]
    cells = [
        [None if gap else cell for cell, gap in zip(it.tolist(), it.isna().tolist(), strict=True)]
        for it in columns
    ]
    header, rows = [*map(str, frame.columns)], [*zip(*cells, strict=True)]
    return Table(
        "The DataFrame", header, rows, lambda at: f"Row {frame.index[at]} of the DataFrame"
    )


def _read_dataset(dataset: Any, options: ReadOptions) -> Reading:
    """The images stay encoded until they are fetched. A `ClassLabel` gives the names."""
    from datasets import ClassLabel, Image

    features = {name: getattr(it, "feature", it) for name, it in dataset.features.items()}
    pictures = [name for name, feature in features.items() if isinstance(feature, Image)]
    classes = [name for name, feature in features.items() if isinstance(feature, ClassLabel)]
    columns = {
        name: range(len(dataset))
        if name in pictures
        else [class_names(value, getattr(feature, "names", None)) for value in dataset[name]]
        for name, feature in features.items()
    }
    rows = [*zip(*columns.values(), strict=True)]
    table = Table("The dataset", [*columns], rows, lambda row: f"Row {row} of the dataset")
    if len(pictures) == 1:
        options = replace(options, image_column=options.image_column or pictures[0])
    if "label" not in features and (len(classes) == 1 or "fine_label" in classes):
        usual = classes[0] if len(classes) == 1 else "fine_label"
        options = replace(options, label_column=options.label_column or usual)
    name = table.header[at := image_column(table, options, pictures_first=True)]
    encoded = dataset.select_columns([name]).cast_column(name, Image(decode=False))

    def fetch(row: int) -> ImageSource:
        image = encoded[row][name] or {}
        return image.get("bytes") or image.get("path") or b""

    reading = Reading.of(read_columns(table, at, options))
    entries = [entry._replace(image=row) for row, entry in enumerate(reading.entries)]
    return replace(reading, entries=entries, fetch=fetch)
