"""Find the files that a table's rows mean, given ids, bare names or another machine's paths."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from diki.data.folders import files_below
from diki.data.formats import kind_of_file
from diki.data.labelled import ReadOptions
from diki.data.split_names import split_of
from diki.data.tables import UnfitTableError
from diki.errors import DikiError, listed

PathParts = tuple[str, ...]
_LEVELS = 4  # how many levels of folders a table's paths may leave out
_SAMPLE = 1000  # how many rows are tried to see whether the paths lead to files
_ELSEWHERE = re.compile(r"/|\w+:/")  # an absolute path, or a URL
_UPLOAD = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before a file's name


def locate(
    written: Sequence[str], splits: Sequence[str], table: str, beside: Path, reading: ReadOptions
) -> list[Path]:
    """Find the file for each path in a table.

    Paths start from the table's folder, `beside`. If none leads to a file, the folders below are
    searched. `splits` has a name for each row, which may say what split it is in. A file that is
    not found keeps its path as written, and is reported when it is read.
    """
    folder = _image_folder(beside, reading)
    written = [each.replace("\\", "/") for each in written]
    sample = written[:: len(written) // _SAMPLE + 1]
    if not written or any(os.path.isfile(on_disk(folder, each)) for each in sample):  # noqa: PTH113
        return [on_disk(folder, each) for each in written]
    matches = _matches(written, folder, may_move=reading.image_folder is not None)
    if not any(matches):
        raise UnfitTableError(
            f"None of the images that {table} lists, such as {written[0]!r}, is in {folder} or "
            "below it. Give their folder with --image-folder, or their column with --image-column."
        )
    if any(len(files) > 1 for files in matches):
        matches = [_files_in_split(*each, folder) for each in zip(matches, splits, strict=True)]
    for name, files in zip(written, matches, strict=True):
        if len(files) > 1:
            choices = listed([file.relative_to(folder).as_posix() for file in files], 3)
            raise DikiError(
                f"{table} lists {name!r}, which may be any of {choices}. Give the images' folder "
                "with --image-folder, or write whole paths."
            )
    guessed = {
        files[0].parent.relative_to(folder).as_posix()
        for name, files in zip(written, matches, strict=True)
        if files and files[0].parent != folder and _key(files[0].parent.name) not in _parts(name)
    }
    if guessed and reading.image_folder is None:
        name, (file,) = next(each for each in zip(written, matches, strict=True) if each[1])
        example = "" if name.endswith(file.name) else f", so that {name!r} is {file.name}"
        reading.warn(
            f"The images that {table} lists are taken from {listed(sorted(guessed), 3)}{example}. "
            "To choose them, give --image-folder or --image-column."
        )
    return [files[0] if files else folder / it for files, it in zip(matches, written, strict=True)]


def on_disk(folder: Path, written: str) -> Path:
    """Join a path to a folder, in the Unicode form in which the disk has it."""
    forms = (written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD")))
    spellings = (folder / each for each in dict.fromkeys(forms))
    return next(filter(os.path.exists, spellings), folder / written)


def _image_folder(beside: Path, reading: ReadOptions) -> Path:
    if reading.image_folder is None:
        return beside
    given = Path(reading.image_folder).expanduser()
    for folder in filter(os.path.isdir, (given, beside / given)):
        return folder
    raise DikiError(f"The image folder {given} does not exist. Check the path.")


def _matches(written: Sequence[str], folder: Path, *, may_move: bool) -> list[list[Path]]:
    """Find, for each row, the files whose path ends like the row's, with or without a suffix.

    Paths from elsewhere lose the folders that they all share, one by one, until some are found.
    """
    rows = list(map(_parts, written))
    levels = zip(*(parts[:-1] for parts in rows), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    if not may_move and not all(map(_ELSEWHERE.match, written)):
        shared = 0
    by_name = defaultdict(list)
    for file in files_below(folder, levels=_LEVELS + max(map(len, rows)) - shared - 1):
        for name in {file.name, file.stem}:
            by_name[_key(name)].append(file)

    def ending_in(parts: PathParts) -> list[Path]:
        *folders, name = parts
        named = by_name.get(name) or by_name.get(_UPLOAD.sub("", name), [])
        if not (files := [file for file in named if _lies_in(file, folders)]):
            return []
        kinds = list(map(kind_of_file, files))
        images = [file for file, kind in zip(files, kinds, strict=True) if kind is True]
        return images or [file for file, kind in zip(files, kinds, strict=True) if kind]

    for dropped in range(shared + 1):
        if any(matches := [ending_in(parts[dropped:]) for parts in rows]):
            break
    return matches


def _parts(written: str) -> PathParts:
    if "://" in written or written.startswith("/data/"):  # a URL, as Label Studio serves files
        written = unquote(written.partition("?d=")[2] or written.partition("?")[0])
    return tuple(part for part in _key(written).split("/") if part not in ("", ".")) or ("",)


def _lies_in(file: Path, folders: list[str]) -> bool:
    above = Path(os.path.abspath(file)).parts[:-1]  # noqa: PTH100 (links keep their names)
    return not folders or [*map(_key, above[-len(folders) :])] == folders


def _files_in_split(files: list[Path], split_name: str, folder: Path) -> list[Path]:
    """Keep the files in a row's own split, since ids may recur in `train/` and `test/`."""

    def lying_in(*wanted: str | None) -> list[Path]:
        splits = (filter(None, map(split_of, f.parent.relative_to(folder).parts)) for f in files)
        return [file for file, its in zip(files, splits, strict=True) if next(its, None) in wanted]

    split = split_of(split_name) or "train"
    own = lying_in(split, None)
    return own or lying_in("train") if split == "val" else own


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
