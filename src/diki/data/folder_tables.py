"""Find the tables in a folder, and decide which of them label its images."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from diki.data.folders import files_in, images_below
from diki.data.labelled import LabelledSet, ReadOptions
from diki.data.manifests import SUFFIXES, read_manifest
from diki.data.split_names import by_split, split_of
from diki.data.tables import UnfitTableError
from diki.errors import DikiError, listed

Sets = dict[str, LabelledSet]  # by split
_METADATA = ("metadata.csv", "metadata.jsonl")  # Hugging Face's names; these beat class folders


class FolderTables(NamedTuple):
    sets: Sets
    fault: UnfitTableError | None  # the likeliest table's error, if no table could be used
    unfit: Mapping[Path, UnfitTableError]


def tables_in(folder: Path) -> list[Path]:
    tables = (file for file in files_in(folder) if file.suffix.lower() in SUFFIXES)
    return [file for file in tables if "submission" not in file.name.lower()]  # Kaggle's blank form


def lists_images(file: Path, reading: ReadOptions) -> bool:
    try:
        read_manifest(file, replace(reading, warn=lambda _: None))
    except DikiError as error:
        return isinstance(error, UnfitTableError) and error.lists_images
    return True


def read_tables(root: Path, reading: ReadOptions, *, only_metadata: bool) -> FolderTables:
    tables = tables_in(root)
    candidates = [file for file in tables if file.name in _METADATA][:1]
    read, unfit = {}, {}
    for file in candidates or ([] if only_metadata else tables):
        try:
            read[file] = read_manifest(file, reading)
        except UnfitTableError as error:
            unfit[file] = error
    has_training = any(split_of(file.stem) in (None, "train") for file in read)
    if not read or (any(map(_is_train, unfit)) and not has_training):
        ranked = sorted(unfit, key=lambda file: (not unfit[file].lists_images, not _is_train(file)))
        return FolderTables({}, unfit[ranked[0]] if ranked else None, unfit)
    sets = _joined(root, read)
    others = [file for file in tables if file not in read and not _is_test(file)]
    report_unused(others, unfit, listed([file.name for file in read]), reading)
    _report_unlisted(root, sets.values(), reading)
    return FolderTables(sets, None, unfit)


def report_unused(
    tables: Iterable[Path], unfit: Mapping[Path, UnfitTableError], used: str, reading: ReadOptions
) -> None:
    """Warn of each unused table that lists images. Tables in `unfit` are not read again."""
    for file in tables:
        if unfit[file].lists_images if file in unfit else lists_images(file, reading):
            reading.warn(
                f"The labels in {file.parent} are taken from {used}, not from {file.name}. To use "
                "that table, give it in place of the folder."
            )


def _is_train(file: Path) -> bool:
    return split_of(file.stem) == "train"


def _is_test(file: Path) -> bool:
    """Say whether a table is the test split's. In a competition, that one rightly has no labels."""
    return split_of(file.stem) == "test"


def _joined(root: Path, read: Mapping[Path, Sets]) -> Sets:
    """Join tables such as `train.csv` and `val.csv` by split. Two for one split must agree."""
    sets: Sets = {}
    is_split = any(split_of(file.stem) or [*its] != [""] for file, its in read.items())
    for file, its in read.items():
        for split, data in by_split(str(file), its).items():
            first = sets.setdefault(split or split_of(file.stem) or "train" * is_split, data)
            if _rows(first) != _rows(data):
                raise DikiError(
                    f"{root} holds the tables {listed([each.name for each in read])}, which label "
                    "it differently. Give the one that you mean in place of the folder."
                )
    return sets


def _rows(data: LabelledSet) -> tuple[object, ...]:
    return list(data.images), data.labels, data.classes


def _report_unlisted(root: Path, sets: Iterable[LabelledSet], reading: ReadOptions) -> None:
    known = {os.path.realpath(str(image)) for data in sets for image in data.images}
    others = (file for file in images_below(root) if os.path.realpath(file) not in known)
    if names := [file.relative_to(root).as_posix() for file in others]:
        reading.warn(
            f"{len(names)} images in {root} have no label in its tables, and are left out: "
            f"{listed(names, 3)}."
        )
