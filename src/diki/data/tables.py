"""Cells under a header: the shape that every label file, DataFrame and dataset is brought to."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from diki.errors import DikiError, listed

Headers = Mapping[str, Sequence[str]]  # the part that a column plays, and the names that mean it
Record = Mapping[str, Any]
MAX_BYTES = 100_000_000
GAPS = {"", "nan", "NaN", "NAN", "Nan", "null", "NULL", "N/A", "n/a", "#N/A", "<NA>", "\\N", "?"}
NUMBER = re.compile(r"(-?[\d.]+(e[-+]?\d+)?)?")  # or a gap
BOX = 4  # so many numbers in a row of a list are a box
WAITING = object()  # in place of a label that a tool has yet to be given


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]  # the columns of a `list` have none, and go by their numbers
    rows: Sequence[Sequence[Any]]
    place: Callable[[int], str]  # how messages refer to a row
    format: str = "table"

    @classmethod
    def of(cls, name: str, records: Sequence[Record], format: str = "table") -> "Table":
        header = list(dict.fromkeys(key for record in records for key in record))
        rows = [[record.get(key) for key in header] for record in records]
        return cls(name, header, rows, lambda row: f"{name}, entry {row + 1}", format)

    @property
    def is_export(self) -> bool:
        """Say whether a labelling tool wrote it, so that a row with no label is just not done."""
        is_cloud = any(str(cell).startswith("gs://") for row in self.rows[:1] for cell in row)
        is_tools = self.format not in ("table", "list") or (self.format == "list" and is_cloud)
        return is_tools or not {"annotation_id", "choice"}.isdisjoint(self.header)

    def column(self, at: int) -> list[Any]:
        return [row[at] for row in self.rows]

    def texts(self, at: int) -> list[str]:
        return list(map(as_seen, self.column(at)))

    def filled(self, at: int, name: str) -> list[Any]:
        cells = self.column(at)
        for row, cell in enumerate(cells):
            if cell is None or (isinstance(cell, str) and not cell.strip()):
                raise DikiError(
                    f"{self.place(row)}: the {name} is missing. Fill it in or delete the row."
                )
        return cells

    def positions(self, headers: Headers) -> dict[str, int]:
        """Find the position of each of `headers` that the table has."""
        found, names = positions_of(self.header, headers), list(map(plain, self.header))
        for at in found.values():
            if names.count(names[at]) > 1:
                raise DikiError(
                    f"{self.name} has two columns named {self.header[at]!r}. Rename one."
                )
        return found

    def lacking(self, names: Sequence[str], remedy: str) -> str:
        if not (found := listed([name[:40] for name in self.header if name], 20)):
            return f"{self.name} is empty. Give it a header, and a row for each image."
        return f"{self.name} names no {' and '.join(names)}. It has the columns {found}. {remedy}"


def read_bytes(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            check_size(file, file.stat().st_size)
            check_size(file, len(content := stream.read(MAX_BYTES + 1)))  # a pipe has no size
    except OSError as error:
        raise DikiError(f"Cannot read {file} ({error.strerror}). Check the path.") from error
    return content


def check_size(file: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise DikiError(
            f"{file} is over the limit of {MAX_BYTES // 10**6} MB for a table. Keep only the "
            "columns and rows that you need."
        )


def read_text(file: Path) -> str:
    text = from_bytes(read_bytes(file), cp_isolation=["utf_8", "utf_16"], threshold=9).best()
    if text is None:
        raise DikiError(f"{file} is not text in the UTF-8 encoding. Save it as “CSV UTF-8”.")
    return str(text)


def as_seen(cell: Any) -> str:
    """Write a value as a spreadsheet shows it: a gap is empty, 7.0 is 7, and spaces are single."""
    cell = cell.item() if getattr(cell, "ndim", None) == 0 else cell
    if isinstance(cell, float):
        cell = None if cell != cell else int(cell) if cell.is_integer() else cell
    return "" if cell is None else " ".join(str(cell).replace("\0", " ").split())


def positions_of(header: Sequence[str], headers: Headers) -> dict[str, int]:
    names = list(map(plain, header))
    positions: dict[str, int] = {}
    for part, spellings in headers.items():
        found = (names.index(each) for each in map(plain, spellings) if each in names)
        if free := [at for at in found if at not in positions.values()]:
            positions[part] = free[0]
    return positions


def plain(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower()) or header
