"""Datasets whose published lists fix all three splits."""

import json
from pathlib import Path

from diki.bench.datasets.catalogue import SPLIT_FILES
from diki.bench.datasets.splits import Splits, numbered
from diki.errors import DikiError

_PARTS = ("train", "val", "test")


def read_split_file(file: Path, images: Path) -> Splits:
    """CoOp's JSON: for each part, rows of [path, label, class name]."""
    content = file.read_bytes()
    try:
        parts = json.loads(content)
    except ValueError as error:
        is_page = content.lstrip().startswith(b"<")
        cause = "it is an HTML page, as a refused download leaves" if is_page else error
        raise DikiError(f"{file} is not JSON ({cause}). Get it again: {SPLIT_FILES}") from error
    names = {label: name for part in _PARTS for _, label, name in parts[part]}
    classes = [names[label] for label in range(len(names))]
    train, val, test = (
        numbered(str(file), ((images / path, label) for path, label, _ in parts[part]), classes)
        for part in _PARTS
    )
    return Splits(train, val, test)


def read_aircraft(folder: Path, seed: int) -> Splits:
    classes = lines(folder / "variants.txt")
    parts = []
    for part in _PARTS:
        file = folder / f"images_variant_{part}.txt"
        rows = (line.split(" ", 1) for line in lines(file))
        pairs = ((folder / "images" / f"{id_}.jpg", classes.index(name)) for id_, name in rows)
        parts.append(numbered(str(file), pairs, classes))
    return Splits(parts[0], parts[1], parts[2])


def lines(file: Path) -> list[str]:
    return [line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
