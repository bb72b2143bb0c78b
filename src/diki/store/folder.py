"""A bank's folder: `bank.json`, one file a task in `tasks/`, and what goes with each task."""

import json
import logging
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from diki.backbone.record import BackboneRecord
from diki.data.labels import folded
from diki.errors import DamagedBankError, DikiError, UsageError, listed
from diki.results import TaskInfo, Version
from diki.store.atomic import DRAFT_PREFIX, draft, pieces_of, publish, sweep
from diki.store.contents import (
    FORMAT,
    SUFFIX,
    check_format,
    examples_checksum,
    naming_damage,
    pictures_in,
    read_contents,
    version_in,
    version_of,
)
from diki.store.history import History, Note, now
from diki.store.kept import Copies, discard, keeping, prune
from diki.store.migrate import Header
from diki.store.sources import SOURCES, sources_beside, sources_file, sources_files

logger = logging.getLogger("diki")
_LOCK = ".diki-lock"
_LITTER = (DRAFT_PREFIX, _LOCK, ".DS_Store", "Thumbs.db", "desktop.ini")
_MAX_BYTES = 200
_FORBIDDEN = re.compile(
    r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]'
    r"|^[. ]|[. ]$|^$"
    r"|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)",  # devices on Windows
    re.IGNORECASE,
)


class TaskContent(NamedTuple):
    pieces: Iterable[bytes | memoryview]  # of the task's file
    version: str
    checksum: str  # of its examples
    sources: bytes | None  # the record of the folders that the examples came from
    small_model: BackboneRecord | None = None  # if the task has a branch in a second model
    copies: Copies | None = None  # None leaves them as they are


class BankFolder:
    def __init__(self, path: str | os.PathLike[str]):
        self.path = Path(path).expanduser()
        self._manifest = self.path / "bank.json"
        self._tasks = self.path / "tasks"
        self._histories = self.path / "history"
        self.pictures = self.path / "pictures"  # a folder for each task that is taught by hand

    def exists(self) -> bool:
        return self._manifest.is_file()

    def kept(self, name: str) -> Path:
        """Give the folder for the copies of a task's pictures."""
        return self.path / "kept" / unicodedata.normalize("NFC", name)

    def history(self, name: str) -> History:
        self._require()
        self.file(name)
        return self._history(name)

    def _history(self, name: str) -> History:
        """Give the history of a task that may have no file now."""
        name = unicodedata.normalize("NFC", name)
        file = self.files().get(name) or self._tasks / f"{name}{SUFFIX}"
        return History(self._histories / name, file)

    def backbone(self) -> BackboneRecord:
        with self._reading() as manifest:
            return record_of(manifest["backbone"])

    def small_model(self) -> BackboneRecord | None:
        with self._reading() as manifest:
            return record_of(manifest["small_model"]) if "small_model" in manifest else None

    @contextmanager
    def _reading(self) -> Iterator[Any]:
        self._require()
        try:
            manifest = json.loads(self._manifest.read_bytes())
            check_format(manifest["format"], self._manifest)
            yield manifest
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise DamagedBankError(
                f"{self._manifest} is cut off or damaged ({error}). Restore it from a copy, or "
                "copy the files in tasks/ to a new bank on the same backbone."
            ) from error

    def files(self) -> dict[str, Path]:
        """Map each task's name to its file."""
        found = sorted(filter(Path.is_file, self._tasks.glob(f"[!.]*{SUFFIX}")))
        return {unicodedata.normalize("NFC", file.stem): file for file in found}

    def file(self, name: str) -> Path:
        files = self.files()
        if (file := files.get(unicodedata.normalize("NFC", name))) is None:
            known = f"Its tasks are {listed(list(files))}." if files else "It has no tasks yet."
            raise DikiError(f"{self.path} has no task {name!r}. {known}")
        return file

    def describe(self) -> list[TaskInfo]:
        """Describe every task, even when some files, or `bank.json`, cannot be used."""
        self._require()
        backbone = None
        try:
            backbone = self.backbone()
        except DikiError as error:
            logger.warning("%s", error)
        tasks = []
        for name, file in self.files().items():
            try:
                with suppress(FileNotFoundError), naming_damage(file):
                    header, version = _checked_header(file, stamp_of(file))
                    if backbone:
                        check_backbone(file, BackboneRecord(**header["backbone"]), backbone)
                    facts = header["method"], [*header["classes"]], header["images"]
                    tags = header["head"]["kind"] == "tags"
                    tasks.append(TaskInfo(name, *facts, multi_label=tags, version=version))
            except DikiError as error:
                logger.warning("%s", error)
                tasks.append(TaskInfo(name, None, [], None, str(error)))
        return tasks

    def check_vacant(self) -> None:
        """Refuse a place that is not a bank and holds something else."""
        with self._writing():
            names = [entry.name for entry in self.path.iterdir()] if self.path.exists() else []
        others = sorted(name for name in names if not name.startswith(_LITTER))
        if others and not self.exists():
            raise DikiError(
                f"{self.path} is not a bank, and holds other things ({listed(others, 3)}). "
                "Name a new or empty folder as the bank; it comes before the data."
            )

    def check_writable(self) -> None:
        """Try a write before the work begins: nothing else reveals a read-only or full disk."""
        above = (self.path, *self.path.absolute().parents)
        with self._writing():
            for folder in filter(Path.exists, (next(filter(Path.exists, above)), self._tasks)):
                with draft(folder / _LOCK, b"\0"):
                    pass

    def check_free(self, name: str, *, replace: bool) -> None:
        for taken in self.files():
            if taken == name and not replace:
                raise self._taken(name)
            if taken != name and folded(taken) == folded(name):
                raise DikiError(
                    f"The task name {name!r} would collide with {taken!r} on a disk that ignores "
                    "case. Choose another with --task."
                )

    def create(self, backbone: BackboneRecord) -> None:
        """Make the bank, unless another process has just made it on the same backbone."""
        self.check_vacant()
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            with nullcontext() if self.exists() else self.locked():
                self._create(backbone)

    def write(
        self,
        name: str,
        content: TaskContent,
        backbone: BackboneRecord,
        note: Note,
        *,
        replace: bool,
    ) -> None:
        self.check_vacant()
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
        with self.locked():
            self.check_free(name, replace=replace)
            self.put(name, content, backbone, note)

    def put(self, name: str, content: TaskContent, backbone: BackboneRecord, note: Note) -> None:
        """Store a task as a new version, under `locked`."""
        old = self.files().get(unicodedata.normalize("NFC", name))
        facts = note.change, note.accuracy, note.images, version_of(old) if old else None
        row = Version(content.version, now(), *facts, by_hand=note.by_hand)
        self._put(name, content, backbone, row, note.forgotten)

    def undo(self, name: str, to: str | None) -> Version:
        """Put an earlier version back. The one that it replaces is kept in its turn."""
        self.history(name).find(to)  # a wrong name must not leave even a lock behind
        with self.locked():
            history = self.history(name)
            if not (row := history.find(to)).current:
                file, backbone = history.files()[row.version], self.backbone()
                header, _ = _checked_header(file, stamp_of(file))
                check_backbone(file, BackboneRecord(**header["backbone"]), backbone)
                sources = sources_beside(file)
                record = sources.read_bytes() if sources.exists() else None
                checksum = examples_checksum(file) or "0"
                content = TaskContent(pieces_of(file), row.version, checksum, record)
                facts = row.accuracy, row.images, row.previous
                row = Version(row.version, now(), "Returned to this version.", *facts)
                self._put(name, content, backbone, row)
            return history.versions()[0]

    def _put(
        self,
        name: str,
        content: TaskContent,
        backbone: BackboneRecord,
        row: Version,
        forgotten: Collection[int] = (),
    ) -> None:
        """An old file keeps its permissions, and a link its target.

        The task's bytes reach the disk first, so a full disk leaves no half-made bank.
        """
        old = self.files().get(unicodedata.normalize("NFC", name))
        target = old.resolve() if old else self._tasks / f"{name}{SUFFIX}"
        with draft(target, content.pieces, folder=None if old else self.path) as drafted:
            record = sources_file(self.path, name, content.checksum)
            with draft(record, content.sources or b"", like=drafted, folder=self.path) as sources:
                self._create(backbone)
                self._record_small_model(content.small_model)
                if content.sources:
                    record.parent.mkdir(exist_ok=True)
                    publish(sources, record, replace=True)
            with (
                keeping(self.kept(name), content.copies) if content.copies else nullcontext(),
                self._history(name).recording(row, drafted, forgotten),
            ):
                try:
                    publish(drafted, target, replace=old is not None)
                except FileExistsError:
                    raise self._taken(name) from None
        self._prune_copies(name)

    def forget(self, name: str, digests: Collection[int]) -> None:
        """Clear from a task's history some images that it no longer has, under `locked`."""
        self._history(name).forget(digests)
        self._prune_copies(name)

    def empty(self, name: str, forgotten: Collection[int]) -> None:
        """Take away the file of a task that was emptied by hand, under `locked`. The rest stays."""
        self._history(name).set_aside(forgotten)
        self.file(name).unlink()
        self._prune_copies(name)

    def remove(self, name: str) -> None:
        self._require()
        self.file(name)  # a wrong name must not leave even a lock behind
        with self.locked():
            self.delete(name)

    def delete(self, name: str) -> None:
        """Delete a task with its history and the copies of its pictures, under `locked`."""
        discard(self._history(name).folder)
        if file := self.files().get(unicodedata.normalize("NFC", name)):
            file.unlink()
        discard(self.kept(name))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the bank's lock, so that no one else changes a stored task meanwhile.

        The system releases the lock of a process that is killed. Readers never wait for it. Every
        writer holds it, so any draft that is found under the lock was left by a killed writer.
        """
        from filelock import FileLock

        with self._writing(), FileLock(self.path / _LOCK):
            for folder in (self.path, self._tasks, *self._histories.glob("*/")):
                sweep(folder)
            for linked in map(Path.resolve, filter(Path.is_symlink, self.files().values())):
                sweep(linked.parent, of=linked.name)
            self._prune_histories()
            try:
                yield
            finally:
                self._prune_sources()
                self._prune_histories()

    def _create(self, backbone: BackboneRecord) -> None:
        if not self.exists():
            content = _manifest_bytes({"format": FORMAT, "backbone": asdict(backbone)})
            with draft(self._manifest, content) as drafted, suppress(FileExistsError):
                publish(drafted, self._manifest, replace=False)
        self._tasks.mkdir(exist_ok=True)
        if (found := self.backbone()) != backbone:
            raise DikiError(
                f"{self.path} is a bank on {found.id}, not on {backbone.id}. Use another folder."
            )

    def _record_small_model(self, record: BackboneRecord | None) -> None:
        """The first task that has a second model from the hub settles it for the bank."""
        if record and record.revision and not self.small_model():
            manifest = json.loads(self._manifest.read_bytes()) | {"small_model": asdict(record)}
            with draft(self._manifest, _manifest_bytes(manifest)) as drafted:
                publish(drafted, self._manifest, replace=True)

    def _prune_sources(self) -> None:
        if records := set((self.path / SOURCES).glob("*.json")):
            for name, file in self.files().items():
                records -= {*sources_files(self.path, name, examples_checksum(file))}
            for record in records:
                with suppress(OSError):  # the task is written, and the next write tries again
                    record.unlink()

    def _prune_histories(self) -> None:
        """Delete the history of a task that is gone, where no `--forget` could reach it."""
        names = {folded(file.stem) for file in self._tasks.glob(f"*{SUFFIX}")}
        names |= {folded(folder.name) for folder in self.pictures.glob("*/")}
        for folder in self._histories.glob("*/"):
            if folded(folder.name) not in names:
                discard(folder)

    def _prune_copies(self, name: str) -> None:
        """Keep the copy of a picture only while some version has it."""
        if self.kept(name).is_dir():
            digests = set()
            for file in self._history(name).files().values():
                with suppress(DamagedBankError):
                    digests |= pictures_in(file).examples
            prune(self.kept(name), digests)

    def _require(self) -> None:
        if not self.exists():
            raise DikiError(
                f"{self.path} is not a bank: it has no bank.json. Check the path, or make the "
                "bank with `diki learn`."
            )

    def _taken(self, name: str) -> DikiError:
        return DikiError(
            f"{self.path} already has a task {name!r}. Teach it more with `diki update`, choose "
            "another name with --task, or learn it anew with --replace."
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DikiError(
                f"Cannot write to {self.path} ({error.strerror}); its tasks are unchanged. "
                "Check that it is a folder that you may write to, on a disk with free space."
            ) from error


def _manifest_bytes(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest, indent=2).encode() + b"\n"


def record_of(saved: Any) -> BackboneRecord:
    for key, kind in {"id": str, "revision": str | None, "fingerprint": str}.items():
        if not isinstance(saved[key], kind) or saved[key] == "":
            raise ValueError(f"its {key} is {json.dumps(saved[key])}")
    return BackboneRecord(saved["id"], saved["revision"], saved["fingerprint"])


def stamp_of(file: Path) -> tuple[int, ...]:
    """Give a value that changes whenever the file does."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=1024)
def _checked_header(file: Path, stamp: tuple[int, ...]) -> tuple[Header, str]:
    """Check a whole file, for its header and version. The cache spares a server that work."""
    header, arrays = read_contents(file, examples=True)
    return header, version_in(header, arrays)


def check_backbone(file: Path, its: BackboneRecord, ours: BackboneRecord) -> None:
    if its != ours:
        raise DamagedBankError(
            f"{file} was learned on the backbone {its.id} ({its.fingerprint[:8]}), but this bank "
            f"uses {ours.id} ({ours.fingerprint[:8]}). Delete it with `diki remove`, and learn it "
            "again in this bank."
        )


def checked_name(name: str) -> str:
    if _FORBIDDEN.search(name) or len(name.encode()) > _MAX_BYTES:
        raise UsageError(
            f"{name[:80]!r} cannot name a task, since it is also the task's file name. Name it "
            f"with letters, digits, spaces, '-' and '_', up to {_MAX_BYTES} bytes."
        )
    return unicodedata.normalize("NFC", name)
