"""Predictions as a table, JSON lines or CSV, written as they arrive."""

import csv
import sys
from collections.abc import Iterable
from enum import StrEnum
from itertools import islice

from diki.cli.terminal import show_json, show_table
from diki.data.labels import spreadsheet_text
from diki.results import Prediction

_PAGE = 200  # rows aligned together; a table of any length then takes constant memory


class Format(StrEnum):
    table = "table"
    jsonl = "jsonl"
    csv = "csv"


def show_predictions(predictions: Iterable[Prediction], style: Format, runners_up: bool) -> None:
    if style is Format.jsonl:
        for prediction in predictions:
            show_json(prediction.to_dict(), indent=None)
    elif style is Format.csv:
        _show_csv(predictions)
    else:
        rows = (_table_row(prediction, runners_up) for prediction in predictions)
        while page := list(islice(rows, _PAGE)):
            show_table(["image", "task", "label", "score", "then" if runners_up else ""], page)


def _table_row(found: Prediction, runners_up: bool) -> list[str]:
    image = found.image or ""
    if found.error is not None:
        return [image, "-", "error", "-", found.error]
    task, label = found.task or "zero-shot", f"{found.label}"
    if not found.familiar and found.task:
        label = f"unknown (best guess: {label})"
    elif not found.familiar:  # the bank does not know the image, but the asker named its labels
        task = "unknown (zero-shot)"
    others = ", ".join(f"{entry.label} {entry.score:.2f}" for entry in found.top[1:])
    return [image, task, label, f"{found.score:.2f}", others if runners_up else ""]


def _show_csv(predictions: Iterable[Prediction]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["image", "task", "label", "score", "familiar", "top", "error"])
    for found in predictions:
        score = "" if found.score is None else f"{found.score:.6f}"
        familiar = "" if found.familiar is None else str(found.familiar).lower()
        top = "; ".join(f"{entry.label}: {entry.score:.6f}" for entry in found.top)
        cells = [found.image, found.task, found.label, score, familiar, top, found.error]
        writer.writerow([spreadsheet_text(cell or "") for cell in cells])
