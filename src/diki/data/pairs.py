"""Labelled sets that are already in Python: Hugging Face datasets and (image, label) pairs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from diki.data.images import ImageSource
from diki.data.labelled import LabelledSet, LazyImages
from diki.errors import DikiError, UsageError

_IMAGE_COLUMNS = ("image", "img", "path", "file_name")
_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "category")


def read_pairs(pairs: Iterable[Any]) -> LabelledSet:
    """A sequence is indexed again for each image, so a lazy one never sits in memory whole."""
    try:
        indexed = hasattr(pairs, "__getitem__") and hasattr(pairs, "__len__")
        rows: Any = pairs if indexed else list(pairs)
        labels = [_label_of(rows[row]) for row in range(len(rows))]
    except (TypeError, ValueError, KeyError) as error:
        raise UsageError(
            f"A {type(pairs).__name__} of this kind is no labelled set. Pass a folder, a table, "
            "a Hugging Face dataset, or a sequence of (image, label) pairs."
        ) from error
    if "" in labels:
        raise DikiError(f"Pair {labels.index('')} has no label. Filter such pairs out.")
    images = LazyImages(lambda row: rows[row][0], range(len(labels)))
    return LabelledSet.of("the given pairs", images, labels)


def is_dataset(data: Any) -> bool:
    return hasattr(data, "features") and hasattr(data, "cast_column")


def read_dataset(
    dataset: Any, *, image_column: str | None = None, label_column: str | None = None
) -> LabelledSet:
    """Images stay encoded until our own reader gets them. A `ClassLabel` gives the names."""
    from datasets import ClassLabel, Image

    image_column = _column(dataset, [image_column] if image_column else _IMAGE_COLUMNS, Image)
    label_column = _column(dataset, [label_column] if label_column else _LABEL_COLUMNS, ClassLabel)
    dataset = dataset.with_format(None)
    values = list(dataset[label_column])
    feature = dataset.features[label_column]
    named = isinstance(feature, ClassLabel)
    for row, value in enumerate(values):
        if value is None or (named and value < 0):
            raise DikiError(f"Row {row} of the dataset has no label. Filter such rows out.")
    labels = [feature.names[value] if named else str(value) for value in values]
    encoded = dataset.select_columns([image_column]).cast_column(image_column, Image(decode=False))

    def fetch(row: int) -> ImageSource:
        image = encoded[row][image_column] or {}
        return image.get("bytes") or image.get("path") or b""

    return LabelledSet.of("the given dataset", LazyImages(fetch, range(len(labels))), labels)


def _label_of(pair: Any) -> str:
    _, label = pair
    if isinstance(pair, str | dict):
        raise TypeError
    if label is None or (isinstance(label, float) and math.isnan(label)):
        return ""
    return str(label.item() if hasattr(label, "item") else label)


def _column(dataset: Any, names: Sequence[str], kind: type) -> str:
    found = [name for name in names if name in dataset.features]
    typed = [name for name, feature in dataset.features.items() if isinstance(feature, kind)]
    if found:
        return found[0]
    if len(typed) == 1 and len(names) > 1:
        return str(typed[0])
    raise DikiError(
        f"The dataset has the columns {list(dataset.features)}, and none called {names[0]!r}. "
        "Rename the one you mean."
    )
