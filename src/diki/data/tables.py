"""Rows of a CSV, TSV or JSON-lines file, as spreadsheets and people save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from diki.errors import DikiError

Columns = Mapping[str, Sequence[str]]  # our name for a column, and the headers that mean it
_DELIMITERS = "\t;,|"
_LINES_ABOVE_HEADER = 30


class Row(NamedTuple):
    line: int
    cells: dict[str, str]
    others: dict[str, str]  # the cells under any other header


class _NoHeaderError(Exception):
    """Its text says where."""


def read_table(
    file: Path,
    columns: Columns,
    *,
    is_first_row: Callable[[list[str]], bool],
    needed: int = 2,
    hint: str = "",
) -> list[Row]:
    """The first `needed` of `columns` must be there and filled; the others may be.

    A table of two columns needs no header if `is_first_row` knows its first row for data.
    """
    text = read_text(file)
    try:
        if file.suffix.lower() == ".jsonl":
            rows = list(_json_rows(file, text, columns, needed))
        else:
            rows = list(_delimited_rows(file, text, columns, needed, is_first_row))
    except _NoHeaderError as error:
        first, second = islice(columns, 2)
        raise DikiError(
            f"{error} names no {first} and {second}. Give it one column called {first!r} and one "
            f"called {second!r}, separated by commas, semicolons or tabs. {hint}".strip()
        ) from None
    except csv.Error as error:
        raise DikiError(f"{file} is not a valid table ({error}). Check its quotes.") from error
    for row in rows:
        for name in islice(columns, needed):
            if not row.cells.get(name):
                raise DikiError(
                    f"{file}, line {row.line}: the {name} is missing. Fill it in or delete the row."
                )
    return rows


def read_text(file: Path) -> str:
    try:
        text = from_bytes(file.read_bytes(), cp_isolation=["utf_8", "utf_16"], threshold=9).best()
    except OSError as error:
        raise DikiError(f"Cannot read {file} ({error.strerror}). Check the path.") from error
    if text is None:
        raise DikiError(f"{file} is not text in the UTF-8 encoding. Save it as “CSV UTF-8”.")
    return str(text)


def _delimited_rows(
    file: Path, text: str, columns: Columns, needed: int, is_first_row: Callable[[list[str]], bool]
) -> Iterator[Row]:
    for delimiter in _DELIMITERS:
        lines = _lines(text, delimiter, strict=False)
        for line, header in islice(lines, _LINES_ABOVE_HEADER):
            positions = column_positions(file, header, columns, needed)
            if positions and sum(map(bool, header)) > 1:
                body = (row for row in _lines(text, delimiter) if row[0] > line)
                return _rows_under(file, header, positions, body)
    for delimiter in _DELIMITERS:
        _, first = next(_lines(text, delimiter, strict=False), (0, []))
        if len(first) == 2 and is_first_row(first):
            positions = dict(zip(columns, range(2), strict=False))
            return _rows_under(file, ["", ""], positions, _lines(text, delimiter))
    raise _NoHeaderError(file)


def _rows_under(
    file: Path, header: list[str], positions: dict[str, int], body: Iterator[tuple[int, list[str]]]
) -> Iterator[Row]:
    others = {at: name for at, name in enumerate(header) if name and at not in positions.values()}
    for line, cells in body:
        if any(cells[len(header) :]):
            raise DikiError(
                f"{file}, line {line}: {len(cells)} cells under {len(header)} columns. "
                "Put quotes around any cell that holds the separator."
            )
        if cells != header:  # tables pasted one under another repeat it
            yield _row(line, cells + [""] * (len(header) - len(cells)), positions, others)


def _row(line: int, cells: list[str], positions: dict[str, int], others: dict[int, str]) -> Row:
    named = {name: cells[at] for name, at in positions.items()}
    return Row(line, named, {name: cells[at] for at, name in others.items()})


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


def _json_rows(file: Path, text: str, columns: Columns, needed: int) -> Iterator[Row]:
    for line, content in enumerate(io.StringIO(text, newline=None), 1):
        if not content.strip():
            continue
        try:
            record = {k: v for k, v in json.loads(content).items() if v is not None}
        except (ValueError, AttributeError) as error:
            raise DikiError(f"{file}, line {line}: not a JSON object. Correct it.") from error
        positions = column_positions(file, list(record), columns, needed)
        values = list(record.values())
        if not positions or any(isinstance(values[at], dict) for at in [*positions.values()][:2]):
            raise _NoHeaderError(f"{file}, line {line},")
        others = {at: name for at, name in enumerate(record) if at not in positions.values()}
        yield _row(line, [str(value).strip() for value in values], positions, others)


def column_positions(
    file: Path | str, header: list[str], columns: Columns, needed: int
) -> dict[str, int]:
    """Where each column is, or nothing if this row is not the header."""
    plain = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    positions: dict[str, int] = {}
    for name, spellings in columns.items():
        found = (plain.index(spelling) for spelling in spellings if spelling in plain)
        free = [at for at in found if at not in positions.values()]
        if free:
            positions[name] = free[0]
    if not all(name in positions for name in islice(columns, needed)):
        return {}
    for at in positions.values():
        if plain.count(plain[at]) > 1:
            raise DikiError(f"{file} has two columns named {header[at]!r}. Rename one.")
    return positions
