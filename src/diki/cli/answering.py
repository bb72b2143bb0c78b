"""The commands that print predictions: predict, explain and suggest."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from diki import defaults
from diki.cli import options
from diki.cli.options import Format, import_torch, open_bank
from diki.cli.reports import show_summary
from diki.cli.terminal import (
    count_off,
    paths_of,
    printable,
    progress_display,
    show_csv,
    show_json,
    show_table,
)
from diki.errors import DikiError, UsageError
from diki.export.rows import columns, csv_line, csv_row
from diki.results import Prediction

logger = logging.getLogger("diki")
_PAGE = 200  # rows aligned together; a table of any length then takes constant memory
_MANY = 20  # images, from which on the answers are counted up


def predict(
    bank: options.BankOrFile,
    images: options.Images,
    task: options.AskedTask = None,
    label: options.Labels = None,
    template: options.LabelTemplate = None,
    top: Annotated[
        int | None,
        Option(
            min=1, metavar="K", help=f"Labels to list. [default: {defaults.TOP}; in a table, 1]"
        ),
    ] = None,
    min_accuracy: options.MinAccuracy = None,
    max_miss: options.MaxMiss = None,
    every: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            help=f"Between a video's frames. With it, videos in folders count too. "
            f"[default: {defaults.EVERY:g}]",
        ),
    ] = None,
    sort_into: Annotated[
        Path | None, Option(metavar="FOLDER", help="Copy the images into a folder for each label.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write .csv, .jsonl or .parquet. Run again, it goes on."),
    ] = None,
    format: options.Rows = Format.table,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
    cache: options.Cache = None,
) -> None:
    """Label images, or the frames of videos. With no hint, the bank picks the task too."""
    import_torch()
    import torch

    from diki import parallel
    from diki.review.sorting import Sorter

    if out and format is not Format.table and out.suffix.lower() != f".{format}":
        raise UsageError(f"The name {out} gives the format. Leave --format out.")
    if label and len(label) == 1:
        logger.warning("A lone label always wins. Repeat --label for each one.")
    opened = open_bank(bank, device, precision, batch_size, cache)
    sorter = Sorter(sort_into) if sort_into else None
    runs = paths_of(images)
    predictions = opened.iter_predict(
        (sorter.unsorted(paths, videos=every is not None) for paths in runs) if sorter else runs,
        task=task,
        labels=label or None,
        template=template,
        top=top or defaults.TOP,
        min_accuracy=min_accuracy,
        max_miss=max_miss,
        every=every,
        out=out,
    )
    if sorter:
        predictions.on_resumed.append(sorter.copy)

    def handled() -> Iterator[Prediction]:
        for prediction in predictions:
            if sorter:
                sorter.copy(prediction)
            yield prediction

    with parallel.joined(torch.device(opened.device)), closing(predictions):
        is_first = not parallel.rank()
        if out:
            count_off(handled())
        else:
            show_predictions(handled(), format, runners_up=bool(top and top > 1))
    if not is_first:
        return
    if out or len(predictions.tally) >= _MANY:
        show_summary(predictions.summary())
    if sorter:
        print(f"Made {sorter.copied} copies in {printable(str(sort_into))}.", file=sys.stderr)
    if failed := predictions.tally.unreadable:
        raise DikiError(f"{failed} of the images could not be read. Their rows say why.")


def explain(
    bank: options.BankOrFile,
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="Images, or folders of them.")],
    out: Annotated[Path, Option(metavar="FILE.png", help="The picture to write.")],
    task: options.AskedTask = None,
    label: options.Labels = None,
    template: options.LabelTemplate = None,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
) -> None:
    """Draw what speaks for the labels of up to 64 images, beside the nearest examples."""
    opened = open_bank(bank, device, precision, batch_size)
    found = opened.explain(images, task=task, labels=label or None, template=template, out=out)
    show_predictions((each.prediction for each in found), Format.table, runners_up=False)


def suggest(
    bank: options.BankOrFile,
    task: options.TaskName,
    images: options.Images,
    top: Annotated[
        int, Option(min=1, metavar="N", help="How many to pick.")
    ] = defaults.SUGGESTIONS,
    format: options.Rows = Format.table,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
    cache: options.Cache = None,
) -> None:
    """Pick the unlabelled images that would teach a task most."""
    opened = open_bank(bank, device, precision, batch_size, cache)
    with progress_display() as progress:
        chosen = opened.suggest(task, [*chain(*paths_of(images))], top=top, progress=progress)
    show_predictions(chosen, format, runners_up=False)


def show_predictions(predictions: Iterable[Prediction], style: Format, runners_up: bool) -> None:
    if style is Format.jsonl:
        for prediction in predictions:
            show_json(prediction.to_dict(), indent=None)
        return
    extras, predictions = _extra_keys(iter(predictions))
    if style is Format.csv:
        keys = columns(extras)
        show_csv(chain([csv_line(keys)], (csv_row(it.to_dict(), keys) for it in predictions)))
        return
    judged = "accepted" in extras
    while page := list(islice(predictions, _PAGE)):
        places = [
            key for key in ("region", "time") if any(getattr(it, key) is not None for it in page)
        ]
        header = ["image", "task", "label", "score", "novelty", *["accepted"] * judged, *places]
        rows = (_table_row(found, judged, places, runners_up) for found in page)
        show_table([*header, "then" if runners_up else ""], rows)


def _extra_keys(predictions: Iterator[Prediction]) -> tuple[list[str], Iterator[Prediction]]:
    """Find the keys that only some questions have, by peeking at the first readable image."""
    first = []
    for found in predictions:
        first.append(found)
        if found.error is None:
            break
    keys: list[str] = [
        key for key in ("accepted", "labels") if first and key in first[-1].to_dict()
    ]
    return keys, chain(first, predictions)


def _table_row(found: Prediction, judged: bool, places: list[str], runners_up: bool) -> list[str]:
    image = found.image or ""
    if found.error is not None:
        return [image, "-", "error", "-", "-", *["-"] * (judged + len(places)), found.error]
    task, score = found.task or "zero-shot", f"{found.score:.2f}"
    label = f"{found.label}" if found.labels is None else "; ".join(found.labels) or "no tag"
    if found.label is None:
        label, score = "unknown", "-"
    elif found.is_unknown:
        label, score = f"unknown (best guess: {label})", "-"
    elif not found.familiar:  # the bank does not know the image, but the asker named its labels
        task = "unknown (zero-shot)"
    novelty = "" if found.novelty is None else f"{found.novelty:z.2f}"
    accepted = ["yes" if found.accepted else "no"] * judged
    others = ", ".join(f"{entry.label} {entry.score:.2f}" for entry in found.top[1:])
    cells = {
        "region": " ".join(map(str, found.region or ())),
        "time": "" if found.time is None else f"{found.time:.2f}",
    }
    return [
        image,
        task,
        label,
        score,
        novelty,
        *accepted,
        *(cells[key] for key in places),
        others if runners_up else "",
    ]
