"""Predictions as a table, JSON lines or CSV, written as they arrive."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from diki.cli.options import Format
from diki.cli.terminal import show_csv, show_json, show_table
from diki.results import Prediction

_PAGE = 200  # rows aligned together; a table of any length then takes constant memory


def show_predictions(predictions: Iterable[Prediction], style: Format, runners_up: bool) -> None:
    if style is Format.jsonl:
        for prediction in predictions:
            show_json(prediction.to_dict(), indent=None)
        return
    extras, predictions = _extra_keys(iter(predictions))
    if style is Format.csv:
        keys = ["image", "task", "label", "score", "familiar", "top", "error", "novelty", *extras]
        show_csv(keys, ([_cell(found, key) for key in keys] for found in predictions))
        return
    judged = "accepted" in extras
    header = ["image", "task", "label", "score", "novelty", *["accepted"] * judged]
    rows = (_table_row(found, judged, runners_up) for found in predictions)
    while page := list(islice(rows, _PAGE)):
        show_table([*header, "then" if runners_up else ""], page)


def _extra_keys(predictions: Iterator[Prediction]) -> tuple[list[str], Iterator[Prediction]]:
    """The keys that only some questions have, by the first image that could be read."""
    first = []
    for found in predictions:
        first.append(found)
        if found.error is None:
            break
    keys: list[str] = [
        key for key in ("accepted", "labels") if first and key in first[-1].to_dict()
    ]
    return keys, chain(first, predictions)


def _cell(found: Prediction, key: str) -> object:
    if key == "top":
        return "; ".join(f"{entry.label}: {entry.score:.6f}" for entry in found.top)
    return ";".join(found.labels or ()) if key == "labels" else getattr(found, key)


def _table_row(found: Prediction, judged: bool, runners_up: bool) -> list[str]:
    image = found.image or ""
    if found.error is not None:
        return [image, "-", "error", "-", "-", *["-"] * judged, found.error]
    task, score = found.task or "zero-shot", f"{found.score:.2f}"
    label = f"{found.label}" if found.labels is None else "; ".join(found.labels) or "no tag"
    if found.label is None:
        label, score = "unknown", "-"
    elif not found.familiar and found.task:
        label, score = f"unknown (best guess: {label})", "-"
    elif not found.familiar:  # the bank does not know the image, but the asker named its labels
        task = "unknown (zero-shot)"
    novelty = "" if found.novelty is None else f"{found.novelty:z.2f}"
    accepted = ["yes" if found.accepted else "no"] * judged
    others = ", ".join(f"{entry.label} {entry.score:.2f}" for entry in found.top[1:])
    return [image, task, label, score, novelty, *accepted, others if runners_up else ""]
