"""A task's earlier versions: a folder with the file of each, and a log of what made them.

The task's own file alone says which version is in use. The log only adds words to the files that
are there, so neither a killed writer nor a file that was copied in by hand can make it wrong.
"""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from diki.errors import DamagedBankError, DikiError, listed
from diki.results import Version
from diki.store.atomic import draft, link, publish
from diki.store.contents import SUFFIX, examples_checksum, pictures_in, version_of, view_in
from diki.store.sources import sources_beside, sources_of

VERSIONS = 10  # earlier ones of each task
MOST_BYTES = 10**9  # of those together. The latest is kept, however large it is
_UNLOGGED = "Copied in, or stored with no record."


class Note(NamedTuple):
    """What a write tells the history."""

    change: str
    accuracy: float | None = None
    images: int | None = None
    by_hand: bool = False
    forgotten: Collection[int] = ()  # the digests of images that no version may hold any longer


class History:
    """Change it only under the bank's lock."""

    def __init__(self, folder: Path, current: Path):
        self.folder, self._current = folder, current
        self._log = folder / "log.json"

    def earlier(self) -> list[Path]:
        return sorted(self.folder.glob(f"v*{SUFFIX}"))

    def files(self) -> dict[str, Path]:
        """Map each version to its file. The one in use is left out if it cannot be read."""
        files, in_use = {file.stem: file for file in self.earlier()}, version_of(self._current)
        return files | {in_use: self._current} if in_use else files

    def versions(self) -> list[Version]:
        """List the writes whose versions are kept, the latest first."""
        files, logged = self.files(), self._logged()
        known = {row.version for row in logged}
        rows = [row for row in logged if row.version in files]
        last = logged[-1].version if logged else None
        for version, file in files.items():
            with suppress(FileNotFoundError):  # a writer has just dropped it
                if file == self._current and version != last:
                    rows.append(Version(version, _date(file), _UNLOGGED, previous=last))
                elif version not in known:
                    rows.insert(0, Version(version, _date(file), _UNLOGGED))
        if rows and files[rows[-1].version] == self._current:
            rows[-1] = replace(rows[-1], current=True)
        return rows[::-1]

    def named(self, start: str) -> list[str]:
        """List the versions whose names start so."""
        digits = start.strip().lower().removeprefix("v")
        return [version for version in self.files() if digits and version[1:].startswith(digits)]

    def find(self, wanted: str | None) -> Version:
        """Find a version by the start of its name, or else the one before the present."""
        rows, name = self.versions(), self._current.stem
        by_version = {row.version: row for row in rows[::-1]}
        if wanted is not None:
            if len(found := self.named(wanted)) != 1:
                raise DikiError(
                    f"{wanted!r} does not name one version of {name!r}. Those that are kept are "
                    f"{listed([*reversed(by_version)], VERSIONS + 1)}."
                )
            return by_version[found[0]]
        if rows and not rows[0].current:  # the task's file is damaged
            return rows[0]
        if rows and rows[0].previous in by_version:
            # A version can come about twice, so look back from the write that first led here.
            step = rows[0].version, rows[0].previous
            first = max(at for at, row in enumerate(rows) if (row.version, row.previous) == step)
            return next(row for row in (*rows[first:], *rows) if row.version == step[1])
        others = " `diki history` lists the others, for --to." * (len(by_version) > 1)
        raise DikiError(
            f"No version of {name!r} from just before the present one is kept, so there is "
            f"nothing to undo.{others}"
        )

    @contextmanager
    def recording(self, row: Version, drafted: Path, forgotten: Collection[int]) -> Iterator[None]:
        """Keep the version in use while the block replaces it with `drafted`, and log `row`.

        Forgotten images go before the block, so that no kill leaves them where no one looks.
        """
        rows = self.versions()[::-1]
        in_use = rows[-1].version if rows and rows[-1].current else None
        if row.version != in_use:
            rows.append(row)
        self.folder.mkdir(parents=True, exist_ok=True)
        log = json.dumps([asdict(replace(each, current=False)) for each in rows], indent=1)
        with draft(self._log, log.encode(), like=drafted) as drafted_log:
            if row.version == in_use:
                self.forget(forgotten, drafted)
            else:
                self.set_aside(forgotten, drafted)
            yield
            with suppress(OSError):  # the task is written, and the next write tidies up
                publish(drafted_log, self._log, replace=True)
                self._make_room(rows)

    def set_aside(self, forgotten: Collection[int], like: Path | None = None) -> None:
        """Keep the version in use, which is about to go, unless it holds a forgotten image."""
        self.forget(forgotten, like)
        version = version_of(self._current)
        if version and not _holds(self._current, forgotten, like or self._current):
            self.folder.mkdir(parents=True, exist_ok=True)
            file = self.folder / f"{version}{SUFFIX}"
            if record := sources_of(self._current, examples_checksum(self._current)):
                link(record, sources_beside(file))
            link(self._current.resolve(), file)

    def forget(self, digests: Collection[int], like: Path | None = None) -> None:
        """Delete the versions that hold any of those images.

        The digests are of the images as `like` reads them, or else the latest version.
        """
        if digests and (rows := self.versions()):
            like = like or self.files()[rows[0].version]
            for file in [each for each in self.earlier() if _holds(each, digests, like)]:
                _delete(file)

    def _make_room(self, rows: list[Version]) -> None:
        """Drop the oldest versions, but first those in the midst of a run of changes by hand."""
        place = {row.version: at for at, row in enumerate(rows)}
        _delete(self.folder / f"{rows[-1].version}{SUFFIX}")

        def worth(file: Path) -> tuple[bool, int]:
            at = place.get(file.stem, -1)
            is_passing = rows[at].by_hand and rows[at + 1].by_hand and at < len(rows) - 2
            return not is_passing, at

        files = sorted(self.earlier(), key=worth)
        while len(files) > VERSIONS or (
            len(files) > 1 and sum(file.stat().st_size for file in files) > MOST_BYTES
        ):
            _delete(files.pop(0))
        for file in self.folder.iterdir():  # they hold what the task does, and need its guard
            shutil.copymode(self._current, file)

    def _logged(self) -> list[Version]:
        with suppress(OSError, ValueError, TypeError):
            return [Version(**row) for row in json.loads(self._log.read_bytes())]
        return []


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _date(file: Path) -> str:
    return datetime.fromtimestamp(file.stat().st_mtime, UTC).isoformat(timespec="seconds")


def _holds(file: Path, digests: Collection[int], like: Path) -> bool:
    """A version that is damaged, or reads images in another way, may hold any.

    And any version may hold an example whose hash is not known, which has a negative digest.
    """
    if not digests:
        return False
    with suppress(DamagedBankError):
        is_unclear = view_in(file) != view_in(like) or min(digests) < 0
        return is_unclear or not pictures_in(file).digests.isdisjoint(digests)
    return True


def _delete(file: Path) -> None:
    sources_beside(file).unlink(missing_ok=True)
    file.unlink(missing_ok=True)
