"""Labelled sets that are listed in a file."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from diki.data.columns import Listing, headers_for, read_columns, without_unlabelled
from diki.data.json_tables import read_json, read_json_lines
from diki.data.labelled import LabelledSet, ReadOptions
from diki.data.labels import MULTI_LABEL_HINT, label_key
from diki.data.locating import locate, on_disk
from diki.data.tables import Columns, Table, read_delimited
from diki.errors import DikiError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")
_WORKBOOKS = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers", ".parquet", ".feather", ".xml")


def read_manifest(file: Path, reading: ReadOptions) -> dict[str, LabelledSet]:
    """Read a set for each value of the `split` column. Without that column, the one key is ""."""
    try:
        return _read_sets(file, reading)
    except MemoryError:
        pass  # leaving this block frees the exception, and with it all that was read
    raise DikiError(f"There is not enough memory to read {file}. Keep fewer rows or columns.")


def _read_sets(file: Path, reading: ReadOptions) -> dict[str, LabelledSet]:
    headers = headers_for(reading)
    table = without_unlabelled(_read_table(file, headers, reading), headers, reading)
    listing = read_columns(table, headers, reading)
    LabelledSet.of(str(file), [], listing.labels)  # refuses too many classes before any is sought
    splits = [split or file.stem for split in listing.splits]
    paths = locate(listing.images, splits, str(file), file.parent, reading)
    # Where a table gives whole paths, its own folder may lie far above the images.
    is_elsewhere = reading.image_folder or any(map(os.path.isabs, listing.images))
    folder = "" if is_elsewhere else None
    return {
        split: replace(_labelled(table, listing, paths, rows, reading), folder=folder)
        for split, rows in listing.rows_by_split().items()
    }


def _read_table(file: Path, headers: Columns, reading: ReadOptions) -> Table:
    suffix = file.suffix.lower()
    if suffix in _WORKBOOKS:
        raise DikiError(f"{file} is in a format that diki does not read. Save it as “CSV UTF-8”.")
    if suffix == ".jsonl":
        return read_json_lines(file)
    if suffix == ".json":
        return read_json(file, reading)

    def is_first_row(cells: list[str]) -> bool:
        folder = Path(reading.image_folder or file.parent)
        return os.path.isfile(on_disk(folder, cells[0].replace("\\", "/")))  # noqa: PTH113

    return read_delimited(file, headers, is_first_row)


def _labelled(
    table: Table, listing: Listing, paths: list[Path], rows: list[int], reading: ReadOptions
) -> LabelledSet:
    labels: dict[Path, list[str]] = defaultdict(list)
    groups: dict[Path, str] = {}
    for row in rows:
        its = labels[paths[row]]
        its += listing.labels[row]
        if not reading.multi_label and label_key(its[0]) != label_key(its[-1]):
            raise DikiError(
                f"{table.place(row)}: {listing.images[row]} is labelled both {its[0]!r} and "
                f"{its[-1]!r}. Keep one row. {MULTI_LABEL_HINT}"
            )
        groups[paths[row]] = groups.get(paths[row]) or listing.groups[row]
    images = list(labels)
    listed = LabelledSet.of(
        table.name,
        images,
        [*labels.values()],
        groups=[*groups.values()],
        multi_label=reading.multi_label,
    )
    # Sorting the sheet must not change what is learned from it.
    return listed.take(sorted(range(len(images)), key=lambda at: (listed.labels[at], images[at])))
