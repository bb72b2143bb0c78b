"""Predictions as rows of text. In a spreadsheet, numbers stay numbers and text stays text."""

import csv
import io
from collections.abc import Iterable, Mapping
from typing import Any

from diki.data.labels import spreadsheet_text
from diki.results import Prediction

Row = Mapping[str, Any]


def columns(optional: Iterable[str]) -> list[str]:
    """List the keys of a prediction in CSV. `optional` are those that only some questions have."""
    first = ["image", "task", "label", "score", "familiar", "top", "error", "novelty"]
    return [*first, *optional, "region", "time", "version"]


def csv_row(row: Row, keys: Iterable[str]) -> str:
    return csv_line(_joined(key, row.get(key)) for key in keys)


def csv_line(values: Iterable[object]) -> str:
    return line_of_cells(map(_cell, values))


def line_of_cells(cells: Iterable[str]) -> str:
    """Write one line of cells that are text already, without its end."""
    # The writer quotes only the line ends that it writes itself, so it must be given both.
    csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(cells)
    return line.getvalue().removesuffix("\r\n")


def prediction_in(row: Row) -> Prediction:
    """Read back who answered what for which image, from a row of any format."""

    def text(key: str) -> str | None:
        cell = row.get(key) or None
        return cell[1:] if cell and cell == spreadsheet_text(cell[1:]) else cell

    def holds(key: str) -> bool:
        return str(row.get(key)).lower() == "true"

    def number(key: str) -> float | None:
        return None if row.get(key) in (None, "") else float(row[key])

    if isinstance(labels := row.get("labels"), str):
        labels = filter(None, (text("labels") or "").split(";"))
    return Prediction(
        image=text("image"),
        task=text("task"),
        label=text("label"),
        familiar=holds("familiar"),
        error=text("error"),
        novelty=number("novelty"),
        accepted=None if row.get("accepted") in (None, "") else holds("accepted"),
        labels=None if labels is None else tuple(labels),
        time=number("time"),
        version=text("version"),
    )


def _joined(key: str, value: Any) -> object:
    if not isinstance(value, list):
        return value
    if key == "top":
        return "; ".join(f"{entry['label']}: {entry['score']:.6f}" for entry in value)
    return (";" if key == "labels" else " ").join(map(str, value))


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:z.6f}"
    return spreadsheet_text("" if value is None else str(value))
