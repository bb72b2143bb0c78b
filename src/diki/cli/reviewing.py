"""The commands that check data or a task and report on it: inspect, evaluate, audit and export."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from diki.cli import options
from diki.cli.options import Format, open_bank
from diki.cli.reports import show_data, show_evaluation
from diki.cli.terminal import (
    percent,
    printable,
    progress_display,
    show_csv,
    show_json,
    show_table,
)
from diki.export.rows import csv_line
from diki.results import Suspect


def inspect(
    data: options.DataPath,
    multi_label: options.MultiLabel = False,
    every: options.Every = None,
    data_format: options.DataFormat = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    split_column: options.SplitColumn = None,
    group_column: options.GroupColumn = None,
    image_folder: options.ImageFolder = None,
    json: options.Json = False,
) -> None:
    """Show how labelled images are read, and what is left out. It loads no model."""
    from diki.review.inspect import inspect

    report = inspect(
        data,
        multi_label=multi_label,
        every=every,
        data_format=data_format,
        image_column=image_column,
        label_column=label_column,
        split_column=split_column,
        group_column=group_column,
        image_folder=image_folder,
    )
    if json:
        show_json(report.to_dict())
    else:
        show_data(report)


def evaluate(
    bank: options.BankOrFile,
    data: options.DataPath,
    task: options.AskedTask = None,
    against: Annotated[
        str | None, Option(metavar="VERSION", help="Compare with this one, from `diki history`.")
    ] = None,
    report: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="Write a page with the confusions and worst mistakes."),
    ] = None,
    every: options.Every = None,
    data_format: options.DataFormat = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    split_column: options.SplitColumn = None,
    group_column: options.GroupColumn = None,
    image_folder: options.ImageFolder = None,
    skip_unreadable: options.SkipUnreadable = False,
    json: options.Json = False,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
    cache: options.Cache = None,
) -> None:
    """Measure accuracy on labelled images, beside zero-shot."""
    opened = open_bank(bank, device, precision, batch_size, cache)
    with progress_display() as progress:
        result = opened.evaluate(
            data,
            task=task,
            against=against,
            report=report,
            every=every,
            data_format=data_format,
            image_column=image_column,
            label_column=label_column,
            split_column=split_column,
            group_column=group_column,
            image_folder=image_folder,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )
    if json:
        show_json(result.to_dict())
    else:
        show_evaluation(result)


def audit(
    bank: options.BankOrFile,
    task: options.TaskName,
    top: Annotated[
        int | None,
        Option(min=1, metavar="N", help="How many to list. [default: all that look wrong]"),
    ] = None,
    format: options.Rows = Format.table,
    report: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="Write a page with each beside its nearest examples."),
    ] = None,
) -> None:
    """List the examples of a task that are most likely mislabelled."""
    from diki.bank import Bank

    suspects = Bank.open(bank, device="cpu").audit(task, top=top, report=report)
    keys = [field.name for field in fields(Suspect)]
    if format is Format.jsonl:
        for suspect in suspects:
            show_json(suspect.to_dict(), indent=None)
    elif format is Format.csv:
        show_csv(map(csv_line, [keys, *(suspect.to_dict().values() for suspect in suspects)]))
    elif suspects:
        rows = (
            [s.image or "-", s.id, s.label or "-", s.suggested or "-", f"{s.score:.2f}"]
            for s in suspects
        )
        show_table(keys, rows)
    else:
        print("No example is at odds with the others.")


def export(
    bank: options.BankOrFile,
    task: options.TaskName,
    file: Annotated[Path, Argument(metavar="FILE", help="An .onnx or a .safetensors file.")],
    int8: Annotated[
        bool, Option("--int8", help="Store the weights in 8 bits: about a quarter of the size.")
    ] = False,
    check: Annotated[
        Path | None,
        Option(metavar="DATA", help="Compare it with the bank on these labelled images."),
    ] = None,
    min_accuracy: options.MinAccuracy = None,
    max_miss: options.MaxMiss = None,
    data_format: options.DataFormat = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    split_column: options.SplitColumn = None,
    group_column: options.GroupColumn = None,
    image_folder: options.ImageFolder = None,
    skip_unreadable: options.SkipUnreadable = False,
    json: options.Json = False,
    device: options.Device = None,
    precision: Annotated[str, Option(help="The bank's, for --check.")] = "fp32",
    batch_size: options.BatchSize = None,
    cache: options.Cache = None,
) -> None:
    """Write a task as one file: a copy for sharing, or ONNX, which answers without PyTorch."""
    opened = open_bank(bank, device, precision, batch_size, cache)
    with progress_display() as progress:
        report = opened.export(
            task,
            file,
            int8=int8,
            check=check,
            min_accuracy=min_accuracy,
            max_miss=max_miss,
            data_format=data_format,
            image_column=image_column,
            label_column=label_column,
            split_column=split_column,
            group_column=group_column,
            image_folder=image_folder,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )
    if json:
        show_json(report.to_dict())
        return
    print(printable(f"Exported {report.task} to {report.file}: {report.size / 1e6:.1f} MB."))
    print(f"Version: {report.version}. {report.reveals}")
    if report.agreement is not None:
        print(f"Agreement with the bank on {report.images} images: {percent(report.agreement)}.")
    if report.accuracy is not None and report.bank_accuracy is not None:
        accuracy, bank_accuracy = percent(report.accuracy), percent(report.bank_accuracy)
        print(f"Accuracy: {accuracy} for the export, {bank_accuracy} for the bank in {precision}.")
