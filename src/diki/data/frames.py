"""A pandas DataFrame as a labelled set. pandas itself is never imported."""

from typing import Any

from diki.data.labelled import LabelledSet
from diki.data.manifests import IMAGE_COLUMNS, as_seen
from diki.data.tables import column_positions
from diki.errors import DikiError, listed

_SOURCE = "the given DataFrame"
_COLUMNS = IMAGE_COLUMNS | {"path": ["image", *IMAGE_COLUMNS["path"]]}  # pictures before names


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "iloc")


def read_frame(frame: Any) -> dict[str, LabelledSet]:
    """The set for each value of the `split` column; without one, the only key is empty.

    Its columns are named as in a table. A cell holds an image, or a path from the working folder.
    """
    headers = [str(name) for name in frame.columns]
    positions = column_positions("The DataFrame", headers, _COLUMNS)
    if not positions:
        raise DikiError(
            f"The DataFrame has the columns {listed(headers)}. Call the one with the images 'path' "
            "or 'image', and the one with their classes 'label'."
        )
    columns = {name: frame.iloc[:, at] for name, at in positions.items()}
    for name, column in columns.items():
        if len(missing := column.index[column.isna()]):
            raise DikiError(
                f"Row {missing[0]} of the DataFrame has no {name}. Fill it in or drop the row."
            )
    images, labels = columns["path"].tolist(), [_label(each) for each in columns["label"].tolist()]
    splits = [str(each).strip() for each in columns.get("split", [""] * len(images))]
    sets = {}
    for split in dict.fromkeys(splits):
        rows = [row for row, each in enumerate(splits) if each == split]
        sets[split] = LabelledSet.of(_SOURCE, [images[r] for r in rows], [labels[r] for r in rows])
    return sets or {"": LabelledSet.of(_SOURCE, [], [])}


def _label(value: Any) -> str:
    """pandas turns a column of whole numbers into floats once it has held a gap."""
    if isinstance(value, list | tuple | set | dict) or getattr(value, "ndim", 0) > 0:
        raise DikiError(f"The DataFrame has the label {value!r}. Give each image one class.")
    whole = isinstance(value, float) and value.is_integer()
    return as_seen(str(int(value) if whole else value))
