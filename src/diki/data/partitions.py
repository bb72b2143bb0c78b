"""The columns that part a table's rows into splits and into groups.

Each column that looks like one of these is used, or else the table is refused: a split or a group
that went unseen would flatter every figure.
"""

import re
from collections.abc import Collection

from diki.data.labels import without_fraction
from diki.data.names import SPLITS, is_series, says_split, split_of, words
from diki.data.reading import NO_COLUMN, Listing
from diki.data.tables import GAPS, NUMBER, Table, plain
from diki.data.tags import are_marks, is_marked
from diki.errors import DikiError, UsageError

Columns = dict[str, list[str]]
UNASSIGNED = "unassigned"  # Vertex AI's word for a row that is not held out
_MOST_SPLITS = 20  # a column of more values holds something else, such as paths
_SPLIT_WORDS = {"split", "set", "subset", "partition", "fold", "kfold", "phase", "usage"}
_HEADER_WORDS = {"is", "in", "for", "use", "flag", "image", "img", "data", "id", "cv", "k", *SPLITS}
_GROUP = re.compile(
    r"pid|(source)?(group|patient|subject|participant|person|individual|study|lesion|series|slide"
    r"|specimen|seq|sequence|burst|video|clip"
    # Without a word such as `id` after them, these may hold anything.
    r"|(case|part|scan|exam|scene|session|track|event|animal|plant|user|serial|wafer)(?=.))"
    r"(id|uid|instanceuid|no|nr|num|number|name|code)?"
)


def read_splits(
    table: Table, listing: Listing, reserved: Collection[str], given: str | None
) -> list[str]:
    """Give each row's split. `given` names a column, or as in `fold=0` the rows to hold out."""
    given, _, held_out = (given or "").partition("=")
    found = {}
    for name, cells in _candidates(listing, reserved, given).items():
        if held_out and held_out not in cells:
            raise UsageError(f"No row of {table.name} has {held_out!r} under {name!r}.")
        if held_out:
            found[name] = ["val" if cell == held_out else "train" for cell in cells]
        elif are_marks(cells) and split_of(name) and (given or _says_only_split(name)):
            yes, no = split_of(name), "val" if split_of(name) == "train" else "train"
            splits = [yes if is_marked(cell) else no for cell in cells]
            # Most rows are `valid` where that is the mark of a check.
            is_check = not given and "valid" in words(name) and splits.count("val") > len(cells) / 2
            if len({*splits}) > 1:
                found[name] = _named_splits(table, name, cells) if is_check else splits
        elif given or _holds_splits(table, name, {*cells}):
            found[name] = _named_splits(table, name, cells)
    if all(are_marks(listing.unread[name]) for name in found):  # `is_val` may lie beside `is_test`
        rows = zip(*found.values(), strict=True)
        splits = [max(row, key=["train", "val", "test"].index) for row in rows]
        found = dict.fromkeys(found, splits)
    return _agreed(table, listing, found, "split")


def read_groups(
    table: Table, listing: Listing, reserved: Collection[str], given: str | None
) -> list[str]:
    """Give each row's group, from the column that is named for one, such as `patient_id`."""
    found = {
        name: ["" if cell in GAPS else without_fraction(cell) for cell in cells]
        for name, cells in _candidates(listing, reserved, given).items()
        if given or (_GROUP.fullmatch(plain(name)) and not _is_yes_or_no(cells))
    }
    usual = [name for name in found if plain(name) in ("group", "groupid")]
    repeating = [name for name, cells in found.items() if len({*cells}) < len(cells)]
    names = usual[:1] or repeating or [*found][:1]
    return _agreed(table, listing, {name: found[name] for name in names}, "group")


def _is_yes_or_no(cells: list[str]) -> bool:
    return are_marks(cells) and not all(map(NUMBER.fullmatch, cells))


def is_flag(header: str) -> bool:
    """Say whether a column of marks is about splits, as `is_valid` is, and so is no tag."""
    return _says_only_split(header) and header.lower() not in SPLITS


def _says_only_split(header: str) -> bool:
    said = {*words(header)}
    return said <= _SPLIT_WORDS | _HEADER_WORDS and not said.isdisjoint({*_SPLIT_WORDS, *SPLITS})


def _holds_splits(table: Table, header: str, values: set[str]) -> bool:
    """Tell a column of splits from one of `bus` and `train`, or a `set` of `left` and `right`."""
    if not any(values) or len(values) > _MOST_SPLITS:
        return False
    named = {*map(split_of, values)} - {""}
    if table.format == "list":
        are_plain = all(value.lower() in (*SPLITS, UNASSIGNED, "") for value in values)
        return are_plain and (len(named) > 1 or len(table.header) > 2)
    if len(values) > 1 and is_series(values) and (says_split(header) or plain(header) == "set"):
        return True  # such as numbered folds
    return len(named) > 1 or bool(named and _says_only_split(header)) or plain(header) == "split"


def _named_splits(table: Table, name: str, cells: list[str]) -> list[str]:
    # A column that marks only the rows to hold out leaves the others blank.
    may_be_blank = table.format == "list" or "train" not in map(split_of, {*cells})
    unassigned = (UNASSIGNED, "") if may_be_blank else (UNASSIGNED,)
    meanings = {it: "train" if it.lower() in unassigned else split_of(it) for it in {*cells}}
    for row, cell in enumerate(cells):
        if not meanings[cell]:
            fault = f"{cell!r} is no split" if cell else "the split is missing"
            raise DikiError(
                f"{table.place(row)}: {fault}, in the column {name!r}. Write train, val or test "
                f"there. Or hold out one value's rows with --split-column '{name}={max(cells)}', "
                f"or none with --split-column {NO_COLUMN}."
            )
    return [meanings[cell] for cell in cells]


def _candidates(listing: Listing, reserved: Collection[str], given: str | None) -> Columns:
    return {
        name: cells
        for name, cells in listing.unread.items()
        if (plain(name) == plain(given) if given else name not in reserved)
    }


def _agreed(table: Table, listing: Listing, found: Columns, part: str) -> list[str]:
    first, *others = [*found.values()] or [[""] * len(table.rows)]
    if any(cells != first for cells in others):
        picks = " or ".join(f"--{part}-column {name!r}" for name in found)
        raise DikiError(
            f"{table.name} has several columns that may give the {part}s, and they differ. "
            f"Pick one with {picks}, or none with --{part}-column {NO_COLUMN}."
        )
    for name in found:
        listing.columns.setdefault(f"{part}s", name)
        del listing.unread[name]
    return first
