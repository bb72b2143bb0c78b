"""Labelled sets listed in a table, and tables that describe classes."""

import json
import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from diki.data.labelled import LabelledSet
from diki.data.labels import label_key
from diki.data.tables import Row, read_table, read_text
from diki.errors import DikiError, listed

Descriptions = Mapping[str, str] | str | os.PathLike[str]

logger = logging.getLogger("diki")
_LABEL = ["label", "class", "classname", "category", "labelname", "labels", "target"]
IMAGE_COLUMNS = {
    "path": ["path", "filepath", "imagepath", "filename", "file", "image", "imagefile", "img"],
    "label": _LABEL,
    "split": ["split"],
}
_DESCRIPTION_COLUMNS = {
    "label": [*_LABEL, "folder", "id", "name"],
    "description": ["description", "prompt", "text", "name"],
}


def read_manifest(file: Path) -> dict[str, LabelledSet]:
    """The set for each value of the `split` column; without one, the only key is empty."""
    rows = read_table(
        file, IMAGE_COLUMNS, is_first_row=lambda cells: _locate(file, cells[0]).is_file()
    )
    by_split = defaultdict(list)
    for row in rows:
        by_split[row.cells.get("split", "")].append(row)
    if len(by_split) > 1 and "" in by_split:
        line = by_split[""][0].line
        raise DikiError(f"{file}, line {line}: the split is missing. Give train, val or test.")
    return {split: _labelled(file, rows) for split, rows in by_split.items()}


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
    for line, cells in rows:
        label, text = as_seen(cells["label"]), as_seen(cells["description"])
        if descriptions.setdefault(label_key(label), text) != text:
            raise DikiError(f"{file}, line {line}: {label!r} is described twice. Keep one row.")
    return descriptions


def _labelled(file: Path, rows: list[Row]) -> LabelledSet:
    labels: dict[Path, str] = {}
    for line, cells in rows:
        label = as_seen(cells["label"])
        first = labels.setdefault(_locate(file, cells["path"]), label)
        if label_key(first) != label_key(label):
            raise DikiError(
                f"{file}, line {line}: {cells['path']} is labelled both {first!r} and "
                f"{label!r}. Keep one row."
            )
    listed = LabelledSet.of(str(file), list(labels), list(labels.values()))
    paths = list(labels)
    # Sorting the sheet must not change what is learned from it.
    return listed.take(sorted(range(len(paths)), key=lambda row: (listed.targets[row], paths[row])))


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
