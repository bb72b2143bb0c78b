"""One task's folder of pictures, with a SQLite file for all that its task file does not hold.

Each row ends in a checksum of its other values, since SQLite would not notice a flipped bit.
"""

import json
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash

from diki.backbone.encoder import Features, Part
from diki.data.images import Preprocessing
from diki.data.origins import Origin, Origins
from diki.errors import DamagedBankError, DikiError
from diki.store import migrate
from diki.store.atomic import draft_path, sweep, write_whole

CATALOGUE = "catalogue.sqlite"
_FORMAT = 2
_TABLES = {  # the first column is the key
    # A picture's id is a hash of its pixels. Its facts are its name, its size and its sketch.
    "pictures": "id TEXT PRIMARY KEY, file TEXT, bytes INTEGER, facts TEXT, error TEXT",
    "thumbnails": "id TEXT PRIMARY KEY, jpeg BLOB",
    # In fp16, with the fingerprint of the branch that they went through.
    "features": "id TEXT PRIMARY KEY, parts TEXT, branch TEXT, halves BLOB",
    # Labels that are not yet in the task's file. Null takes an example out of it.
    "pending": "id TEXT PRIMARY KEY, label TEXT",
    "confirmed": "id TEXT PRIMARY KEY, label TEXT",  # suspects whose label was kept
    "classes": "name TEXT PRIMARY KEY, description TEXT",  # those that have no example
    "steps": "number INTEGER PRIMARY KEY AUTOINCREMENT, reverse TEXT",  # what would undo each
    "flags": "name TEXT PRIMARY KEY",  # the task has no file yet, or a training is unfinished
    # The `preprocessing` of the ids and features, the number `keys`, and a pending `good` class.
    "settings": "name TEXT PRIMARY KEY, value TEXT",
}
_BY_PICTURE = ("pictures", "thumbnails", "features", "confirmed")
_OUR_FILE = re.compile(r"[0-9a-f]{16}(\.\w+)?")

Row = tuple[Any, ...]


@dataclass(frozen=True)
class Picture:
    """An upload, or an example from elsewhere that was taken out of its class."""

    id: str
    file: str | None  # in the catalogue's folder
    file_size: int
    origins: Origins
    size: tuple[int, int]
    group: int = 0
    sketch: bytes = b""  # in fp16
    is_deep: bool = False
    error: str | None = None  # why it cannot be learned from


@dataclass(frozen=True)
class Encoding:
    features: Features  # of one picture, in fp16
    branch: str | None  # the fingerprint of the branch that the adapted part went through


@dataclass(frozen=True)
class Entry:
    """Everything that is kept of a picture."""

    picture: Picture
    content: bytes | None = None
    thumbnail: bytes | None = None
    encoding: Encoding | None = None


def picture_files(folder: Path) -> list[Path]:
    """List the files that are named as uploads are. Any other file is someone else's."""
    return sorted(file for file in folder.glob("*") if _OUR_FILE.fullmatch(file.name))


def destroy(folder: Path) -> None:
    """Delete a catalogue with its pictures. This works on a full disk, and on a damaged file."""
    sweep(folder)
    try:
        for file in (*picture_files(folder), folder / CATALOGUE):
            file.unlink(missing_ok=True)
    except OSError as error:
        raise DikiError(
            f"Cannot delete {file} ({error.strerror}). Check its permissions."
        ) from error
    with suppress(OSError):
        folder.rmdir()


class Catalogue:
    """A task's catalogue, open in one process at a time. Pictures and features stay in memory."""

    def __init__(self, folder: Path, model: Preprocessing):
        """`model` is the backbone's own preprocessing."""
        self.folder, self._file = folder, folder / CATALOGUE
        self.lock = threading.RLock()
        self.version = 0  # it rises with every change
        self._if_failed: list[Callable[[], object]] = []
        self._if_done: list[Callable[[], object]] = []
        self.pictures: dict[str, Picture] = {}
        with self._explaining():
            folder.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(self._file, isolation_level=None, check_same_thread=False)
        try:
            with self.parsing():
                self._prepare(model)
                self._load()
            sweep(folder)
            pictures = self.pictures.values()
            self.delete([p.id for p in pictures if p.file and not (folder / p.file).is_file()])
        except DamagedBankError:
            self._db.close()
            raise

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make all changes in the block reach the disk or none, the pictures' files included."""
        with self.lock, self._explaining():
            if self._db.in_transaction:
                yield
                return
            version = self.version
            self._if_failed, self._if_done = [], []
            self._db.execute("BEGIN")
            try:
                yield
                self._db.commit()
            except BaseException:
                _run(reversed(self._if_failed))
                self._db.rollback()
                if version != self.version:
                    self.version += 1
                    self._load()
                raise
            _run(self._if_done)

    def if_failed(self, restore: Callable[[], object]) -> None:
        """Have `restore` undo a change outside the database if the current transaction fails."""
        self._if_failed.append(restore)

    def rows(self, table: str, key: object = None) -> list[Row]:
        """Read all rows of a table, or the row with that key."""
        where, values = ("", ()) if key is None else (f"WHERE {_key(table)} = ?", (key,))
        with self.lock, self.parsing():
            query = f"SELECT * FROM {table} {where} ORDER BY rowid"
            found = self._db.execute(query, values).fetchall()
            if any(row[-1] != _checksum(row[:-1]) for row in found):
                raise ValueError(f"a row of its table {table!r} does not match its checksum")
        return [row[:-1] for row in found]

    def table(self, name: str) -> dict[Any, Any]:
        """Read a table of two columns as a dict."""
        return {row[0]: row[1] for row in self.rows(name)}

    def put(self, table: str, values: Mapping[Any, Any]) -> None:
        """Write keys and values into a table of two columns."""
        self._put(table, values.items())

    def remove(self, table: str, keys: Iterable[object]) -> None:
        with self.transaction():
            self.version += 1
            self._db.executemany(f"DELETE FROM {table} WHERE {_key(table)} = ?", zip(keys))

    def next_step(self) -> int:
        """Give a number that no step has had, not even in a deleted task of the same name."""
        with self.lock, self.parsing():
            last = int(dict(self._db.execute("SELECT * FROM sqlite_sequence")).get("steps", 0))
        return max(last + 1, time.time_ns() // 10**6)

    def has_flag(self, name: str) -> bool:
        return bool(self.rows("flags", name))

    def set_flag(self, name: str, is_set: bool) -> None:
        if is_set:
            self._put("flags", [(name,)])
        else:
            self.remove("flags", [name])

    def setting(self, name: str) -> Any:
        with self.parsing():
            return next((json.loads(text) for _, text in self.rows("settings", name)), None)

    def set_setting(self, name: str, value: object) -> None:
        self.put("settings", {name: json.dumps(value)})

    def set_preprocessing(self, preprocessing: Preprocessing) -> None:
        with self.transaction():
            self.set_setting("preprocessing", asdict(preprocessing))
            self.preprocessing: Preprocessing | None = preprocessing

    def add(self, entries: Iterable[Entry]) -> None:
        with self.transaction():
            for entry in entries:
                self.put_picture(entry.picture)
                if entry.thumbnail:
                    self.put("thumbnails", {entry.picture.id: entry.thumbnail})
                if entry.encoding:
                    self.put_encoding(entry.picture.id, entry.encoding)
                if entry.picture.file and entry.content:
                    file = self.folder / entry.picture.file
                    self._set_aside(file)
                    self.if_failed(file.unlink)
                    write_whole(file, entry.content)

    def put_picture(self, picture: Picture) -> None:
        with self.transaction():
            self._put("pictures", [_row_of(picture)])
            self.pictures[picture.id] = picture

    def put_encoding(self, identity: str, encoding: Encoding) -> None:
        widths = encoding.features.widths
        layout = json.dumps([(*part, width) for part, width in widths.items()])
        halves = encoding.features.matrix(widths).half().numpy().astype("<f2").tobytes()
        with self.transaction():
            self._put("features", [(identity, layout, encoding.branch, halves)])
            self.encodings[identity] = encoding

    def thumbnail(self, identity: str) -> bytes | None:
        found = self.rows("thumbnails", identity)
        return found[0][1] if found else None

    def entry(self, identity: str) -> Entry:
        picture = self.pictures[identity]
        with self._explaining():
            file = self.folder / picture.file if picture.file else None
            content = file.read_bytes() if file and file.is_file() else None
        return Entry(picture, content, self.thumbnail(identity), self.encodings.get(identity))

    def unlisted(self) -> list[Path]:
        """List the picture files that have no row, as when the catalogue was lost."""
        listed = {picture.file for picture in list(self.pictures.values())}
        return [file for file in picture_files(self.folder) if file.name not in listed]

    def unlist(self, identities: Iterable[str]) -> None:
        """Remove the pictures' rows, and keep their files."""
        with self.transaction():
            for identity in identities:
                for table in _BY_PICTURE:
                    self.remove(table, [identity])
                self.encodings.pop(identity, None)
                self.pictures.pop(identity, None)

    def delete(self, identities: Iterable[str]) -> None:
        with self.transaction():
            for identity in identities:
                if (picture := self.pictures.get(identity)) and picture.file:
                    self._set_aside(self.folder / picture.file)
                self.unlist([identity])

    def close(self) -> None:
        with self.lock:
            self._db.close()

    def destroy(self) -> None:
        self.close()
        destroy(self.folder)

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Report whatever is amiss in the rows as damage to the file."""
        with self._explaining(ValueError, TypeError, LookupError, RuntimeError, MemoryError):
            yield

    def _put(self, table: str, rows: Iterable[Row]) -> None:
        marks = ", ".join("?" * (_TABLES[table].count(",") + 2))
        with self.transaction():
            self.version += 1
            signed = ((*row, _checksum(row)) for row in rows)
            self._db.executemany(f"REPLACE INTO {table} VALUES ({marks})", signed)

    def _set_aside(self, file: Path) -> None:
        """Move a file away, to be deleted if the transaction succeeds and restored if it fails."""
        if file.is_file():
            aside = file.replace(draft_path(file))
            self.if_failed(partial(aside.replace, file))
            self._if_done.append(aside.unlink)
            aside.touch()  # or it would be swept as a draft of long ago

    def _prepare(self, model: Preprocessing) -> None:
        self._db.execute("PRAGMA secure_delete = ON")
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        if found > _FORMAT:
            raise DamagedBankError(f"{self._file} is of a later diki, or damaged. Upgrade diki.")
        if (verdict := self._db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise ValueError(" ".join(verdict.split()))
        if found == _FORMAT:
            return
        self._db.execute("BEGIN")  # on failure the caller closes the file, which rolls this back
        rows = migrate.catalogue_rows(self._db, model) if found else {}
        for table, columns in _TABLES.items():
            self._db.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns}, checksum INTEGER)")
            self._put(table, rows.get(table, ()))
        self._db.execute(f"PRAGMA user_version = {_FORMAT}")
        self._db.commit()

    def _load(self) -> None:
        self.pictures = {row[0]: _picture(*row) for row in self.rows("pictures")}
        self.encodings = {identity: _encoding(*rest) for identity, *rest in self.rows("features")}
        saved = self.setting("preprocessing")
        self.preprocessing = Preprocessing.of(saved) if saved else None

    @contextmanager
    def _explaining(self, *more: type[Exception]) -> Iterator[None]:
        kinds: tuple[type[Exception], ...] = (sqlite3.Error, OSError, *more)
        try:
            yield
        except kinds as error:
            raise DamagedBankError(
                f"Cannot use {self._file} ({error}). Check that its disk has free space and may be "
                "written to. If it is damaged or gone, move it away and start the server again: "
                "the pictures come back, with the labels that the task has learned."
            ) from error


def _run(actions: Iterable[Callable[[], object]]) -> None:
    for action in actions:
        with suppress(OSError):
            action()


def _key(table: str) -> str:
    return _TABLES[table].split()[0]


def _checksum(row: Row) -> int:
    values = [xxhash.xxh3_64_intdigest(it) if isinstance(it, bytes) else it for it in row]
    return xxhash.xxh3_64_intdigest(json.dumps(values).encode()) >> 1


def _row_of(picture: Picture) -> Row:
    facts = json.dumps(
        [picture.origins, picture.size, picture.group, picture.sketch.hex(), picture.is_deep]
    )
    return picture.id, picture.file, picture.file_size, facts, picture.error


def _picture(identity: str, file: str | None, size: int, facts: str, error: str | None) -> Picture:
    origins, (width, height), group, sketch, is_deep = json.loads(facts)
    file = file and Path(file).name  # whoever wrote the catalogue, it names no other folder
    origins = tuple(Origin(*each) for each in origins)
    return Picture(
        identity, file, size, origins, (width, height), group, bytes.fromhex(sketch), is_deep, error
    )


def _encoding(layout: str, branch: str | None, halves: bytes) -> Encoding:
    widths = {Part(kind, block): width for kind, block, width in json.loads(layout)}
    row = torch.frombuffer(bytearray(halves), dtype=torch.float16)
    return Encoding(Features.of_matrix(row[None], widths), branch)
