"""Read descriptions: texts that replace the names of classes in their prompts."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from diki.data.columns import LABEL_HEADERS
from diki.data.json_tables import read_json_lines
from diki.data.labelled import LabelledSet
from diki.data.labels import label_key
from diki.data.tables import as_seen, read_delimited, read_text
from diki.errors import DikiError, listed

Descriptions = Mapping[str, str] | str | os.PathLike[str]

logger = logging.getLogger("diki")
_COLUMNS = {
    "label": [*LABEL_HEADERS, "folder", "id", "name"],
    "description": ["description", "prompt", "text", "name"],
}


def describe(data: LabelledSet, descriptions: Descriptions) -> LabelledSet:
    """Give a set descriptions, from a mapping or a file, to replace class names in prompts."""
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
    if file.suffix.lower() == ".jsonl":
        table = read_json_lines(file)
    else:
        table = read_delimited(file, _COLUMNS, lambda cells: label_key(cells[0]) in known)
    at = table.positions(_COLUMNS)
    if missing := [name for name in _COLUMNS if name not in at]:
        remedy = "Give it one called 'label' and one called 'description'."
        raise DikiError(table.lacking(missing, remedy))
    labels, texts = (map(as_seen, table.filled(at[name], name)) for name in _COLUMNS)
    descriptions: dict[str, str] = {}
    for row, (label, text) in enumerate(zip(labels, texts, strict=True)):
        if descriptions.setdefault(label_key(label), text) != text:
            raise DikiError(f"{table.place(row)}: {label!r} is described twice. Keep one row.")
    return descriptions
