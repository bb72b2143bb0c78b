"""Read the rows of a CSV or TSV file, as spreadsheets and people save them."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from diki.errors import DikiError, listed

Columns = Mapping[str, Sequence[str]]  # our name for a column, and the headers that mean it
MAX_BYTES = 100_000_000
_DELIMITERS = "\t;,|"
_LINES_ABOVE_HEADER = 30
_HEADER_WITHIN = 2**20  # characters


class UnfitTableError(DikiError):
    """A table that cannot be opened, lacks a needed column, or whose images are not there."""

    def __init__(self, message: str, *, lists_images: bool = False):
        super().__init__(message)
        self.lists_images = lists_images


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]
    rows: Sequence[Sequence[Any]]  # a gap is empty text
    place: Callable[[int], str]  # how messages refer to a row

    def column(self, at: int) -> list[Any]:
        return [row[at] for row in self.rows]

    def filled(self, at: int, name: str) -> list[Any]:
        cells = self.column(at)
        for row, cell in enumerate(cells):
            if isinstance(cell, str) and not cell.strip():
                raise DikiError(
                    f"{self.place(row)}: the {name} is missing. Fill it in or delete the row."
                )
        return cells

    def positions(self, columns: Columns) -> dict[str, int]:
        """Find the position of each of `columns` that the table has."""
        found, plain = positions_of(self.header, columns), list(map(_plain, self.header))
        for at in found.values():
            if plain.count(plain[at]) > 1:
                raise DikiError(
                    f"{self.name} has two columns named {self.header[at]!r}. Rename one."
                )
        return found

    def lacking(self, names: Sequence[str], remedy: str) -> str:
        if not (found := listed([name[:40] for name in self.header if name], 20)):
            return f"{self.name} is empty. Give it a header, and a row for each image."
        return f"{self.name} names no {' and '.join(names)}. It has the columns {found}. {remedy}"


def read_delimited(
    file: Path, columns: Columns, is_first_row: Callable[[list[str]], bool]
) -> Table:
    """Read a CSV or TSV file, and find its delimiter and its header.

    The header is the first line that names the first two of `columns`, or else the likeliest line.
    A table of just those two needs no header if `is_first_row` recognises its first row as data.
    """
    text = read_text(file)
    try:
        delimiter, start, header = _find_header(text[:_HEADER_WITHIN], columns, is_first_row)
        lines, rows = [], []
        for line, cells in _lines(text, delimiter):
            if line <= start or (start and cells == header):  # pasted tables repeat the header
                continue
            if any(cells[len(header) :]):
                raise DikiError(
                    f"{file}, line {line}: {len(cells)} cells under {len(header)} columns. "
                    "Put quotes around any cell that holds the separator."
                )
            lines.append(line)
            rows.append((*cells, *[""] * (len(header) - len(cells))))
    except csv.Error as error:
        raise DikiError(f"{file} is not a valid table ({error}). Check its quotes.") from error
    return Table(str(file), header, rows, lambda row: f"{file}, line {lines[row]}")


def read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1) if file.stat().st_size <= MAX_BYTES else None
    except OSError as error:
        raise DikiError(f"Cannot read {file} ({error.strerror}). Check the path.") from error
    if content is None or len(content) > MAX_BYTES:
        raise UnfitTableError(
            f"{file} is over the limit of {MAX_BYTES // 10**6} MB for a table. Keep only the "
            "columns and rows that you need."
        )
    text = from_bytes(content, cp_isolation=["utf_8", "utf_16"], threshold=9).best()
    if text is None:
        raise UnfitTableError(f"{file} is not text in the UTF-8 encoding. Save it as “CSV UTF-8”.")
    return str(text)


def as_seen(cell: object) -> str:
    """Tidy away no-break, doubled and padding spaces, which nobody sees in a spreadsheet."""
    return " ".join(str(cell).replace("\0", " ").split())


def _find_header(
    text: str, columns: Columns, is_first_row: Callable[[list[str]], bool]
) -> tuple[str, int, list[str]]:
    """Return the delimiter, the header's line number (0 if there is none) and the header."""
    needed = dict(islice(columns.items(), 2))
    candidates = []
    for delimiter in _DELIMITERS:
        for line, cells in islice(_lines(text, delimiter, strict=False), _LINES_ABOVE_HEADER):
            if len(positions_of(cells, needed)) == len(needed):
                return delimiter, line, cells
            candidates.append((delimiter, line, cells))
    for delimiter in _DELIMITERS:
        _, first = next(_lines(text, delimiter, strict=False), (0, []))
        if len(first) == 2 and is_first_row(first):
            return delimiter, 0, [spellings[0] for spellings in needed.values()]
    return max(
        candidates,
        key=lambda each: (len(positions_of(each[2], needed)), sum(map(bool, each[2])), -each[1]),
        default=(",", 0, []),
    )


def _lines(text: str, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    stream = io.StringIO(text, newline=None)
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        inner = (line for cell in cells for line in cell.split("\n")[1:])
        if strict and any(line.count(delimiter) >= max(len(cells) - 1, 1) for line in inner):
            raise csv.Error(f"a quoted cell swallows the rows before line {reader.line_num}")
        stripped = [" ".join(cell.strip().splitlines()) for cell in cells]
        if any(stripped):
            yield reader.line_num, stripped


def positions_of(header: Sequence[str], columns: Columns) -> dict[str, int]:
    plain = list(map(_plain, header))
    positions: dict[str, int] = {}
    for name, spellings in columns.items():
        found = (plain.index(each) for each in map(_plain, spellings) if each in plain)
        if free := [at for at in found if at not in positions.values()]:
            positions[name] = free[0]
    return positions


def _plain(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower()) or header
