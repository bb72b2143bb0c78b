"""A pandas DataFrame as a labelled set. pandas itself is never imported."""

from typing import Any

from diki.data.labelled import LabelledSet
from diki.data.manifests import IMAGE_COLUMNS, TAG_COLUMNS, as_seen
from diki.data.tables import column_positions
from diki.data.tags import POINTER, columns_of_marks, labels_of, marked_tags
from diki.errors import DikiError, listed

_SOURCE = "the given DataFrame"
_PICTURES_FIRST = {"path": ["image", *IMAGE_COLUMNS["path"]]}


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "iloc")


def read_frame(frame: Any, multi_label: bool) -> dict[str, LabelledSet]:
    """The set for each value of the `split` column; without one, the only key is empty.

    Its columns are named as in a table. A cell holds an image, or a path from the working folder.
    """
    headers = [str(name) for name in frame.columns]
    known = (TAG_COLUMNS if multi_label else IMAGE_COLUMNS) | _PICTURES_FIRST
    positions = column_positions("The DataFrame", headers, known, 1 if multi_label else 2)
    if not positions:
        raise DikiError(
            f"The DataFrame has the columns {listed(headers)}. Call the one with the images 'path' "
            f"or 'image', and the one with their classes 'label'. {POINTER}"
        )
    places = [f"Row {index} of the DataFrame" for index in frame.index]
    columns = {name: _cells(frame.iloc[:, at]) for name, at in positions.items()}
    if multi_label:
        texts = {name: list(map(str, columns[name])) for name in columns.keys() - {"path"}}
        for name in columns_of_marks(texts):
            del columns[name], positions[name]
    for name in ("path", "split") if multi_label else ("path", "label", "split"):
        for place, cell in zip(places, columns.get(name, ()), strict=False):
            if isinstance(cell, str) and not cell:
                raise DikiError(f"{place} has no {name}. Fill it in or drop the row.")
    if "label" in columns:
        cells = zip(columns["label"], places, strict=True)
        labels = [labels_of(cell, place, multi_label=multi_label) for cell, place in cells]
    else:
        rest = (at for at in range(len(headers)) if at not in positions.values())
        marks = {headers[at]: list(map(str, _cells(frame.iloc[:, at]))) for at in rest}
        labels = marked_tags(_SOURCE, marks, places)
    blank = [""] * len(places)
    splits = [str(each).strip() for each in columns.get("split", blank)]
    sets = {}
    for split in dict.fromkeys(splits):
        rows = [row for row, each in enumerate(splits) if each == split]
        sets[split] = LabelledSet.of(
            _SOURCE,
            [columns["path"][row] for row in rows],
            [list(map(as_seen, labels[row])) for row in rows],
            groups=[as_seen(str(columns.get("group", blank)[row])) for row in rows],
            multi_label=multi_label,
        )
    return sets or {"": LabelledSet.of(_SOURCE, [], [])}


def _cells(column: Any) -> list[Any]:
    """A gap is empty text. pandas turns a column of whole numbers into floats once it has one."""
    return [
        "" if gap else int(cell) if isinstance(cell, float) and cell.is_integer() else cell
        for cell, gap in zip(column.tolist(), column.isna().tolist(), strict=True)
    ]
