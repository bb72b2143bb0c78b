"""The commands that change a bank: learn, update, train and remove; and tasks, which lists it."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from diki import defaults
from diki.cli import options
from diki.cli.options import import_torch, open_bank
from diki.cli.reports import show_report
from diki.cli.terminal import printable, progress_display, show_device, show_json, show_table
from diki.data.file_kinds import has_image_suffix
from diki.data.labels import DEFAULT_TEMPLATE, label_key
from diki.errors import UsageError, listed
from diki.results import LearnReport

_BY_DATA = "by the data's size"
Epochs = Annotated[
    int | None,
    Option(min=1, metavar="N", help=f"Not for ridge. [default: {_BY_DATA}; for diki, 10]"),
]
Size = Annotated[
    int | None,
    Option(min=1, metavar="PIXELS", help="What the branch of diki-plus sees. [default: 98]"),
]
_FRAME_SIZE = "The side that the branch sees or, with a good class, a frame's. [default: 98; 448]"
Good = Annotated[
    str | None,
    Option(metavar="CLASS", help="Look for defects against this class. By default, a lone one."),
]
NoGood = Annotated[bool, Option("--no-good", help="Do not look for defects: no class is good.")]
LearningRate = Annotated[
    float | None, Option(metavar="R", help="Not for ridge. [default: 0.006; for diki, up to 5]")
]
ImagesPerStep = Annotated[
    int | None, Option(min=1, metavar="N", help=f"Not for ridge. [default: {_BY_DATA}]")
]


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
    shots: Annotated[
        int | None, Option(min=1, metavar="N", help="Use at most so many images a class.")
    ] = None,
    epochs: Epochs = None,
    size: Annotated[int | None, Option(min=1, metavar="PIXELS", help=_FRAME_SIZE)] = None,
    learning_rate: LearningRate = None,
    images_per_step: ImagesPerStep = None,
    good: Good = None,
    no_good: NoGood = False,
    every: options.Every = None,
    seed: Annotated[
        int, Option(min=0, metavar="N", help="On one CPU, the same seed gives the same result.")
    ] = 0,
    multi_label: options.MultiLabel = False,
    keep_pictures: Annotated[
        bool, Option("--keep-pictures", help="Keep small copies in the bank, for `diki train`.")
    ] = False,
    data_format: options.DataFormat = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    split_column: options.SplitColumn = None,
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
    from diki.store.lone import folder_or_file

    hardware = Hardware.choose(device, precision, batch_size)
    opened = bank_at(folder_or_file(bank), backbone, hardware, cache)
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
            size=size,
            learning_rate=learning_rate,
            images_per_step=images_per_step,
            seed=seed,
            good=_good(good, no_good),
            every=every,
            multi_label=multi_label,
            keep_pictures=keep_pictures,
            data_format=data_format,
            image_column=image_column,
            label_column=label_column,
            split_column=split_column,
            group_column=group_column,
            image_folder=image_folder,
            replace=replace,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )
    _show(report, "Learned", json)


def tasks(bank: options.BankOrFile, json: options.Json = False) -> None:
    """List a bank's tasks."""
    from diki.store.lone import folder_or_file

    found = folder_or_file(bank).describe()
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
    """Delete a task and its history. The others are untouched."""
    from diki.store.lone import folder_or_file

    folder = folder_or_file(bank)
    folder.remove(name)
    print(f"Removed {printable(name)}.")
    if any(has_image_suffix(file.name) for file in (folder.pictures / name).glob("*")):
        print(f"Its uploaded pictures are still in {printable(str(folder.pictures / name))}.")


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
    branch: Annotated[
        str | None,
        Option(
            metavar="drop|keep",
            help="For a branch that trained on a forgotten image. [default: train it again]",
        ),
    ] = None,
    good: Good = None,
    no_good: NoGood = False,
    every: options.Every = None,
    descriptions: options.Descriptions = None,
    absent_before: Annotated[
        list[str] | None,
        Option(metavar="TAG", help="No earlier image shows this new tag. Repeat it."),
    ] = None,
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
            branch=branch,
            good=_good(good, no_good),
            every=every,
            descriptions=descriptions,
            absent_before=absent_before,
            data_format=data_format,
            image_column=image_column,
            label_column=label_column,
            split_column=split_column,
            group_column=group_column,
            image_folder=image_folder,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )
    _show(report, "Updated", json)


def train(
    bank: options.BankPath,
    task: options.TaskName,
    data: Annotated[
        Path | None,
        Argument(metavar="[DATA]", help="Labelled images, among them any that have moved."),
    ] = None,
    epochs: Epochs = None,
    size: Size = None,
    learning_rate: LearningRate = None,
    images_per_step: ImagesPerStep = None,
    data_format: options.DataFormat = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    split_column: options.SplitColumn = None,
    image_folder: options.ImageFolder = None,
    json: options.Json = False,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
    cache: options.Cache = None,
) -> None:
    """Train a task's branch anew, on all its examples. It needs their pictures."""
    opened = open_bank(bank, device, precision, batch_size, cache)
    with progress_display() as progress:
        report = opened.train(
            task,
            data,
            epochs=epochs,
            size=size,
            learning_rate=learning_rate,
            images_per_step=images_per_step,
            data_format=data_format,
            image_column=image_column,
            label_column=label_column,
            split_column=split_column,
            image_folder=image_folder,
            progress=progress,
        )
    _show(report, "Trained", json)


def _good(name: str | None, no_good: bool) -> str | bool | None:
    if name is not None and no_good:
        raise UsageError("Give either --good or --no-good, not both.")
    return False if no_good else name


def _show(report: LearnReport, verb: str, json: bool) -> None:
    if json:
        show_json(report.to_dict())
    else:
        show_report(report, verb)


def _old_and_new(text: str, bank: Path, task: str) -> tuple[str, str]:
    """Split OLD=NEW. If a name holds `=` too, split where OLD is one of the task's classes."""
    from diki.store.folder import BankFolder

    readings = [(text[:at], text[at + 1 :]) for at, sign in enumerate(text) if sign == "="]
    if len(readings) > 1:
        tasks = BankFolder(bank).describe()
        known = {label_key(name) for each in tasks if each.name == task for name in each.classes}
        readings = [(old, new) for old, new in readings if label_key(old) in known]
    if len(readings) != 1:
        raise UsageError(f"Write --rename as OLD=NEW, with OLD a class of the task, not {text!r}.")
    return readings[0]
