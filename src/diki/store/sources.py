"""Where a task's labelled sets lay. That stays in the bank, since a task's file is for sharing.

Each record is named by the checksum of the task's examples, and by a hash of the task's name. A new
one can thus be written with the old one still in place, and a renamed task still finds its own.
"""

import json
import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from diki.data.origins import Origin, Origins

SOURCES = "sources"


def record_for(bank: Path, task: str, checksum: str) -> Path:
    return bank / SOURCES / f"{int(checksum, 16):032x}-{_hashed(task)}.json"


def records_of(bank: Path, task: str, checksum: str | None) -> list[Path]:
    """The task's record, or else those that may be it. The checksum is None if it is damaged."""
    if checksum is None:
        return sorted((bank / SOURCES).glob(f"*-{_hashed(task)}.json"))
    own = record_for(bank, task, checksum)
    return (
        [own] if own.exists() else sorted(own.parent.glob(f"{own.stem.partition('-')[0]}-*.json"))
    )


def sources_bytes(origins: Sequence[Origins]) -> bytes | None:
    """The folders, and for each name of each example the position of its own. None without any."""
    folders: dict[str, int] = {}
    examples = [[folders.setdefault(it.folder, len(folders)) for it in its] for its in origins]
    return (
        json.dumps({"folders": [*folders], "examples": examples}).encode() if any(folders) else None
    )


def with_folders(names: Sequence[Sequence[str]], records: Sequence[Path]) -> tuple[Origins, ...]:
    """A task that came from another bank has no record, and so only its names."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        saved = json.loads(records[0].read_bytes())
        folders = list(map(str, saved["folders"]))
        return tuple(
            tuple(Origin(name, folders[at]) for name, at in zip(*pair, strict=True))
            for pair in zip(names, saved["examples"], strict=True)
        )
    return tuple(tuple(map(Origin, its)) for its in names)


def _hashed(task: str) -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(unicodedata.normalize("NFC", task)))
