"""learn, evaluate, tasks and remove."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from diki import defaults
from diki.cli import options
from diki.cli.opening import import_torch, open_bank
from diki.cli.reports import show_evaluation, show_report
from diki.cli.terminal import printable, progress_display, show_device, show_json, show_table
from diki.data.formats import has_image_suffix
from diki.data.labels import DEFAULT_TEMPLATE
from diki.errors import listed
from diki.store.folder import BankFolder


def learn(
    bank: options.BankPath,
    data: options.DataPath,
    task: Annotated[
        str | None, Option(metavar="NAME", help="The task's name. [default: the data's name]")
    ] = None,
    val: Annotated[
        Path | None, Option(metavar="DATA", help="Measure on these images, not on those of DATA.")
    ] = None,
    method: Annotated[str, Option(help="diki-plus, ridge (fastest) or diki.")] = defaults.METHOD,
    backbone: options.BackboneName = None,
    template: Annotated[
        str, Option(metavar="T", help="The prompt, with {} for the class name.")
    ] = DEFAULT_TEMPLATE,
    descriptions: options.Descriptions = None,
    shots: Annotated[int | None, Option(min=1, help="Use at most so many images a class.")] = None,
    epochs: Annotated[
        int | None, Option(min=1, help="Not for ridge. [default: 4; for diki, 10]")
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="Not for ridge. [default: 0.01; for diki, up to 5]")
    ] = None,
    images_per_step: Annotated[
        int | None, Option(min=1, help="[default: 16 to 128, by the data's size]")
    ] = None,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same result.")] = 0,
    multi_label: Annotated[
        bool, Option("--multi-label", help="An image has any number of tags. It uses ridge.")
    ] = False,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    image_folder: options.ImageFolder = None,
    replace: Annotated[bool, Option("--replace", help="Replace a task of that name.")] = False,
    skip_unreadable: options.SkipUnreadable = False,
    json: options.Json = False,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
    cache: options.Cache = None,
) -> None:
    """Learn a task from labelled images. The bank is made if it is new."""
    import_torch()
    from diki import parallel
    from diki.backbone.hardware import Hardware
    from diki.bank import bank_at

    hardware = Hardware.choose(device, precision, batch_size)
    opened = bank_at(BankFolder(bank), backbone, hardware, cache)
    show_device(opened.device)
    with parallel.joined(hardware.device), progress_display() as progress:
        report = opened.learn(
            data,
            task=task,
            val=val,
            method=method,
            template=template,
            descriptions=descriptions,
            shots=shots,
            epochs=epochs,
            learning_rate=learning_rate,
            images_per_step=images_per_step,
            seed=seed,
            multi_label=multi_label,
            image_column=image_column,
            label_column=label_column,
            group_column=group_column,
            image_folder=image_folder,
            replace=replace,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )
    if json:
        show_json(report.to_dict())
    else:
        show_report(report)


def evaluate(
    bank: options.BankPath,
    data: options.DataPath,
    task: options.AskedTask = None,
    report: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="Write a page with the confusions and worst mistakes."),
    ] = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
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
            report=report,
            image_column=image_column,
            label_column=label_column,
            group_column=group_column,
            image_folder=image_folder,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )
    if json:
        show_json(result.to_dict())
    else:
        show_evaluation(result)


def tasks(bank: options.BankPath, json: options.Json = False) -> None:
    """List a bank's tasks."""
    found = BankFolder(bank).describe()
    if json:
        show_json([task.to_dict() for task in found])
        return
    rows = [
        [
            task.name,
            (task.method or "unusable") + ", multi-label" * task.multi_label,
            task.images or "-",
            listed(task.classes, 4),
        ]
        for task in found
    ]
    show_table(["task", "method", "images", "classes"], rows)


def remove(bank: options.BankPath, name: Annotated[str, Argument(help="The task.")]) -> None:
    """Delete a task. The others are untouched."""
    folder = BankFolder(bank)
    folder.remove(name)
    print(f"Removed {printable(name)}.")
    if any(has_image_suffix(file.name) for file in (folder.pictures / name).glob("*")):
        print(f"Its uploaded pictures are still in {printable(str(folder.pictures / name))}.")
