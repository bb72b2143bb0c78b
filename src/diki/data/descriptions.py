"""Read descriptions: texts that replace the names of classes in their prompts."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from diki.data.columns import LABEL_HEADERS
from diki.data.formats import read_table
from diki.data.formats.records import parsed_json
from diki.data.labelled import LabelledSet
from diki.data.labels import label_key, number_key
from diki.data.tables import Table, as_seen
from diki.errors import DikiError, listed

Descriptions = Mapping[str, str] | str | os.PathLike[str]

logger = logging.getLogger("diki")
_HEADERS = {
    "label": [*LABEL_HEADERS, "folder", "id", "name"],
    "description": ["description", "prompt", "text", "name"],
}


def describe(data: LabelledSet, descriptions: Descriptions) -> LabelledSet:
    """Give a set descriptions, from a mapping or a file, to replace class names in prompts."""
    keys = {number_key(name): label_key(name) for name in data.classes}
    keys |= {label_key(name): label_key(name) for name in data.classes}
    table = _table(descriptions, {*keys})
    at = {"label": 0, "description": 1} if table.format == "list" else table.positions(_HEADERS)
    if len(at) < 2 or (table.format == "list" and len(table.header) != 2):
        remedy = "Give it one called 'label' and one called 'description'."
        raise DikiError(table.lacking([name for name in _HEADERS if name not in at], remedy))
    # A program may give an empty text, for a class that is to have no prompt.
    read = table.column if isinstance(descriptions, Mapping) else lambda i: table.filled(i, "text")
    rows = zip(
        map(as_seen, table.filled(at["label"], "label")), read(at["description"]), strict=True
    )
    by_key: dict[str, str] = {}
    for row, (label, text) in enumerate(rows):
        if not isinstance(text, str):
            raise DikiError(f"{table.place(row)}: {label!r} is described by {text!r}. Give a text.")
        key = keys.get(label_key(label)) or keys.get(number_key(label), label_key(label))
        if by_key.setdefault(key, as_seen(text)) != as_seen(text):
            raise DikiError(f"{table.place(row)}: {label!r} is described twice. Keep one.")
    missing = [name for name in data.classes if label_key(name) not in by_key]
    if len(missing) == len(data.classes):
        raise DikiError(
            f"No class of {data.source}, such as {data.classes[0]!r}, is described in "
            f"{table.name}. Use the same labels in both."
        )
    if missing and by_key.keys() - keys:  # together, they suggest a slip of spelling
        logger.warning("%s has unknown labels, and leaves out %s.", table.name, listed(missing))
    return replace(data, descriptions={key: by_key[key] for key in by_key.keys() & keys})


def _table(given: Descriptions, known: set[str]) -> Table:
    if isinstance(given, Mapping):
        name, pairs = "the given dict", tuple(given.items())
    else:
        name, file = str(given), Path(given)
        # As pairs, an object keeps a key that it has twice.
        pairs = parsed_json(file, tuple) if file.suffix.lower() == ".json" else ()
        if not pairs or not isinstance(pairs, tuple):
            return read_table(file, _HEADERS, lambda cell: label_key(cell) in known)
    return Table(name, [*_HEADERS], pairs, lambda row: f"{name}, entry {row + 1}")
