"""Labelled sets listed in a table, and tables that describe classes."""

import json
import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from diki.data.labelled import LabelledSet
from diki.data.labels import label_key
from diki.data.tables import Row, read_table, read_text
from diki.data.tags import POINTER, columns_of_marks, labels_of, marked_tags
from diki.errors import DikiError, listed

Descriptions = Mapping[str, str] | str | os.PathLike[str]

logger = logging.getLogger("diki")
_LABEL = ["label", "class", "classname", "category", "labelname", "labels", "target"]
IMAGE_COLUMNS = {
    "path": ["path", "filepath", "imagepath", "filename", "file", "image", "imagefile", "img"],
    "label": [*_LABEL, "tags", "tag"],
    "split": ["split"],
    "group": ["group", "groupid"],
}
TAG_COLUMNS = IMAGE_COLUMNS | {"label": ["labels", "tags", *IMAGE_COLUMNS["label"]]}
_DESCRIPTION_COLUMNS = {
    "label": [*_LABEL, "folder", "id", "name"],
    "description": ["description", "prompt", "text", "name"],
}


def read_manifest(file: Path, multi_label: bool) -> dict[str, LabelledSet]:
    """The set for each value of the `split` column; without one, the only key is empty."""
    rows = _read_rows(file, multi_label)
    labels = dict(zip((row.line for row in rows), _labels(file, rows, multi_label), strict=True))
    by_split = defaultdict(list)
    for row in rows:
        by_split[row.cells.get("split", "")].append(row)
    if len(by_split) > 1 and "" in by_split:
        line = by_split[""][0].line
        raise DikiError(f"{file}, line {line}: the split is missing. Give train, val or test.")
    return {split: _labelled(file, rows, labels, multi_label) for split, rows in by_split.items()}


def describe(data: LabelledSet, descriptions: Descriptions) -> LabelledSet:
    """The set with descriptions, from a mapping or a file, to stand for class names in prompts."""
    known = {label_key(name) for name in data.classes}
    source = "The descriptions"
    if not isinstance(descriptions, Mapping):
        source = f"The descriptions in {descriptions}"
        descriptions = _read_descriptions(Path(descriptions), known)
    by_key = {label_key(str(label)): str(text) for label, text in descriptions.items()}
    if not known & by_key.keys():
        raise DikiError(
            f"{source} name no class of {data.source}, such as {data.classes[0]!r}. "
            "Use the same labels in both."
        )
    missing = [name for name in data.classes if label_key(name) not in by_key]
    if missing and by_key.keys() - known:  # together, they suggest a slip of spelling
        logger.warning("%s name unknown labels, and leave out %s.", source, listed(missing))
    return replace(data, descriptions={key: by_key[key] for key in known & by_key.keys()})


def _read_descriptions(file: Path, known: set[str]) -> dict[str, str]:
    if file.suffix.lower() == ".json":
        try:
            return dict(json.loads(read_text(file)).items())
        except (ValueError, AttributeError) as error:
            raise DikiError(f'{file} must hold one object: {{"label": "description"}}.') from error
    rows = read_table(
        file, _DESCRIPTION_COLUMNS, is_first_row=lambda cells: label_key(cells[0]) in known
    )
    descriptions: dict[str, str] = {}
    for line, cells, _ in rows:
        label, text = as_seen(cells["label"]), as_seen(cells["description"])
        if descriptions.setdefault(label_key(label), text) != text:
            raise DikiError(f"{file}, line {line}: {label!r} is described twice. Keep one row.")
    return descriptions


def _read_rows(file: Path, multi_label: bool) -> list[Row]:
    read = partial(read_table, file, is_first_row=lambda cells: _locate(file, cells[0]).is_file())
    if not multi_label:
        return read(IMAGE_COLUMNS, hint=POINTER)
    rows = read(TAG_COLUMNS, needed=1)
    names = {name for row in rows for name in row.cells}
    if tags := columns_of_marks(
        {name: [row.cells.get(name, "") for row in rows] for name in names}
    ):
        return read({name: its for name, its in TAG_COLUMNS.items() if name not in tags}, needed=1)
    return rows


def _labels(file: Path, rows: list[Row], multi_label: bool) -> list[list[str]]:
    """From the label column, or else from a column for each tag."""
    places = [f"{file}, line {row.line}," for row in rows]
    if rows and not any("label" in row.cells for row in rows):
        names = dict.fromkeys(name for row in rows for name in row.others)
        marks = {name: [as_seen(row.others.get(name, "")) for row in rows] for name in names}
        return marked_tags(str(file), marks, places)
    cells = (as_seen(row.cells.get("label", "")) for row in rows)
    return [labels_of(*each, multi_label=multi_label) for each in zip(cells, places, strict=True)]


def _labelled(
    file: Path, rows: list[Row], by_line: Mapping[int, list[str]], multi_label: bool
) -> LabelledSet:
    labels: dict[Path, list[str]] = defaultdict(list)
    groups: dict[Path, str] = {}
    for line, cells, _ in rows:
        path = _locate(file, cells["path"])
        its = labels[path]
        its += map(as_seen, by_line[line])
        if not multi_label and label_key(its[0]) != label_key(its[-1]):
            raise DikiError(
                f"{file}, line {line}: {cells['path']} is labelled both {its[0]!r} and "
                f"{its[-1]!r}. Keep one row. {POINTER}"
            )
        groups[path] = groups.get(path) or as_seen(cells.get("group", ""))
    paths = list(labels)
    listed = LabelledSet.of(
        str(file), paths, [*labels.values()], groups=[*groups.values()], multi_label=multi_label
    )
    # Sorting the sheet must not change what is learned from it.
    return listed.take(sorted(range(len(paths)), key=lambda row: (listed.labels[row], paths[row])))


def as_seen(cell: str) -> str:
    """No-break, doubled and padding spaces are not seen in a sheet, so they must not count."""
    return " ".join(cell.replace("\0", " ").split())


def _locate(file: Path, written: str) -> Path:
    """A path relative to the table, in the Unicode form that the disk uses for it."""
    written = written.replace("\\", "/")
    for spelling in (written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD"))):
        if os.path.exists(file.parent / spelling):  # noqa: PTH110 (false for impossible names too)
            return file.parent / spelling
    return file.parent / written
