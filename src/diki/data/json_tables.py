"""Read JSON as a table: lines or a list of records, or an export of Label Studio or FiftyOne."""

import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from diki.data.labelled import ReadOptions
from diki.data.tables import Table, UnfitTableError, read_text
from diki.errors import DikiError, listed

Record = dict[str, Any]


def read_json_lines(file: Path) -> Table:
    lines, records = [], []
    for line, content in enumerate(io.StringIO(read_text(file), newline=None), 1):
        if content.strip():
            try:
                records.append(dict(json.loads(content).items()))
            except (ValueError, AttributeError, RecursionError) as error:
                raise DikiError(f"{file}, line {line}: not a JSON object. Correct it.") from error
            lines.append(line)
    return _table(file, records, lambda row: f"{file}, line {lines[row]}")


def read_json(file: Path, reading: ReadOptions) -> Table:
    try:
        content = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise UnfitTableError(f"{file} is not valid JSON ({error}). Export it again.") from error
    try:
        if isinstance(content, dict):
            return _exported(file, _fiftyone_records(file, content), reading)
        if content and all({"data", "annotations"} <= each.keys() for each in content):
            return _exported(file, _label_studio_records(content), reading)
        return _table(file, [dict(each.items()) for each in content], _entry(file))
    except (LookupError, TypeError, AttributeError) as error:
        raise UnfitTableError(
            f"{file} is in no JSON form that diki reads: a list of records, Label Studio's "
            "choices or FiftyOne's classifications. Export a CSV file of path and label."
        ) from error


def _fiftyone_records(file: Path, content: Record) -> list[Record]:
    """Read FiftyOne's labels: each a class, its number, an object with a `label`, or a list."""
    classes = content.get("classes") or []
    by_number = {str(number): name for number, name in enumerate(classes)}

    def named(target: Any) -> Any:
        if isinstance(target, list):
            return [name for name in map(named, target) if name is not None] or None
        if isinstance(target, dict):
            return None if "bounding_box" in target else named(target["label"])
        if target is None or not classes or (isinstance(target, str) and target in classes):
            return target
        if (number := str(target).removesuffix(".0")) not in by_number:
            raise DikiError(
                f"{file} has the label {target!r}, which is not among its classes. Add it."
            )
        return by_number[number]

    return [{"image": name, "label": named(target)} for name, target in content["labels"].items()]


def _label_studio_records(tasks: list[Record]) -> list[Record]:
    """Make a record for each Label Studio annotation of choices. Model predictions are ignored."""
    records = []
    for task in tasks:
        answers = [each["result"] for each in task["annotations"] if not each.get("was_cancelled")]
        for results in answers or [[]]:
            choices = [each for each in results if each["type"] == "choices"]
            if len(choices) == 1:  # or else each question is a column, for the user to pick
                records.append(task["data"] | {"label": choices[0]["value"]["choices"]})
            else:
                chosen = {each["from_name"]: each["value"]["choices"] for each in choices}
                records.append(task["data"] | (chosen or {"label": None}))
    return records


def _exported(file: Path, records: list[Record], reading: ReadOptions) -> Table:
    """Make a table of a labelling tool's export, without the images that have no label yet."""
    waiting = [each for each in records if each.get("label", "") is None]
    if len(waiting) == len(records):
        raise UnfitTableError(
            f"{file} gives no image a class. Boxes and outlines are not read, so export "
            "classifications, or a CSV file of path and label."
        )
    if waiting:
        names = listed([str(each.get("image", "?")) for each in waiting], 3)
        reading.warn(f"{len(waiting)} images of {file} have no label, and are left out: {names}.")
    return _table(
        file, [each for each in records if each.get("label", "") is not None], _entry(file)
    )


def _entry(file: Path) -> Callable[[int], str]:
    return lambda row: f"{file}, entry {row + 1}"


def _table(file: Path, records: Sequence[Record], place: Callable[[int], str]) -> Table:
    header = list(dict.fromkeys(key for each in records for key in each if each[key] is not None))
    rows = [[_cell(record.get(key)) for key in header] for record in records]
    return Table(str(file), header, rows, place)


def _cell(value: Any) -> str:
    """Write a JSON value as a CSV export would."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0] if not any(sign in value[0] for sign in ";|,") else value
    if isinstance(value, list):
        return json.dumps([each if isinstance(each, dict | None) else str(each) for each in value])
    return json.dumps(value) if isinstance(value, dict) else "" if value is None else str(value)
