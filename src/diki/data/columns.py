"""Read each image's path, labels, group and split from the columns of a table or a DataFrame."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from diki.data.formats import has_image_suffix
from diki.data.labelled import ReadOptions
from diki.data.labels import MULTI_LABEL_HINT
from diki.data.tables import Columns, Table, UnfitTableError, as_seen
from diki.data.tags import are_marks, labels_of, marked_tags
from diki.errors import DikiError, listed

LABEL_HEADERS = ["label", "class", "class_name", "category", "label_name", "labels", "target"]
_PATHS = ["path", "file_path", "image_path", "file_name", "file", "image", "image_file", "img"]
_IDS = ["image_name", "image_id", "image_url", "file_paths", "fname", "id_code", "id"]
_OPTIONS = {"path": "--image-column", "label": "--label-column", "group": "--group-column"}


class Listing(NamedTuple):
    """The contents of a table. Each list has one value for each row."""

    images: list[Any]
    labels: list[list[str]]
    groups: list[str]
    splits: list[str]  # empty, if the table has none

    def rows_by_split(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, split in enumerate(self.splits):
            rows[split].append(row)
        return rows or {"": []}


def headers_for(reading: ReadOptions, *, pictures_first: bool = False) -> Columns:
    """List the headers that may name each column, the likeliest first."""
    tags = ["labels", "tags"] if reading.multi_label else []
    known = {
        "path": [*["image"] * pictures_first, *_PATHS, *_IDS],
        "label": [*tags, *LABEL_HEADERS, "tags", "tag", "choice"],
        "split": ["split"],
        "group": ["group", "group_id"],
    }
    named = _named(reading)
    others = {name: [h for h in its if h not in named.values()] for name, its in known.items()}
    return others | {name: [header] for name, header in named.items()}


def read_columns(table: Table, headers: Columns, reading: ReadOptions) -> Listing:
    at = _positions(table, headers, reading)
    if absent := [name for name in _named(reading) if name not in at]:
        header, option = _named(reading)[absent[0]], _OPTIONS[absent[0]]
        message = table.lacking([repr(header)], f"Give {option} one of them.")
        raise UnfitTableError(message, lists_images="path" in at)
    if "path" not in at:
        raise _missing_columns_error(table, ["path"] if "label" in at else ["path", "label"])
    if _has_column_for_each_label(table, at, reading):
        for name in at.keys() - {"path", *_named(reading)}:
            if are_marks(_texts(table, at[name])):  # a class or tag that happens to have that name
                del at[name]
    images = table.filled(at["path"], "path")
    labels = _labels(table, at["label"], reading) if "label" in at else _marks(table, at, reading)
    groups, splits = (
        _texts(table, at[name]) if name in at else [""] * len(images) for name in ("group", "split")
    )
    if any(splits) and "" in splits:
        place = table.place(splits.index(""))
        raise DikiError(f"{place}: the split is missing. Give train, val or test.")
    return Listing(images, labels, groups, splits)


def without_unlabelled(table: Table, headers: Columns, reading: ReadOptions) -> Table:
    """Drop the skipped images from a Label Studio export, since no one can fill those rows in."""
    at = table.positions(headers)
    if (
        reading.multi_label
        or "label" not in at
        or not {"annotation_id", "choice"} & {*table.header}
    ):
        return table
    kept = [row for row, label in enumerate(_texts(table, at["label"])) if label]
    if len(kept) in (0, len(table.rows)):
        return table
    reading.warn(
        f"{len(table.rows) - len(kept)} rows of {table.name} have no label, and are left out."
    )
    rows = [table.rows[row] for row in kept]
    return replace(table, rows=rows, place=lambda row: table.place(kept[row]))


def _positions(table: Table, headers: Columns, reading: ReadOptions) -> dict[str, int]:
    """Find each column. One of file names beats an id column, which may just number the rows."""
    at = table.positions(headers)
    if reading.image_column or table.positions({"path": _PATHS}) or not table.rows:
        return at
    others = set(range(len(table.header))) - {at[name] for name in at if name != "path"}
    first = table.rows[0]
    files = [i for i in others if isinstance(first[i], str) and has_image_suffix(first[i])]
    if not files or at.get("path") in files:
        return at
    at.pop("path", None)
    return at | {"path": files[0]} if len(files) == 1 else at


def _has_column_for_each_label(table: Table, at: dict[str, int], reading: ReadOptions) -> bool:
    if reading.multi_label:
        return "label" not in at or are_marks(_texts(table, at["label"]))
    others = [i for i, name in enumerate(table.header) if name and i != at["path"]]
    if (
        reading.label_column
        or len(others) < 2
        or not all(are_marks(_texts(table, i)) for i in others)
    ):
        return False
    marked, _ = marked_tags({str(i): _texts(table, i) for i in others}, table.place)
    return all(len(its) == 1 for its in marked)


def _named(reading: ReadOptions) -> dict[str, str]:
    given = (reading.image_column, reading.label_column, reading.group_column)
    return {name: header for name, header in zip(_OPTIONS, given, strict=True) if header}


def _texts(table: Table, at: int) -> list[str]:
    return list(map(as_seen, table.column(at)))


def _labels(table: Table, at: int, reading: ReadOptions) -> list[list[str]]:
    multi_label = reading.multi_label
    if not multi_label and table.rows and not any(_texts(table, at)):
        raise UnfitTableError(
            f"{table.name} has no label in its column {table.header[at]!r}. Fill it in, or name "
            "another with --label-column.",
            lists_images=True,
        )
    cells = table.column(at) if multi_label else table.filled(at, "label")
    labels = []
    for row, cell in enumerate(cells):
        seen = as_seen(cell) if isinstance(cell, str) else cell
        labels.append([*map(as_seen, labels_of(seen, table.place(row), multi_label=multi_label))])
        if not labels[-1] and not multi_label:
            raise DikiError(f"{table.place(row)}: the label is missing. Fill it in.")
    return labels


def _marks(table: Table, at: dict[str, int], reading: ReadOptions) -> list[list[str]]:
    """Read the labels from a table that has a column of 0 and 1 for each tag or class."""
    others = {
        name: _texts(table, position)
        for position, name in enumerate(table.header)
        if name and position not in at.values()
    }
    kept = [cells for cells in others.values() if are_marks(cells) or all(cells)]  # skips notes
    if not reading.multi_label and not (len(kept) > 1 and all(map(are_marks, kept))):
        raise _missing_columns_error(table, ["label"])
    labels, unread = marked_tags(others, table.place)
    if len(unread) == len(others):
        remedy = (
            "It has no tags in its columns. Name the one that holds them, joined by semicolons, "
            "with --label-column, or give it a column of 0 and 1 for each tag."
        )
        raise UnfitTableError(table.lacking(["label"], remedy), lists_images=True)
    if unread:
        reading.warn(f"These columns of {table.name} are not read as labels: {listed(unread)}.")
    for row, its in enumerate(labels):
        if len(its) != 1 and not reading.multi_label:
            raise UnfitTableError(
                f"{table.place(row)} is marked in {len(its)} of the columns {listed([*others])}. "
                "Mark one class in each row, or pick a column with --label-column. "
                f"{MULTI_LABEL_HINT}",
                lists_images=True,
            )
    return labels


def _missing_columns_error(table: Table, missing: list[str]) -> UnfitTableError:
    options = " and ".join(_OPTIONS[name] for name in missing)
    remedy = f"Say which is meant with {options}, or call it {' and '.join(map(repr, missing))}."
    if sum(are_marks(_texts(table, at)) for at in range(len(table.header))) > 1:
        remedy += f" If columns of 0 and 1 are the classes, delete the others. {MULTI_LABEL_HINT}"
    return UnfitTableError(table.lacking(missing, remedy), lists_images="path" not in missing)
