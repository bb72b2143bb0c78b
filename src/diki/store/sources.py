"""The records of the folders that a task's examples came from. The task's own file has no path."""

import json
import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from diki.data.origins import Origin, Origins

SOURCES = "sources"


def sources_file(bank: Path, task: str, checksum: str) -> Path:
    return bank / SOURCES / f"{int(checksum, 16):032x}-{_hashed(task)}.json"


def sources_files(bank: Path, task: str, checksum: str | None) -> list[Path]:
    """Find a task's record of sources, or else candidates. A damaged task has no `checksum`."""
    if checksum is None:
        return sorted((bank / SOURCES).glob(f"*-{_hashed(task)}.json"))
    own = sources_file(bank, task, checksum)
    return (
        [own] if own.exists() else sorted(own.parent.glob(f"{own.stem.partition('-')[0]}-*.json"))
    )


def sources_beside(file: Path) -> Path:
    """Give the place of an earlier version's record, which stays with that version."""
    return file.with_suffix(".sources.json")


def sources_of(file: Path, checksum: str | None) -> Path | None:
    """Find the record for a task's file, or for that of an earlier version."""
    found = [sources_beside(file), *sources_files(file.parent.parent, file.stem, checksum)]
    return next(filter(Path.is_file, found), None)


def sources_bytes(origins: Sequence[Origins]) -> bytes | None:
    """Write as JSON the examples' folders and each origin's index in them, or None if none."""
    folders: dict[str, int] = {}
    examples = [[folders.setdefault(it.folder, len(folders)) for it in its] for its in origins]
    return (
        json.dumps({"folders": [*folders], "examples": examples}).encode() if any(folders) else None
    )


def with_folders(names: Sequence[Sequence[str]], record: Path | None) -> tuple[Origins, ...]:
    """Join examples' names to their recorded folders. A task from another bank has only names."""
    if record:
        with suppress(OSError, ValueError, LookupError, TypeError):
            saved = json.loads(record.read_bytes())
            folders = list(map(str, saved["folders"]))
            return tuple(
                tuple(Origin(name, folders[at]) for name, at in zip(*pair, strict=True))
                for pair in zip(names, saved["examples"], strict=True)
            )
    return tuple(tuple(map(Origin, its)) for its in names)


def _hashed(task: str) -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(unicodedata.normalize("NFC", task)))
