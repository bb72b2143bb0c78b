"""The classes of dropped folders, by the rule that `diki learn` reads a folder with.

The server gets the files' names alone, and reads them as if they lay in an empty folder.
"""

import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from diki.data.accounting import account_for
from diki.data.file_kinds import has_image_suffix, unsupported_kind
from diki.data.formats import LABEL_SUFFIXES
from diki.data.formats.folders import LAYOUTS
from diki.data.inventory import Inventory, folders_between
from diki.data.labels import label_key, valid_text
from diki.data.names import says_labels, says_mask
from diki.data.reading import Reading, ReadOptions
from diki.errors import DikiError, UsageError

MAX_PATHS = 50_000
_MOST_BYTES, _MOST_NAME_BYTES = 800, 255
_HELD_BACK = "they are held back to test with; to teach them, drop their own folder"
_MASKS = "their folder is named like masks; if they are none, drop them on their class"
_TABLE = "only `diki learn` reads labels from a file; here the folders give them"
_NO_IMAGE = "they are not named as images; if they are some, drop them on their class"


@dataclass(frozen=True)
class FolderReading:
    """One way to read the files. Each is given by its position among the paths."""

    classes: dict[str, list[int]]
    left_out: dict[str, list[int]]  # by the reason
    doubts: list[str]  # what speaks against this reading


def read_paths(paths: Sequence[str], taught: Collection[str]) -> list[FolderReading]:
    """Give the one reading that accounts for all. If there is none, give each with its doubts.

    `taught` has the `label_key` of each class that the task has.
    """
    if len(paths) > MAX_PATHS:
        raise UsageError(f"{len(paths):,} files are over the limit of {MAX_PATHS:,}. Drop fewer.")
    options = ReadOptions(taught=frozenset(taught))
    with tempfile.TemporaryDirectory() as empty:
        files = [Path(empty, *_parts(path)) for path in paths]
        images = [file for file in files if has_image_suffix(file.name)]
        found = Inventory(_root(Path(empty), images, taught), videos=False, files=images)
        try:
            readings = [account_for(found, options)]
        except DikiError as error:
            if not (readings := _each_layout(found, options)):
                raise UsageError(str(error).replace(empty, "The drop")) from None
        return [_by_position(reading, files, empty, len(readings) > 1) for reading in readings]


def _parts(path: str) -> list[str]:
    parts, sizes = path.split("/"), [*map(len, path.encode(errors="replace").split(b"/"))]
    is_plain = all(PurePath(it).parts == (it,) and not PurePath(it).anchor for it in parts)
    is_short = max(sizes) <= _MOST_NAME_BYTES and sum(sizes) + len(sizes) <= _MOST_BYTES
    if not (is_plain and is_short) or ".." in parts or "\0" in path or valid_text(path) != path:
        raise UsageError(f"{path[:200]!r} is no path inside a folder, or is too long. Rename it.")
    return parts


def _root(drop: Path, images: Sequence[Path], taught: Collection[str]) -> Path:
    """A lone folder of folders is the set, as on the command line, unless it is a known class."""
    folders = {folders_between(drop, image) for image in images}
    outermost = {its[:1] for its in folders}
    if len(outermost) != 1 or outermost & folders:
        return drop
    ((name,),) = outermost
    return drop if label_key(name) in taught else drop / name


def _each_layout(found: Inventory, options: ReadOptions) -> list[Reading]:
    readings = []
    for layout in LAYOUTS:
        with suppress(DikiError):
            readings.append(account_for(found, replace(options, data_format=layout)))
    return readings


def _by_position(
    reading: Reading, files: Sequence[Path], drop: str, has_rivals: bool
) -> FolderReading:
    entries = {entry.image: entry for entry in reading.labelled}
    reasons = {Path(name): why for why, names in reading.left_out.items() for name in names}
    taught = {entry.split for entry in entries.values()} & {"", "train"}
    doubts = [doubt.replace(drop, "the drop") for doubt in dict.fromkeys(reading.doubts)]
    found = FolderReading({}, {}, doubts or ["another reading fits as well"] * has_rivals)
    for position, file in enumerate(files):
        if not has_image_suffix(file.name):
            reason = _why_no_image(file.name)
        elif not (entry := entries.get(file)) or not entry.labels:
            reason = reasons.get(file, "they lie in no class folder")
        elif taught and entry.split not in taught:
            reason = _HELD_BACK
        elif says_mask(file.parent.name) and label_key(file.parent.name) != label_key(
            entry.labels[0]
        ):
            reason = _MASKS  # the reader would look at their pixels
        else:
            found.classes.setdefault(entry.labels[0], []).append(position)
            continue
        found.left_out.setdefault(reason, []).append(position)
    return replace(found, classes=dict(sorted(found.classes.items())))


def _why_no_image(name: str) -> str:
    if kind := unsupported_kind(name, b""):
        return kind.reason
    return _TABLE if name.lower().endswith(LABEL_SUFFIXES) and says_labels(name) else _NO_IMAGE
