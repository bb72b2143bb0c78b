"""Where a task's labelled sets lay. That stays in the bank, since a task's file is for sharing.

Each record is named by the checksum of the task's examples. It thus follows a file that is renamed,
and a new one can be written before the task that needs it, with the old one still in place.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from diki.data.origins import Origin, Origins

SOURCES = "sources"


def sources_file(bank: Path, checksum: str) -> Path:
    return bank / SOURCES / f"{int(checksum, 16):032x}.json"


def sources_bytes(origins: Sequence[Origins]) -> bytes | None:
    """The folders, and for each name of each example the position of its own. None without any."""
    folders: dict[str, int] = {}
    examples = [[folders.setdefault(it.folder, len(folders)) for it in its] for its in origins]
    return (
        json.dumps({"folders": [*folders], "examples": examples}).encode() if any(folders) else None
    )


def with_folders(names: Sequence[Sequence[str]], file: Path) -> tuple[Origins, ...]:
    """A task that came from another bank has no record, and so only its names."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        saved = json.loads(file.read_bytes())
        folders = list(map(str, saved["folders"]))
        return tuple(
            tuple(Origin(name, folders[at]) for name, at in zip(*pair, strict=True))
            for pair in zip(names, saved["examples"], strict=True)
        )
    return tuple(tuple(map(Origin, its)) for its in names)
