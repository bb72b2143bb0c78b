"""Tables and lists in text, parted by commas, semicolons, tabs, bars or spaces, and workbooks."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from diki.data.file_kinds import IMAGE_SUFFIXES, has_image_suffix
from diki.data.names import SPLITS
from diki.data.tables import (
    BOX,
    NUMBER,
    Headers,
    Table,
    as_seen,
    check_size,
    positions_of,
    read_bytes,
    read_text,
)
from diki.errors import DikiError

Line = tuple[int, list[str]]  # its number, and its cells
IsData = Callable[[str], bool]  # says of a cell that it can be no header
_LINES_ABOVE_HEADER = 30
_HEADER_WITHIN = 2**20  # characters
_CELL_BYTES = 10  # what a cell of a workbook counts for, toward the limit on a table
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_PATH_FIRST = re.compile(rf'"?(.*?(?:{_SUFFIX}))"?(?:\s+(.*))?', re.IGNORECASE)


class _Top(NamedTuple):
    start: int  # the first line below any title
    has_header: bool
    sense: tuple[int, ...]  # it is the higher, the more the lines look like a table


def read_delimited(file: Path, headers: Headers, is_data: IsData) -> Table:
    """Read a text file by the delimiter under which its start makes the most sense."""
    text = read_text(file)

    def sense(delimiter: str) -> tuple[int, ...]:
        lines = _lines(text[:_HEADER_WITHIN], delimiter, headers, strict=False)
        return _top([*islice(lines, _LINES_ABOVE_HEADER)], headers, is_data).sense

    try:
        lines = _lines(text, max("\t;,| ", key=sense), headers)
        return _table(file, [*lines], headers, is_data)
    except csv.Error as error:
        raise DikiError(f"{file} is not a valid table ({error}). Check its quotes.") from error


def read_workbook(file: Path, headers: Headers, is_data: IsData) -> Table:
    from python_calamine import CalamineError, load_workbook

    try:
        book = load_workbook(io.BytesIO(read_bytes(file)))
        sheets = [book.get_sheet_by_name(it, load_merged_cells=False) for it in book.sheet_names]
        if len(sheets := [sheet for sheet in sheets if sheet.height]) != 1:
            raise CalamineError(f"it has {len(sheets)} sheets with cells")
        check_size(file, _CELL_BYTES * sheets[0].total_height * sheets[0].total_width)
        rows = enumerate(sheets[0].to_python(skip_empty_area=False), 1)
    except CalamineError as error:
        raise DikiError(f"Cannot read {file} ({error}). Save the table as “CSV UTF-8”.") from error
    lines = ((n, [it.strip() if isinstance(it, str) else as_seen(it) for it in r]) for n, r in rows)
    return _table(file, [line for line in lines if any(line[1])], headers, is_data)


def _table(file: Path, lines: list[Line], headers: Headers, is_data: IsData) -> Table:
    start, has_header, _ = _top(lines[:_LINES_ABOVE_HEADER], headers, is_data)
    lines = lines[start:]
    header = [str(at + 1) for at in range(max((len(cells) for _, cells in lines), default=0))]
    if has_header:
        header = lines[0][1]
        lines = [line for line in lines if line[1] != header]  # pasted tables repeat it
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise DikiError(
                f"{file}, line {number}: {len(cells)} cells under {len(header)} columns. "
                "Put quotes around any cell that holds the separator."
            )
    rows = [cells + [""] * (len(header) - len(cells)) for _, cells in lines]
    format = "table" if has_header else "list"
    return Table(str(file), header, rows, lambda row: f"{file}, line {lines[row][0]}", format)


def _top(lines: list[Line], headers: Headers, is_data: IsData) -> _Top:
    """Find the header: by its names, or just above the first row of data, or else by its width."""
    rows = [cells for _, cells in lines] or [[]]
    named = [len(positions_of(cells, headers)) for cells in rows]
    widths = [sum(map(bool, cells)) for cells in rows]
    tests = [has_image_suffix if count else is_data for count in named]
    data = [at for at, cells in enumerate(rows) if any(map(tests[at], cells))]
    parted = [at for at in data if widths[at] > 1]
    if len(headers) in named[: min(parted, default=len(rows))]:
        return _Top(named.index(len(headers)), True, (2,))
    if data:
        at = data[0]
        has_header = at > 0 and bool(named[at - 1] or widths[at - 1] >= max(widths[at], 2))
        return _Top(at - has_header, has_header, (1, len(parted)) if parted else (0, 0, 0))
    at = max(range(len(rows)), key=lambda at: (named[at], widths[at], -at))
    recurs = any(cell in cells for cell in rows[at] if cell for cells in rows[at + 1 :])
    has_header = bool(named[at] or (widths[at] > 1 and not recurs))
    return _Top(at * has_header, has_header, (0, named[at], widths[at] > 1))


def _lines(text: str, delimiter: str, headers: Headers, strict: bool = True) -> Iterator[Line]:
    stream = io.StringIO(text, newline=None)
    if delimiter == " ":
        yield from _spaced(stream, headers)
        return
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        inner = (line for cell in cells for line in cell.split("\n")[1:])
        if strict and any(line.count(delimiter) >= max(len(cells) - 1, 1) for line in inner):
            raise csv.Error(f"a quoted cell swallows the rows before line {reader.line_num}")
        if any(stripped := [" ".join(cell.strip().splitlines()) for cell in cells]):
            yield reader.line_num, stripped


def _spaced(texts: Iterable[str], headers: Headers) -> Iterator[Line]:
    """Part lines at spaces. A path may hold some before its suffix, and so may a label."""
    lines: list[tuple[int, str, list[str]]] = []
    header: list[str] = []
    for number, text in enumerate((text.strip().removeprefix("# ") for text in texts), 1):
        found = _PATH_FIRST.fullmatch(text)
        if not found and not lines and not any(sign in text for sign in "0123456789/"):
            header = text.split() or header
            yield from [(number, header)] * bool(text)
        elif text:
            path, *rest = (found[1], *(found[2] or "").split()) if found else text.split()
            lines.append((number, path, rest))
    rests = [rest for _, _, rest in lines]
    is_path_last = not any(rests) and all(re.match(r"[\da-f]+ ", path) for _, path, _ in lines)
    # What follows the label in every line is a box or a split.
    after = BOX * all(len(it) > BOX and all(map(NUMBER.fullmatch, it[-BOX:])) for it in rests)
    splits = {SPLITS.get(it[-1].lower()) if len(it) > 1 else None for it in rests}
    after = after or int(len(splits) > 1 and None not in splits)
    has_more = len(header) > 2 and len(positions_of(header, headers)) == len(headers)
    are_columns = has_more or (len({*map(len, rests)}) == 1 and not _are_phrases(rests))
    for number, path, rest in lines:
        end = len(rest) - after
        cells = rest if are_columns else [" ".join(rest[:end]), *rest[end:]]
        yield number, path.split(maxsplit=1) if is_path_last else [path, *cells]


def _are_phrases(rests: list[list[str]]) -> bool:
    """Tell `dark red` and `Boeing 747` from a class beside its number, or beside a patient."""
    columns = [{*words} for words in zip(*rests, strict=True)]
    varying = [words for words in columns if len(words) > 1]
    are_numbers = {all(map(NUMBER.fullmatch, words)) for words in varying}
    go_together = all(len(words) == len({*map(tuple, rests)}) for words in varying)
    has_word = any(not NUMBER.fullmatch(word) for word in rests[0][:1])
    return has_word and go_together and len(are_numbers) < 2
