"""diki predict."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from diki import defaults
from diki.cli import options
from diki.cli.opening import open_bank
from diki.cli.options import Format
from diki.cli.predictions import show_predictions
from diki.cli.terminal import paths_of, printable
from diki.errors import DikiError
from diki.results import Prediction


def predict(
    bank: options.BankPath,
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
    min_accuracy: Annotated[
        float | None,
        Option(metavar="P", help="Accept only answers that are right this often, such as 0.95."),
    ] = None,
    sort_into: Annotated[
        Path | None, Option(metavar="FOLDER", help="Copy the images into a folder for each label.")
    ] = None,
    format: options.Rows = Format.table,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
    cache: options.Cache = None,
) -> None:
    """Label images. With no hint, the bank picks the task too."""
    from diki.review.sorting import Sorter

    if label and len(label) == 1:
        logging.getLogger("diki").warning("A lone label always wins. Repeat --label for each one.")
    opened = open_bank(bank, device, precision, batch_size, cache)
    sorter = Sorter(sort_into) if sort_into else None
    predictions = opened.iter_predict(
        sorter.unsorted(paths_of(images)) if sorter else paths_of(images),
        task=task,
        labels=label or None,
        template=template,
        top=top or defaults.TOP,
        min_accuracy=min_accuracy,
    )
    failed = 0

    def handled() -> Iterator[Prediction]:
        nonlocal failed
        for prediction in predictions:
            failed += prediction.error is not None
            if sorter:
                sorter.copy(prediction)
            yield prediction

    show_predictions(handled(), format, runners_up=bool(top and top > 1))
    if sorter:
        print(f"Made {sorter.copied} copies in {printable(str(sort_into))}.", file=sys.stderr)
    if failed:
        raise DikiError(f"{failed} of the images could not be read. Their rows say why.")
