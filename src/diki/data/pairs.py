"""Labelled sets that are already in Python: pairs, Hugging Face datasets and pandas DataFrames.

Neither of those libraries is imported.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from diki.data.columns import headers_for, read_columns
from diki.data.images import ImageSource
from diki.data.labelled import LabelledSet, LazyImages, ReadOptions
from diki.data.locating import locate
from diki.data.tables import Table, positions_of
from diki.data.tags import labels_of, text_of
from diki.errors import DikiError, UsageError

_IMAGE_COLUMNS = ("image", "img", "path", "file_name")
_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "category", "tags")
_SOURCE = "the given DataFrame"


def read_pairs(pairs: Iterable[Any], multi_label: bool) -> LabelledSet:
    """Read (image, label) pairs. Images are fetched by index, so a lazy sequence stays lazy."""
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
    values, groups = [value for value, _ in given], [group for _, group in given]
    labels = [labels_of(v, f"Pair {row}", multi_label=multi_label) for row, v in enumerate(values)]
    if [] in labels and not multi_label:
        raise DikiError(f"Pair {labels.index([])} has no label. Filter such pairs out.")
    images = LazyImages(lambda row: rows[row][0], range(len(labels)))
    return LabelledSet.of("the given pairs", images, labels, groups=groups, multi_label=multi_label)


def is_dataset(data: Any) -> bool:
    return hasattr(data, "features") and hasattr(data, "cast_column")


def read_dataset(dataset: Any, reading: ReadOptions) -> LabelledSet:
    """Read a Hugging Face dataset, leaving its images encoded. A `ClassLabel` gives the names."""
    from datasets import ClassLabel, Image

    multi_label = reading.multi_label
    image_column = _column(dataset, reading.image_column, _IMAGE_COLUMNS, Image)
    label_column = _column(dataset, reading.label_column, _LABEL_COLUMNS, ClassLabel)
    dataset = dataset.with_format(None)
    feature = dataset.features[label_column]
    feature = getattr(feature, "feature", feature)  # for a list, the feature of its items

    def named(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(named, value))
        if isinstance(feature, ClassLabel) and value is not None:
            return feature.names[value] if value >= 0 else None
        return value

    labels = []
    for row, value in enumerate(dataset[label_column]):
        labels.append(labels_of(named(value), f"Row {row} of the dataset", multi_label=multi_label))
        if not labels[-1] and not multi_label:
            raise DikiError(f"Row {row} of the dataset has no label. Filter such rows out.")
    groups = []
    others = [name for name in dataset.features if name not in (image_column, label_column)]
    if at := positions_of(others, {"group": headers_for(reading)["group"]}):
        groups = list(map(group_text, dataset[others[at["group"]]]))
    encoded = dataset.select_columns([image_column]).cast_column(image_column, Image(decode=False))

    def fetch(row: int) -> ImageSource:
        image = encoded[row][image_column] or {}
        return image.get("bytes") or image.get("path") or b""

    images = LazyImages(fetch, range(len(labels)))
    return LabelledSet.of(
        "the given dataset", images, labels, groups=groups, multi_label=multi_label
    )


def _label_and_group(item: Any) -> tuple[Any, str]:
    _, label, *group = item
    if isinstance(item, str | dict) or len(group) > 1:
        raise TypeError
    return label, group_text(*group) if group else ""


def group_text(value: Any) -> str:
    """Write a group as a table would have it: 7.0 is 7, and a missing value is no group."""
    value = value.item() if hasattr(value, "item") else value
    return text_of(int(value) if isinstance(value, float) and value.is_integer() else value)


def _column(dataset: Any, given: str | None, usual: Sequence[str], kind: type) -> str:
    names = [given] if given else usual
    found = [name for name in names if name in dataset.features]
    typed = [name for name, feature in dataset.features.items() if isinstance(feature, kind)]
    if found:
        return found[0]
    if len(typed) == 1 and not given:
        return str(typed[0])
    raise DikiError(
        f"The dataset has the columns {list(dataset.features)}, and none called {names[0]!r}. "
        "Name the ones you mean with image_column= and label_column=."
    )


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "iloc")


def read_frame(frame: Any, reading: ReadOptions) -> dict[str, LabelledSet]:
    """Read a set for each value of the `split` column. Without that column, the one key is "".

    Columns are named as in a table. A cell holds an image, or a path from the working folder.
    """
    columns = [_cells(frame.iloc[:, at]) for at in range(len(frame.columns))]
    table = Table(
        "The DataFrame",
        [str(name) for name in frame.columns],
        list(zip(*columns, strict=True)),
        lambda row: f"Row {frame.index[row]} of the DataFrame",
    )
    listing = read_columns(table, headers_for(reading, pictures_first=True), reading)
    images = listing.images
    if reading.image_folder is not None:
        images = locate(list(map(str, images)), listing.splits, _SOURCE, Path(), reading)
    return {
        split: LabelledSet.of(
            _SOURCE,
            [images[row] for row in rows],
            [listing.labels[row] for row in rows],
            groups=[listing.groups[row] for row in rows],
            multi_label=reading.multi_label,
        )
        for split, rows in listing.rows_by_split().items()
    }


def _cells(column: Any) -> list[Any]:
    """List a column's cells: "" for a gap, and ints for the floats that gaps make of integers."""
    return [
        "" if gap else int(cell) if isinstance(cell, float) and cell.is_integer() else cell
        for cell, gap in zip(column.tolist(), column.isna().tolist(), strict=True)
    ]
