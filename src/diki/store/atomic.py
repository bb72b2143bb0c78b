"""Write files so that they appear whole or not at all."""

import math
import os
import stat
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from diki.errors import DikiError

DRAFT_PREFIX = ".diki-draft-"
_ABANDONED_SECONDS = 3600


Content = bytes | Iterable[bytes | memoryview]


@contextmanager
def draft(
    target: Path, content: Content, *, like: Path | None = None, folder: Path | None = None
) -> Iterator[Path]:
    """Write `content` through to the disk in a hidden file, which is gone after the block.

    The file lies beside `target`, or in `folder`. From its first byte on it has the permissions of
    `like`, or else of the file that it is to replace.
    """
    folder, like = folder or target.parent, like or target
    sweep(folder, older_than=_ABANDONED_SECONDS)
    path = draft_path(folder / target.name)
    model = like.stat() if like.is_file() else None
    try:
        with open(path, "xb", opener=partial(os.open, mode=0o600 if model else 0o666)) as file:
            if model:
                with suppress(OSError, AttributeError):  # not permitted, or Windows has no fchown
                    os.fchown(file.fileno(), -1, model.st_gid)
                    os.fchown(file.fileno(), model.st_uid, -1)
                with suppress(OSError):  # FAT has no permissions
                    path.chmod(stat.S_IMODE(model.st_mode))
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        yield path
    finally:
        path.unlink(missing_ok=True)


def draft_path(target: Path) -> Path:
    return target.with_name(f"{_prefix(target.name)}{uuid.uuid4().hex}")


def sweep(folder: Path, *, of: str | None = None, older_than: float = -math.inf) -> None:
    """Delete the drafts that killed writers left: all, or those for the file named `of`."""
    for path in folder.glob(f"{DRAFT_PREFIX if of is None else _prefix(of)}*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > older_than:
                path.unlink()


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


def link(source: Path, target: Path) -> None:
    """Give a file a second name in one step, or a copy where the disk cannot do that."""
    try:
        (linked := draft_path(target)).hardlink_to(source)
    except OSError:
        with draft(target, pieces_of(source), like=source) as drafted:
            publish(drafted, target, replace=True)
    else:
        publish(linked, target, replace=True)
        linked.unlink(missing_ok=True)  # a rename does nothing if both are the same file already


def pieces_of(file: Path) -> Iterator[bytes]:
    with file.open("rb") as opened:
        yield from iter(partial(opened.read, 2**20), b"")


def write_whole(target: Path, content: Content) -> None:
    with _drafting(target, content) as drafted:
        publish(drafted, target, replace=True)


def check_writable(target: Path) -> None:
    """Check that `target` can be written, before a long piece of work begins."""
    with _drafting(target, b""):
        if target.is_dir():
            raise DikiError(f"Cannot write {target}, which is a folder. Give another path.")


@contextmanager
def _drafting(target: Path, content: Content) -> Iterator[Path]:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft(target, content) as drafted:
            yield drafted
    except OSError as error:
        raise DikiError(
            f"Cannot write {target} ({error.strerror}). Give another path, or free some space."
        ) from error


def _prefix(name: str) -> str:
    return f"{DRAFT_PREFIX}{zlib.crc32(os.fsencode(name)):08x}-"
