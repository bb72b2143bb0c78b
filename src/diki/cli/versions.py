"""The commands for a task's versions: history and undo. Neither loads a model."""

from datetime import datetime
from typing import Annotated

from typer import Option

from diki.cli import options
from diki.cli.terminal import percent, printable, show_json, show_table


def history(bank: options.BankPath, task: options.TaskName, json: options.Json = False) -> None:
    """List a task's recent versions, the latest first."""
    from diki.store.lone import folder_or_file

    versions = folder_or_file(bank).history(task).versions()
    if json:
        show_json([each.to_dict() for each in versions])
        return
    rows = (
        [
            each.version + " (in use)" * each.current,
            f"{datetime.fromisoformat(each.date).astimezone():%Y-%m-%d %H:%M}",
            each.images or "-",
            "-" if each.accuracy is None else percent(each.accuracy),
            each.change,
        ]
        for each in versions
    )
    show_table(["version", "date", "images", "accuracy", "change"], rows)


def undo(
    bank: options.BankPath,
    task: options.TaskName,
    to: Annotated[
        str | None,
        Option(metavar="VERSION", help="One from `diki history`. [default: the one before]"),
    ] = None,
    json: options.Json = False,
) -> None:
    """Return a task to an earlier version. The present one is kept too."""
    from diki.store.lone import folder_or_file

    version = folder_or_file(bank).undo(task, to)
    if json:
        show_json(version.to_dict())
        return
    accuracy = (
        "" if version.accuracy is None else f", with an accuracy of {percent(version.accuracy)}"
    )
    print(f"{printable(task)} is at version {version.version}{accuracy}.")
