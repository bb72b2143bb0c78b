"""Read a zip file as the folder that it unpacks to."""

import lzma
import re
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from diki.data.folders import is_clutter
from diki.data.formats import LABEL_SUFFIXES
from diki.data.images import Unpacked
from diki.data.reading import Reading
from diki.errors import DikiError

MAX_BYTES = 4 * 10**9  # unpacked
MAX_FILES = 200_000
_PREFIX, _LOCK = "diki-zip-", "in-use"
_UTF8 = 0x800
_DRIVE = re.compile(r"^[A-Za-z]:/")
# In CP437 these bytes are not Latin letters or usual signs. In other code pages they are letters.
_NOT_IN_NAMES = re.compile(rb"[^\x00-\xa8\xe1\xe6\xf1\xf8\xfd]")


class UnpackedZip:
    """A zip file's temporary folder, which is deleted once nothing refers to its images."""

    def __init__(self, file: Path):
        self._file = file
        self.root = _scratch_folder(self) / "set" / file.stem
        try:
            with zipfile.ZipFile(file) as archive:
                members = archive.infolist()
                if len(members) > MAX_FILES or sum(each.file_size for each in members) > MAX_BYTES:
                    raise ValueError(
                        f"it holds over {MAX_BYTES // 10**9} GB or {MAX_FILES:,} files"
                    )
                self.root.mkdir(parents=True)
                _unpack(archive, self.root)
        except (
            zipfile.BadZipFile,
            zlib.error,
            lzma.LZMAError,
            OSError,
            EOFError,
            RuntimeError,
            ValueError,
        ) as error:
            raise DikiError(
                f"Cannot read the zip archive {file} ({error}). Unpack it, and give the folder."
            ) from error

    def read(self, reader: Callable[[Path], Reading]) -> Reading:
        """Read the folder, and make all that names a path in it name the zip instead."""
        try:
            reading = reader(self.root)
        except DikiError as error:
            message = str(error).replace(f"Give {self.root}", f"Unpack it and give {self.root}")
            raise DikiError(self._named(message)) from None
        for listing in reading.listings:
            listing.name, listing.lacking = self._named(listing.name), self._named(listing.lacking)
        return replace(
            reading,
            entries=[it._replace(image=self._unpacked(it.image)) for it in reading.entries],
            notes=[*map(self._named, reading.notes)],
            folders={split: self._named(name) for split, name in reading.folders.items()},
            left_out={why: [*map(self._named, its)] for why, its in reading.left_out.items()},
        )

    def _unpacked(self, image: Path | bytes) -> Unpacked | bytes:
        return Unpacked(image, self._named(image), self) if isinstance(image, Path) else image

    def _named(self, text: str | Path) -> str:
        return str(text).replace(str(self.root), str(self._file))


def _scratch_folder(owner: object) -> Path:
    """Make a folder that lives as long as `owner`, and delete those that killed processes left."""
    from filelock import FileLock

    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError):  # it is in use, or another user's
            if (lock.parent / "set").exists():  # "set" is made only once the lock is held
                with FileLock(lock, blocking=False):
                    shutil.rmtree(lock.parent / "set")
                shutil.rmtree(lock.parent)
    folder, cleanup = Path(tempfile.mkdtemp(prefix=_PREFIX)), ExitStack()
    weakref.finalize(owner, cleanup.close)
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    cleanup.enter_context(FileLock(folder / _LOCK, thread_local=False))
    return folder


def _unpack(archive: zipfile.ZipFile, root: Path) -> None:
    """Unpack every member. A later member of the same name is numbered, unless it is identical."""
    contents: dict[Path, set[tuple[int, int]]] = defaultdict(set)
    repeated = []
    for member in archive.infolist():
        name = _name_of(member).replace("\\", "/")  # as Windows PowerShell writes it
        parts = _DRIVE.sub("", name).split("/")
        target = root.joinpath(*(part for part in parts if part != ".."))
        if not target.is_relative_to(root):  # on Windows, a part with a colon names a drive
            raise ValueError(f"this system cannot name a file {name!r}")
        content = member.CRC, member.file_size
        if name.endswith("/"):
            target.mkdir(parents=True, exist_ok=True)
        elif content not in contents[target]:
            contents[target].add(content)
            if target.exists():
                repeated.append((member, target))
            else:
                _copy(archive, member, target)
    repeated = [
        (member, target)
        for member, target in repeated
        if not any(map(is_clutter, target.relative_to(root).parts))
    ]
    if repeated and any(file.suffix.lower() in LABEL_SUFFIXES for file in contents):
        name = repeated[0][1].relative_to(root).as_posix()
        raise ValueError(f"it holds several files {name!r}, and a table cannot tell them apart")
    for member, target in repeated:
        numbered = (target.with_stem(f"{target.stem} ({number})") for number in count(2))
        _copy(archive, member, next(each for each in numbered if not each.exists()))


def _copy(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with archive.open(member) as packed, target.open("xb") as file:
        shutil.copyfileobj(packed, file)


def _name_of(member: zipfile.ZipInfo) -> str:
    """Decode a member's name. Without the UTF-8 flag it is CP437, but macOS still writes UTF-8."""
    if member.flag_bits & _UTF8:
        return member.filename
    stored = member.filename.encode("cp437")
    with suppress(UnicodeError):
        return stored.decode()
    if _NOT_IN_NAMES.search(stored):
        raise ValueError("its names are neither UTF-8 nor CP437")
    return member.filename
