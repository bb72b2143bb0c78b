"""diki update."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from diki.cli import options
from diki.cli.opening import open_bank
from diki.cli.reports import show_report
from diki.cli.terminal import progress_display, show_json
from diki.data.labels import label_key
from diki.errors import UsageError
from diki.store.folder import BankFolder


def update(
    bank: options.BankPath,
    task: options.TaskName,
    data: Annotated[
        Path | None,
        Argument(metavar="[DATA]", help="Labelled images to add, or to give a new label."),
    ] = None,
    rename: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="Rename a class, or merge it into another. Repeat it."),
    ] = None,
    drop: Annotated[
        list[str] | None, Option(metavar="CLASS", help="Remove a class and its images. Repeat it.")
    ] = None,
    forget: Annotated[
        list[str] | None,
        Option(metavar="IMAGE_OR_ID", help="Remove an image; its file may be gone. Repeat it."),
    ] = None,
    descriptions: options.Descriptions = None,
    absent_before: Annotated[
        list[str] | None,
        Option(metavar="TAG", help="No earlier image shows this new tag. Repeat it."),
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
    """Teach a task more, or correct it. Its old images are not needed."""
    renames: dict[str, str] = {}
    for old, new in (_old_and_new(each, bank, task) for each in rename or ()):
        if renames.setdefault(old, new) != new:
            raise UsageError(f"The class {old!r} is given two new names. Choose one.")
    opened = open_bank(bank, device, precision, batch_size, cache)
    with progress_display() as progress:
        report = opened.update(
            task,
            data,
            rename=renames,
            drop=drop,
            forget=forget,
            descriptions=descriptions,
            absent_before=absent_before,
            image_column=image_column,
            label_column=label_column,
            group_column=group_column,
            image_folder=image_folder,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )
    if json:
        show_json(report.to_dict())
    else:
        show_report(report)


def _old_and_new(text: str, bank: Path, task: str) -> tuple[str, str]:
    """Where a name holds `=` too, the task's classes say which one parts the two."""
    readings = [(text[:at], text[at + 1 :]) for at, sign in enumerate(text) if sign == "="]
    if len(readings) > 1:
        tasks = BankFolder(bank).describe()
        known = {label_key(name) for each in tasks if each.name == task for name in each.classes}
        readings = [(old, new) for old, new in readings if label_key(old) in known]
    if len(readings) != 1:
        raise UsageError(f"Write --rename as OLD=NEW, with OLD a class of the task, not {text!r}.")
    return readings[0]
