"""Find a table's columns of images and labels, and read its rows as entries."""

import re
from collections.abc import Sequence
from typing import Any

from diki.data.file_kinds import has_image_suffix
from diki.data.labels import MULTI_LABEL_HINT, label_key, without_fraction
from diki.data.partitions import is_flag, read_groups, read_splits
from diki.data.reading import Entry, Listing, ReadOptions
from diki.data.tables import BOX, GAPS, NUMBER, WAITING, Headers, Table, as_seen, plain
from diki.data.tags import are_marks, is_marked, labels_of, marked_tags, may_be_marks
from diki.errors import DikiError, listed

LABEL_HEADERS = ["label", "class", "class_name", "category", "label_name", "labels", "target"]
_PATHS = ["path", "file_path", "image_path", "file_name", "file", "image", "image_file", "img"]
_IDS = ["image_name", "image_id", "image_url", "file_paths", "fname", "id_code", "id"]
Labels = Sequence[tuple[str, ...] | None]


def headers_for(options: ReadOptions, *, pictures_first: bool = False) -> Headers:
    """List the headers that may name the images and the labels, the likeliest first."""
    given = [options.image_column, options.label_column, options.split_column, options.group_column]
    paths = [*["image"] * pictures_first, *_PATHS, *_IDS]
    labels = [*["labels", "tags"] * options.multi_label, *LABEL_HEADERS, "tags", "tag", "choice"]
    return {
        part: [own] if own else [header for header in usual if header not in given]
        for part, own, usual in (("path", given[0], paths), ("label", given[1], labels))
    }


def image_column(table: Table, options: ReadOptions, *, pictures_first: bool = False) -> int:
    """Find the images. A column of file names beats an id, which may just number the rows."""
    found = table.positions(headers_for(options, pictures_first=pictures_first))
    at, rows, columns = found.get("path"), table.rows[:100], range(len(table.header))
    if not options.image_column and (at is None or plain(table.header[at]) in map(plain, _IDS)):
        names = [[row[i] for row in rows if isinstance(row[i], str)] for i in columns]
        files = [i for i in columns if 2 * sum(map(has_image_suffix, names[i])) > len(rows)]
        if files and at not in files:
            at = files[0] if len(files) == 1 else None
        elif table.format == "list":
            at = max(columns, key=lambda i: len(set(table.texts(i))), default=None)
    if at is None:
        given = {"path": options.image_column, "label": options.label_column}
        missing = [repr(own) if own else part for part, own in given.items() if part not in found]
        flags = "--image-column" + " and --label-column" * ("label" not in found)
        raise DikiError(table.lacking(missing or ["path"], f"Say which is meant with {flags}."))
    return at


def read_columns(table: Table, at: int, options: ReadOptions) -> Listing:
    """Read a table whose images are in the column `at`. It may have no labels."""
    images, label = table.filled(at, "path"), table.positions(headers_for(options)).get("label")
    rest = {name: table.texts(i) for i, name in enumerate(table.header) if name and i != at}
    listing = Listing(table.format, name=table.name, columns={"images": table.header[at]})
    named = [] if label is None or label == at else [table.header[label]]
    if not options.label_column and _is_one_hot(rest):
        named, reserved = [], [*rest]
    elif options.multi_label and all(may_be_marks(rest[name]) for name in named):
        # A column of marks is a tag, even if it is called `target` or `group`.
        named, reserved = [], [it for it in rest if are_marks(rest[it]) and not is_flag(it)]
    else:
        reserved = named
    listing.unread = rest
    splits = read_splits(table, listing, reserved, options.split_column)
    groups = read_groups(table, listing, reserved, options.group_column)
    if label is None and options.label_column:
        labels = _no_labels(table, listing, repr(options.label_column))
    elif named or table.format == "list":
        named = named or _unnamed_labels(listing, options)
        labels = _labels(table, named, splits, listing, options)
    else:
        labels = _marks(table, listing, options)
    listing.entries = list(map(Entry, images, labels, splits, groups))
    return listing


def corresponds(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Say whether two columns part their rows alike, whatever they call the parts."""
    return len(set(one)) == len(set(other)) == len(set(zip(one, other, strict=True)))


def _is_one_hot(columns: dict[str, list[str]]) -> bool:
    rows = zip(*columns.values(), strict=True)
    are_all_marks = len(columns) > 1 and all(map(are_marks, columns.values()))
    return are_all_marks and all(sum(map(is_marked, row)) == 1 for row in rows)


def _unnamed_labels(listing: Listing, options: ReadOptions) -> list[str]:
    """Find the labels of a list among its boxes, its rows' numbers and its classes' numbers."""
    rest = listing.unread = {name: cells for name, cells in listing.unread.items() if any(cells)}
    numbers = [name for name, cells in rest.items() if all(map(NUMBER.fullmatch, cells))]
    texts = [name for name in rest if name not in numbers]
    is_box = len(numbers) >= BOX and not all(are_marks(rest[name]) for name in numbers)
    for name in numbers if len(rest) > 1 else ():
        is_index = len(set(rest[name])) == len(rest[name]) > 2 and not texts
        is_code = len({*rest[name]}) > 1 and any(corresponds(rest[name], rest[it]) for it in texts)
        if is_box or is_index or is_code:
            del rest[name]
    return [*rest] if len(rest) == 1 or (options.multi_label and [*rest] == texts) else []


def _labels(
    table: Table, names: list[str], splits: list[str], listing: Listing, options: ReadOptions
) -> Labels:
    """Read labels that are written out. A list may have a column for each of an image's tags."""
    columns = [table.header.index(name) for name in names]
    texts = {text for at in columns for text in table.texts(at)}
    listing.unread = {name: cells for name, cells in listing.unread.items() if name not in names}
    if not names or (texts == {""} and not options.multi_label):
        return _no_labels(table, listing, "label" + f" under {listed(names)}" * bool(names))
    listing.columns["labels"] = ", ".join(names)
    listing.may_part = len(names) == 1 and not any(re.search(r"[;|,\[]", text) for text in texts)
    gaps, is_export = _gaps_among(texts, options), table.is_export
    is_whole = all(without_fraction(text).lstrip("-").isdigit() for text in texts - gaps)
    labels: list[tuple[str, ...] | None] = []
    for row, cells in enumerate(zip(*map(table.column, columns), strict=True)):
        seen = [as_seen(cell) if isinstance(cell, str | float) else cell for cell in cells]
        its = tuple(
            without_fraction(label) if is_whole else as_seen(label)
            for cell in seen
            if cell is not WAITING and not (isinstance(cell, str) and cell in gaps)
            for label in labels_of(cell, table.place(row), multi_label=options.multi_label)
        )
        may_wait = is_export or (splits[row] == "test" and not options.multi_label)
        is_waiting = seen[0] is WAITING or (may_wait and not its)
        if not (its or is_waiting or options.multi_label):
            fault = f"{table.place(row)}: the label is missing. Fill it in or remove the row."
            if gap := as_seen(seen[0]):
                fault += f" {gap!r} is what programs write for a gap; a class needs another name."
            raise DikiError(fault)
        labels.append(None if is_waiting else its)
    return labels


def _gaps_among(texts: set[str], options: ReadOptions) -> set[str]:
    """List the words for a gap. Three are a class where the other classes are written like them."""
    is_class = {
        "None": all(text[0].isupper() for text in texts - GAPS),
        "NA": all(text.isupper() for text in texts - GAPS),
        "-": "+" in texts,
    }
    gaps = GAPS | {word for word in is_class if not is_class[word]}
    return {gap for gap in gaps if label_key(gap) not in options.taught}


def _marks(table: Table, listing: Listing, options: ReadOptions) -> Labels:
    """Read the labels from a table that has a column of 0 and 1 for each tag or class."""
    filled = [cells for cells in listing.unread.values() if are_marks(cells) or all(cells)]
    if not options.multi_label and not (len(filled) > 1 and all(map(are_marks, filled))):
        return _no_labels(table, listing, "label")
    if not (marked := marked_tags(listing.unread, table.name, table.place)):
        return _no_labels(table, listing, "label, and has no tags in its columns")
    rows = zip(*marked.values(), strict=True)
    labels = [tuple(name for name, on in zip(marked, row, strict=True) if on) for row in rows]
    for row, its in enumerate(labels):
        if len(its) != 1 and not options.multi_label:
            listing.lacking = (
                f"{table.place(row)} is marked in {len(its)} of the columns {listed([*marked])}. "
                "Mark one class in each row, or pick a column with --label-column. "
                + MULTI_LABEL_HINT
            )
            return [None] * len(labels)
    listing.columns["labels"] = ", ".join(marked)
    listing.unread = {name: cells for name, cells in listing.unread.items() if name not in marked}
    if unread := listed([*listing.unread]):
        listing.notes.append(f"These columns of {table.name} are not read as labels: {unread}.")
    return labels


def _no_labels(table: Table, listing: Listing, what: str) -> Labels:
    listing.lacking = table.lacking([what], "Say which holds the labels with --label-column.")
    if sum(map(are_marks, listing.unread.values())) > 1:
        hint = f" If columns of 0 and 1 are the classes, delete the others. {MULTI_LABEL_HINT}"
        listing.lacking += hint
    elif table.format == "list" and len(listing.unread) > 1:
        listing.lacking += f" {MULTI_LABEL_HINT}"
    return [None] * len(table.rows)
