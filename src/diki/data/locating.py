"""Find the files that a table's rows mean, given ids, bare names or another machine's paths."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from diki.data.file_kinds import has_image_suffix, kind_of_file
from diki.data.folders import files_below
from diki.data.names import split_of
from diki.data.origins import absolute
from diki.data.reading import Listing
from diki.data.tables import as_seen
from diki.errors import DikiError, listed

PathParts = tuple[str, ...]
_LEVELS = 4  # how many levels of folders a table's paths may leave out
_SAMPLE = 1000  # how many rows are tried to see whether the paths lead to files
_ELSEWHERE = re.compile(r"/|\w+:/|\.\./")  # an absolute path, a URL, or a path from another folder
_UPLOAD = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before a file's name


class ImagesNotFoundError(DikiError):
    """None of a table's images is there. `are_files` says that it labels what are surely images."""

    def __init__(self, message: str, are_files: bool):
        super().__init__(message)
        self.are_files = are_files


class Locator:
    """A locator finds tables' images, and walks a folder only once for all of them."""

    def __init__(self, image_folder: str | os.PathLike[str] | None, masks: Collection[Path] = ()):
        self._masks = masks
        self._given = None if image_folder is None else Path(image_folder).expanduser()
        self._index = cache(_index)

    def __call__(self, listing: Listing, folders: Sequence[Path]) -> None:
        """Put a file in place of each path as it is written.

        Each of `folders` is tried in turn: paths start from it, or else are sought below it. A file
        that is not found keeps its path, and is reported when it is read.
        """
        cells = (entry.image for entry in listing.entries)
        written = [(it if isinstance(it, str) else as_seen(it)).replace("\\", "/") for it in cells]
        if given := self._given:
            folders = [*filter(os.path.isdir, (given, *(it / given for it in folders)))][:1]
            if not folders:
                raise DikiError(f"The image folder {given} does not exist. Check the path.")
        listing.is_elsewhere = bool(given) or any(map(os.path.isabs, written))
        sample = written[:: len(written) // _SAMPLE + 1]
        for folder in folders:
            if not written or any(on_disk(folder, each) for each in sample):
                files = [on_disk(folder, each) or folder / each for each in written]
            elif any(matches := self._matches(written, folder)):
                files = self._chosen(listing, written, matches, folder)
            else:
                continue
            pairs = zip(listing.entries, files, strict=True)
            listing.entries = [entry._replace(image=file) for entry, file in pairs]
            return
        raise ImagesNotFoundError(
            f"None of the images that {listing.name} lists, such as {written[0]!r}, is in {folder} "
            "or below it. Give their folder with --image-folder, or their column with "
            "--image-column.",
            bool(listing.labelled) and any(has_image_suffix(_parts(it)[-1]) for it in sample),
        )

    def _matches(self, written: Sequence[str], folder: Path) -> list[list[Path]]:
        """Find, for each row, the files whose path ends like the row's, with or without a suffix.

        Paths from elsewhere lose the folders that they all share, one by one, until some are found.
        """
        rows = list(map(_parts, written))
        levels = zip(*(parts[:-1] for parts in rows), strict=False)
        shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        if not self._given and not all(map(_ELSEWHERE.match, written)):
            shared = 0
        by_name, uploaded = self._index(folder, _LEVELS + max(map(len, rows)) - shared - 1)

        def ending_in(parts: PathParts) -> list[Path]:
            *folders, name = parts
            named = by_name.get("/".join(parts[-2:])) or uploaded.get(
                "/".join([*folders[-1:], _UPLOAD.sub("", name)]), []
            )
            kinds = {file: kind_of_file(file) for file in named if _lies_in(file, folders)}
            images = [it for it in kinds if kinds[it] is True and it not in self._masks]
            return images or [*filter(kinds.get, kinds)]

        for dropped in range(shared + 1):
            if any(matches := [ending_in(parts[dropped:]) for parts in rows]):
                break
        return matches

    def _chosen(
        self, listing: Listing, written: list[str], matches: list[list[Path]], folder: Path
    ) -> list[Path]:
        if any(len(files) > 1 for files in matches):
            splits = (entry.split or split_of(listing.file.stem) for entry in listing.entries)
            matches = [_files_in_split(*each, folder) for each in zip(matches, splits, strict=True)]
        chosen, guessed = [], set()
        for name, files in zip(written, matches, strict=True):
            if len(files) > 1:
                choices = listed([file.relative_to(folder).as_posix() for file in files], 3)
                raise DikiError(
                    f"{listing.name} lists {name!r}, which may be any of {choices}. Give the "
                    "images' folder with --image-folder, or write whole paths."
                )
            chosen.append(file := files[0] if files else folder / name)
            if file.parent != folder and _key(file.parent.name) not in _parts(name) and files:
                guessed.add(file.parent.relative_to(folder).as_posix())
        if guessed and listing.labelled and not self._given:
            listing.notes.append(
                f"The images that {listing.name} lists are taken from {listed(sorted(guessed), 3)}."
                " To choose them, give --image-folder or --image-column."
            )
        return chosen


def on_disk(folder: Path, written: str) -> Path | None:
    """Find a file in the Unicode form in which the disk has it."""
    forms = (written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD")))
    return next(filter(os.path.isfile, (folder / each for each in dict.fromkeys(forms))), None)


def _index(folder: Path, levels: int) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
    """List files by how their paths end, and by what Label Studio makes of that in an upload."""
    by_name, uploaded = defaultdict(list), defaultdict(list)
    for file in files_below(folder, levels):
        parent = file.parent.name or Path(absolute(folder)).name
        for name in {file.name, file.stem}:
            by_name[_key(name)].append(file)
            by_name[_key(f"{parent}/{name}")].append(file)
        forms = (unicodedata.normalize(form, file.name) for form in ("NFC", "NFD"))
        for name in {re.sub(r"[^-\w.]", "", form.replace(" ", "_")) for form in forms}:
            uploaded[_key(name)].append(file)
            uploaded[_key(f"{parent}/{name}")].append(file)
    return by_name, uploaded


def _parts(written: str) -> PathParts:
    if "://" in written or written.startswith("/data/"):  # a URL, as Label Studio serves files
        written = unquote(written.partition("?d=")[2] or written.partition("?")[0])
    return tuple(part for part in _key(written).split("/") if part not in ("", ".")) or ("",)


def _lies_in(file: Path, folders: list[str]) -> bool:
    above = Path(absolute(file)).parts[:-1]
    return not folders or [*map(_key, above[-len(folders) :])] == folders


def _files_in_split(files: list[Path], split: str, folder: Path) -> list[Path]:
    """Keep the files in a row's own split, since ids may recur in `train/` and `test/`."""

    def lying_in(*wanted: str | None) -> list[Path]:
        splits = (filter(None, map(split_of, f.parent.relative_to(folder).parts)) for f in files)
        return [file for file, its in zip(files, splits, strict=True) if next(its, None) in wanted]

    split = split or "train"
    own = lying_in(split, None)
    return own or lying_in("train") if split == "val" else own


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
