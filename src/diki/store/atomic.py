"""Files that appear whole or not at all."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from diki.errors import DikiError

DRAFT_PREFIX = ".diki-draft-"
_ABANDONED_SECONDS = 3600


@contextmanager
def draft(folder: Path, content: bytes) -> Iterator[Path]:
    """A hidden file in `folder` whose content has reached the disk. It is gone afterwards."""
    _sweep(folder)
    path = folder / f"{DRAFT_PREFIX}{uuid.uuid4().hex}"
    try:
        with path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield path
    finally:
        path.unlink(missing_ok=True)


def publish(drafted: Path, target: Path, *, replace: bool) -> None:
    """Give a draft its name in one step. Raises FileExistsError unless told to replace."""
    if replace:
        drafted.replace(target)
    else:
        try:
            target.hardlink_to(drafted)  # unlike a rename, a link never overwrites
        except OSError:
            if target.exists():
                raise FileExistsError(target) from None
            drafted.rename(target)  # FAT and some network disks have no links
    with suppress(OSError):  # Windows cannot open a folder to flush it
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_whole(target: Path, content: bytes) -> None:
    with _drafting(target, content) as drafted:
        publish(drafted, target, replace=True)


def check_writable(target: Path) -> None:
    """For before a long piece of work."""
    with _drafting(target, b""):
        if target.is_dir():
            raise DikiError(f"Cannot write {target}, which is a folder. Give another path.")


@contextmanager
def _drafting(target: Path, content: bytes) -> Iterator[Path]:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft(target.parent, content) as drafted:
            yield drafted
    except OSError as error:
        raise DikiError(
            f"Cannot write {target} ({error.strerror}). Give another path, or free some space."
        ) from error


def _sweep(folder: Path) -> None:
    """Delete the drafts that killed writers left."""
    for path in folder.glob(f"{DRAFT_PREFIX}*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
