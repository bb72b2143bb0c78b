"""The hidden file in which `predict --sort-into` says what each of its folders stands for.

A label such as `a/b` cannot name a folder, and the folder `unknown` is no class. A line is
`[folder, labels, task]` in JSON, with null for the labels of a folder whose images have none yet.
"""

import json
from pathlib import Path
from typing import NamedTuple

from diki.data.labels import label_key
from diki.errors import DikiError

INDEX = ".diki-sorted.jsonl"


class FolderLabels(NamedTuple):
    labels: list[str] | None
    task: str | None = None  # the task that gave the labels


def read_index(root: Path) -> dict[str, FolderLabels]:
    file = root / INDEX
    try:
        lines = file.read_bytes().splitlines() if file.exists() else []
        entries = map(json.loads, lines)
        return {name: FolderLabels(its and list(its), *task) for name, its, *task in entries}
    except (OSError, ValueError, TypeError) as error:
        raise DikiError(
            f"Cannot read {file} ({error}). Delete it, and each folder beside it is a class."
        ) from error


def meanings_for(root: Path, task: str | None) -> dict[str, list[str] | None]:
    """Give each folder's labels. If some were sorted for `task`, other tasks' folders get None."""
    index = read_index(root)
    if task and any(its.task == task for its in index.values()):
        return {
            name: its.labels if its.task in (task, None) else None for name, its in index.items()
        }
    owners: dict[str, str] = {}
    for name, (labels, owner) in index.items():
        if labels and owner and (root / name).is_dir():
            first = owners.setdefault(label_key(labels[0]), owner)
            if first != owner:
                raise DikiError(
                    f"{root} holds the class {labels[0]!r} of both {first!r} and {owner!r}. Give "
                    "it to one of those tasks by name, or move one of the two folders away."
                )
    return {name: its.labels for name, its in index.items()}


def add_to_index(root: Path, folder: str, meaning: FolderLabels) -> None:
    with (root / INDEX).open("a", encoding="ascii") as file:
        file.write(json.dumps([folder, *meaning]) + "\n")
