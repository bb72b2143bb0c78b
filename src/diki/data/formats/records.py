"""Label files in JSON and Parquet: plain records, and the exports of labelling tools.

Each reader of JSON gives a record for each row, and fails on content in another format.
"""

import io
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from diki.data.partitions import UNASSIGNED
from diki.data.tables import WAITING, Record, Table, check_size, read_bytes, read_text
from diki.errors import DikiError

Records = list[Record]
JSON_LINES = (".jsonl", ".ndjson", ".manifest")


def read_json(file: Path) -> Table:
    content = parsed_json(file)
    for format, reader in JSON_READERS.items():
        try:
            if records := reader(content):
                return Table.of(str(file), records, format)
        except ValueError as error:
            raise DikiError(f"{file} {error}.") from error
        except (LookupError, TypeError, AttributeError):
            continue  # the content is not the reader's own
    return Table.of(str(file), [])


def parsed_json(file: Path, pairs: Callable[[Any], Any] = dict) -> Any:
    """Parse JSON, or JSON lines as a list. `pairs` makes each object from its items."""
    text, decoder = read_text(file), json.JSONDecoder(object_pairs_hook=pairs)
    lines = file.suffix.lower() in JSON_LINES
    values = []
    for number, part in enumerate(io.StringIO(text, newline=None) if lines else [text], 1):
        try:
            values += [decoder.decode(part)] if part.strip() or not lines else []
        except (ValueError, RecursionError) as error:
            place = f"{file}, line {number}" if lines else file
            raise DikiError(f"{place} is not valid JSON ({error}). Export it again.") from error
    return values if lines else values[0]


def read_parquet(file: Path) -> Table:
    """Read Parquet. Hugging Face's has the images' bytes, and the classes' names in its schema."""
    from pyarrow import ArrowException, BufferReader, parquet

    try:
        source = parquet.ParquetFile(BufferReader(read_bytes(file)))
        groups = map(source.metadata.row_group, range(source.num_row_groups))
        check_size(file, sum(group.total_byte_size for group in groups))
        records = source.read().to_pylist()
        info = json.loads((source.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    except (ArrowException, OSError, ValueError) as error:
        raise DikiError(f"{file} is not valid Parquet ({error}). Export it again.") from error
    for key, feature in info.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        for record in records if key in source.schema_arrow.names else ():
            if feature.get("_type") == "Image" and record[key]:
                record[key] = record[key]["bytes"] or record[key]["path"]
            record[key] = class_names(record[key], feature.get("names"))
    table = Table.of(str(file), records)
    return replace(table, header=[key if "__index" not in key else "" for key in table.header])


def class_names(value: Any, names: list[str] | None) -> Any:
    """Name Hugging Face's numbered classes, among which -1 is no label."""
    if isinstance(value, list):
        return [class_names(each, names) for each in value]
    if names is None or not isinstance(value, int):
        return value
    return names[value] if 0 <= value < len(names) else WAITING


def _coco(content: Any) -> Records:
    """COCO with a category for each whole image, as camera traps and iNaturalist have it."""
    names = {str(each["id"]): each["name"] for each in content["categories"]}
    annotations, labels = content.get("annotations", ()), defaultdict(list)
    _no_boxes(annotations and all(it.get("bbox") or it.get("segmentation") for it in annotations))
    bursts = {str(it["image_id"]): {"seq_id": it["seq_id"]} for it in annotations if "seq_id" in it}
    for each in annotations:
        labels[str(each["image_id"])].append(_class(names, each["category_id"]))
    return [
        bursts.get(key, {})
        | image
        | {"path": image["file_name"], "label": [*dict.fromkeys(labels[key])] or WAITING}
        for key, image in ((str(image["id"]), image) for image in content["images"])
    ]


def _edge_impulse(content: Any) -> Records:
    records: Records = []
    for each in content["files"]:
        _no_boxes(each.get("boundingBoxes"))
        label = each["label"].get("label") or WAITING
        split = each.get("category", "").replace("split", "")  # left for the Studio to choose
        own = {"path": each["path"], "label": label, "split": split or UNASSIGNED}
        records.append((each.get("metadata") or {}) | own)
    return records


def _fiftyone(content: Any) -> Records:
    """FiftyOne's labels are each a class, its number, an object with a `label`, or a list."""
    classes = content.get("classes") or []
    names = {str(number): name for number, name in enumerate(classes)}

    def named(target: Any) -> Any:
        if isinstance(target, list):
            return [named(each) for each in target if each is not None] or WAITING
        if isinstance(target, dict):
            _no_boxes("bounding_box" in target)
            return named(target["label"])
        if target is None or not classes or (isinstance(target, str) and target in classes):
            return WAITING if target is None else target
        return _class(names, target)

    return [{"image": name, "label": named(target)} for name, target in content["labels"].items()]


def _label_studio(tasks: Any) -> Records:
    """Label Studio has a record for each annotation of choices. Its predictions are no labels."""
    records = []
    for task in tasks:
        answers = [each["result"] for each in task["annotations"] if not each.get("was_cancelled")]
        for results in answers or [[]]:
            choices = [each for each in results if each["type"] == "choices"]
            _no_boxes(results and not choices)
            # Of several questions each is a column, for the user to pick.
            keys = ["label"] if len(choices) == 1 else [each["from_name"] for each in choices]
            chosen = {
                key: each["value"]["choices"] for key, each in zip(keys, choices, strict=True)
            }
            records.append(task["data"] | chosen)
    return records


def _vertex(content: Any) -> Records:
    records: Records = []
    for each in content:
        _no_boxes(each.get("boundingBoxAnnotations"))
        found = each.get("classificationAnnotations") or [each.get("classificationAnnotation")]
        label = [it["displayName"] for it in found if it] or WAITING
        use = each.get("dataItemResourceLabels", {}).get("aiplatform.googleapis.com/ml_use")
        records.append({"path": each["imageGcsUri"], "label": label, "split": use or UNASSIGNED})
    return records


def _records(content: Any) -> Records:
    if isinstance(content, dict):  # the records may lie under one key, beside a title
        lists = [it for it in content.values() if isinstance(it, list)]
        content = lists[0] if len(lists) == 1 else None
    return [dict(each.items()) for each in content]


def _rows(content: Any) -> Records:
    """Rows with no header are a list, or an object with images, classes or splits for keys."""
    rows = [
        [*key, *(each if isinstance(each, list) else [each])]
        for *key, value in (content.items() if isinstance(content, dict) else [[content]])
        for each in (value if isinstance(value, list) else [value])
    ]
    return [{str(at): cell for at, cell in enumerate(row, 1)} for row in rows]


def _class(names: dict[str, str], number: Any) -> str:
    if name := names.get(str(number)) or names.get(str(number).removesuffix(".0")):
        return name
    raise ValueError(f"has the label {number!r}, which is not among its classes. Add it")


def _no_boxes(boxes: Any) -> None:
    if boxes:
        raise ValueError(
            "marks parts of images. Boxes and outlines are not read, so export classifications, "
            "or a CSV file of path and label"
        )


JSON_READERS: dict[str, Callable[[Any], Records]] = {
    "coco": _coco,
    "edge-impulse": _edge_impulse,
    "fiftyone": _fiftyone,
    "label-studio": _label_studio,
    "vertex": _vertex,
    "table": _records,
    "list": _rows,
}
