"""diki export."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from diki.cli import options
from diki.cli.opening import open_bank
from diki.cli.terminal import percent, printable, progress_display, show_json


def export(
    bank: options.BankPath,
    task: options.TaskName,
    file: Annotated[Path, Argument(metavar="FILE.onnx", help="The model to write.")],
    int8: Annotated[
        bool, Option("--int8", help="Store the weights in 8 bits: about a quarter of the size.")
    ] = False,
    check: Annotated[
        Path | None,
        Option(metavar="DATA", help="Compare it with the bank on these labelled images."),
    ] = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    image_folder: options.ImageFolder = None,
    skip_unreadable: options.SkipUnreadable = False,
    json: options.Json = False,
    device: options.Device = None,
    precision: Annotated[str, Option(help="The bank's, for --check.")] = "fp32",
    batch_size: options.BatchSize = None,
    cache: options.Cache = None,
) -> None:
    """Write a task as one ONNX file, which answers without PyTorch."""
    opened = open_bank(bank, device, precision, batch_size, cache)
    with progress_display() as progress:
        report = opened.export(
            task,
            file,
            int8=int8,
            check=check,
            image_column=image_column,
            label_column=label_column,
            group_column=group_column,
            image_folder=image_folder,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )
    if json:
        show_json(report.to_dict())
        return
    print(printable(f"Exported {report.task} to {report.file}: {report.size / 1e6:.1f} MB."))
    if report.agreement is not None:
        print(f"Agreement with the bank on {report.images} images: {percent(report.agreement)}.")
    if report.accuracy is not None and report.bank_accuracy is not None:
        accuracy, bank_accuracy = percent(report.accuracy), percent(report.bank_accuracy)
        print(f"Accuracy: {accuracy} for the export, {bank_accuracy} for the bank in {precision}.")
