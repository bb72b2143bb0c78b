"""The hidden file in which `predict --sort-into` says what each of its folders stands for.

A label such as `a/b` cannot name a folder, and the folder `unknown` is no class. A line is
`[folder, labels]` in JSON, with null for a folder whose images have no label yet.
"""

import json
from pathlib import Path

from diki.errors import DikiError

INDEX = ".diki-sorted.jsonl"
Index = dict[str, list[str] | None]


def read_index(root: Path) -> Index:
    file = root / INDEX
    try:
        lines = file.read_bytes().splitlines() if file.exists() else []
        entries = dict(map(json.loads, lines))
        return {name: labels and list(labels) for name, labels in entries.items()}
    except (OSError, ValueError, TypeError) as error:
        raise DikiError(
            f"Cannot read {file} ({error}). Delete it, and each folder beside it is a class."
        ) from error


def add_to_index(root: Path, folder: str, labels: list[str] | None) -> None:
    with (root / INDEX).open("a", encoding="ascii") as file:
        print(json.dumps([folder, labels]), file=file)
