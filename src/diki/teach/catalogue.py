"""One task's folder of pictures, with a SQLite file for all that its task file does not hold."""

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from diki.encode.features import Features, Part
from diki.errors import DamagedBankError
from diki.store.atomic import DRAFT_PREFIX, write_whole

CATALOGUE = "catalogue.sqlite"
_FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE pictures (id TEXT PRIMARY KEY, file TEXT, bytes INTEGER, facts TEXT, error TEXT);
CREATE TABLE thumbnails (id TEXT PRIMARY KEY, jpeg BLOB);
CREATE TABLE features (id TEXT PRIMARY KEY, parts TEXT, branch TEXT, halves BLOB);
CREATE TABLE pending (id TEXT PRIMARY KEY, label TEXT);
CREATE TABLE confirmed (id TEXT PRIMARY KEY, label TEXT);
CREATE TABLE classes (name TEXT PRIMARY KEY, description TEXT);
CREATE TABLE steps (number INTEGER PRIMARY KEY AUTOINCREMENT, reverse TEXT);
CREATE TABLE flags (name TEXT PRIMARY KEY);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""
_BY_PICTURE = ("pictures", "thumbnails", "features", "confirmed")


@dataclass(frozen=True)
class Picture:
    """An upload, or an example from elsewhere that was taken out of its class."""

    id: str
    file: str | None  # in the catalogue's folder
    bytes: int
    names: tuple[str, ...]  # that it came under, as a task's examples have them
    size: tuple[int, int]
    group: int = 0
    error: str | None = None  # why it cannot be learned from


@dataclass(frozen=True)
class Encoding:
    features: Features  # of one picture, in fp16
    branch: str | None  # the fingerprint of the one that its adapted part went through


@dataclass(frozen=True)
class Entry:
    """Everything that is kept of a picture."""

    picture: Picture
    content: bytes | None = None
    thumbnail: bytes | None = None
    encoding: Encoding | None = None


class Catalogue:
    """Pictures and features are mirrored in memory. One process has it open at a time."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.lock = threading.RLock()
        self.version = 0  # it rises with every change
        with self._explaining():
            folder.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(
                folder / CATALOGUE, isolation_level=None, check_same_thread=False
            )
            self._db.execute("PRAGMA secure_delete = ON")
            (found,) = self._db.execute("PRAGMA user_version").fetchone()
            if found > _FORMAT:
                raise DamagedBankError(f"{folder / CATALOGUE} is of a later diki. Upgrade diki.")
            if not found:
                self._db.executescript(_SCHEMA)
            self._load()
        for draft in folder.glob(f"{DRAFT_PREFIX}*"):
            draft.unlink()
        # A row is written before its file and deleted after it, so a kill leaves only such rows.
        pictures = self.pictures.values()
        self.delete([p.id for p in pictures if p.file and not (folder / p.file).is_file()])

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of it reaches the disk, or none."""
        with self.lock, self._explaining():
            if self._db.in_transaction:
                yield
                return
            changes = self._db.total_changes
            self._db.execute("BEGIN")
            try:
                yield
                self._db.commit()
            except BaseException:
                self._db.rollback()
                if changes != self._db.total_changes:
                    self.version += 1
                    self._load()
                raise

    def rows(self, query: str, *values: Any) -> list[Any]:
        with self.lock, self._explaining():
            return self._db.execute(query, values).fetchall()

    def write(self, statement: str, rows: Iterable[tuple[Any, ...]]) -> None:
        with self.transaction():
            self._db.executemany(statement, rows)
            self.version += 1

    def put(self, table: str, values: Mapping[str, str | None]) -> None:
        """Into `pending`, `confirmed` or `classes`."""
        self.write(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", values.items())

    def table(self, name: str) -> dict[str, Any]:
        return dict(self.rows(f"SELECT * FROM {name} ORDER BY rowid"))

    def remove_classes(self, classes: Iterable[str]) -> None:
        """From `classes`. One that has pictures is a class all the same."""
        self.write("DELETE FROM classes WHERE name = ?", zip(classes))

    def has_flag(self, name: str) -> bool:
        return bool(self.rows("SELECT name FROM flags WHERE name = ?", name))

    def set_flag(self, name: str, is_set: bool) -> None:
        how = "REPLACE INTO flags VALUES (?)" if is_set else "DELETE FROM flags WHERE name = ?"
        self.write(how, [(name,)])

    def add(self, entries: Iterable[Entry]) -> None:
        """Their rows. `write_files` comes once those are on the disk."""
        with self.transaction():
            for entry in entries:
                self.put_picture(entry.picture)
                if entry.thumbnail:
                    thumbnail = (entry.picture.id, entry.thumbnail)
                    self.write("REPLACE INTO thumbnails VALUES (?, ?)", [thumbnail])
                if entry.encoding:
                    self.put_encoding(entry.picture.id, entry.encoding)

    def write_files(self, entries: Iterable[Entry]) -> None:
        """If one fails, the pictures that have no file are no longer listed."""
        files = {e.picture.id: (e.picture.file, e.content) for e in entries}
        try:
            for identity, (file, content) in list(files.items()):
                if file and content:
                    write_whole(self.folder / file, content)
                del files[identity]
        finally:
            self.delete(files)

    def put_picture(self, picture: Picture) -> None:
        facts = json.dumps([picture.names, picture.size, picture.group])
        row = (picture.id, picture.file, picture.bytes, facts, picture.error)
        with self.transaction():
            self.write("REPLACE INTO pictures VALUES (?, ?, ?, ?, ?)", [row])
            self.pictures[picture.id] = picture

    def put_encoding(self, identity: str, encoding: Encoding) -> None:
        widths = encoding.features.widths
        layout = json.dumps([(*part, width) for part, width in widths.items()])
        halves = encoding.features.matrix(widths).half().numpy().astype("<f2").tobytes()
        with self.transaction():
            row = (identity, layout, encoding.branch, halves)
            self.write("REPLACE INTO features VALUES (?, ?, ?, ?)", [row])
            self.encodings[identity] = encoding

    def thumbnail(self, identity: str) -> bytes | None:
        found = self.rows("SELECT jpeg FROM thumbnails WHERE id = ?", identity)
        return found[0][0] if found else None

    def entry(self, identity: str) -> Entry:
        picture = self.pictures[identity]
        with self._explaining():
            file = self.folder / picture.file if picture.file else None
            content = file.read_bytes() if file and file.is_file() else None
        return Entry(picture, content, self.thumbnail(identity), self.encodings.get(identity))

    def delete(self, identities: Iterable[str]) -> None:
        with self.transaction():
            for identity in identities:
                self.encodings.pop(identity, None)
                if (picture := self.pictures.pop(identity, None)) and picture.file:
                    (self.folder / picture.file).unlink(missing_ok=True)
                for table in _BY_PICTURE:
                    self.write(f"DELETE FROM {table} WHERE id = ?", [(identity,)])

    def close(self) -> None:
        with self.lock:
            self._db.close()

    def destroy(self) -> None:
        """Files that it does not list are someone else's, and stay."""
        self.delete(list(self.pictures))
        self.close()
        (self.folder / CATALOGUE).unlink()
        with suppress(OSError):
            self.folder.rmdir()

    def _load(self) -> None:
        self.pictures: dict[str, Picture] = {}
        for identity, file, size, facts, error in self.rows(
            "SELECT * FROM pictures ORDER BY rowid"
        ):
            names, sides, group = json.loads(facts)
            file = file and Path(file).name  # whoever wrote the catalogue, it names no other folder
            picture = Picture(identity, file, size, tuple(names), tuple(sides), group, error)
            self.pictures[identity] = picture
        rows = self.rows("SELECT * FROM features")
        self.encodings = {identity: _encoding(*rest) for identity, *rest in rows}

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise DamagedBankError(
                f"Cannot use {self.folder / CATALOGUE} ({error}). Check that its disk has free "
                "space and may be written to. If it is damaged, move it away and drop the pictures "
                "beside it on the inbox; the task keeps its labels."
            ) from error


def _encoding(layout: str, branch: str | None, halves: bytes) -> Encoding:
    widths = {Part(kind, block): width for kind, block, width in json.loads(layout)}
    row = torch.frombuffer(bytearray(halves), dtype=torch.float16)
    return Encoding(Features.of_matrix(row[None], widths), branch)
