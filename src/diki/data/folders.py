"""Find the images in folders, skipping the clutter that operating systems leave there."""

import math
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from diki.data.file_kinds import kind_of_file
from diki.errors import DikiError, listed

_CLUTTER = {
    *("__macosx", "network trash folder", "temporary items", "__pycache__", "lost+found"),
    *("$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"),
    # Network disks keep deleted files, old versions and thumbnails in these.
    *("#recycle", "#snapshot", "~snapshot", "@eadir", "@tmp", "@sharesnap"),
    *("@recycle", "@recently-snapshot", "@__thumb", "@transcode"),
}


def report_left_out(source: str, left_out: Mapping[str, Sequence[str]]) -> list[str]:
    """Write a warning for each reason for which files were left out."""
    return [
        f"Passed over {len(names)} {'file' if len(names) == 1 else 'files'} in {source} "
        f"({listed(names, 3)}): {reason}."
        for reason, names in left_out.items()
    ]


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in _visible(folder) if (folder / name).is_dir()]


def images_below(
    folder: Path, left_out: dict[str, list[str]] | None = None, *, videos: bool = False
) -> Iterator[Path]:
    for file in files_below(folder):
        if (kind := kind_of_file(file, videos=videos)) is True:
            yield file
        elif kind and left_out is not None:
            left_out.setdefault(kind.reason, []).append(file.relative_to(folder).as_posix())


def files_below(root: Path, levels: float = math.inf, *, twice: bool = False) -> Iterator[Path]:
    """Yield files in order of name, following links. A folder is entered once, unless `twice`.

    Then a second link to a folder gives its files again, but the links in there lead no further.
    """
    entered = set()

    def walk(folder: Path, above: tuple[Path, ...], follows: bool) -> Iterator[Path]:
        real = folder.resolve()
        if real in above or len(above) > levels or (real in entered and not twice):
            return
        follows = follows and not (real in entered and folder.is_symlink())
        entered.add(real)
        for name in _visible(folder):
            if not (path := folder / name).is_dir():
                yield path
            elif follows or not path.is_symlink():
                yield from walk(path, (*above, real), follows)

    return walk(root, (), True)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _visible(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries]
    except OSError as error:
        raise DikiError(f"Cannot list {folder} ({error.strerror}). Make it readable.") from error
    kept = (name for name in names if not is_clutter(name))
    return sorted(kept, key=lambda name: unicodedata.normalize("NFC", name))
