"""The arguments that several commands take, and the bank that they open."""

import gc
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from diki.cli.terminal import show_device

_HARDWARE = "[default: the fastest here]"
if TYPE_CHECKING:
    from diki.bank import Bank


class Format(StrEnum):
    table = "table"
    jsonl = "jsonl"
    csv = "csv"


BankPath = Annotated[Path, Argument(metavar="BANK", help="The bank's folder.")]
BankOrFile = Annotated[Path, Argument(metavar="BANK", help="The bank's folder, or a task's file.")]
DataPath = Annotated[
    Path,
    Argument(
        metavar="DATA", help="A folder or zip of class folders, or a table of path and label."
    ),
]
TaskName = Annotated[str, Argument(metavar="TASK", help="The task's name.")]
Images = Annotated[
    list[str],
    Argument(metavar="IMAGE_OR_FOLDER...", help="Give - to read paths from standard input."),
]
Rows = Annotated[Format, Option("--format", help="table, jsonl or csv.")]
AskedTask = Annotated[str | None, Option("--task", metavar="NAME", help="Ask this task alone.")]
Labels = Annotated[
    list[str] | None,
    Option("--label", metavar="TEXT", help="A label to choose from, taught or not. Repeat it."),
]
LabelTemplate = Annotated[
    str | None, Option("--template", metavar="T", help="The prompt for each --label, with {}.")
]
BackboneName = Annotated[
    str | None,
    Option(
        "--backbone",
        metavar="ID_OR_FOLDER",
        help="SigLIP, CLIP, DINOv2 or ViT: a hub id or a folder.",
    ),
]
Descriptions = Annotated[
    Path | None,
    Option(
        "--descriptions",
        metavar="FILE",
        help="A table of label and description, for opaque class names.",
    ),
]
DataFormat = Annotated[
    str | None,
    Option("--data-format", metavar="NAME", help="Pick one of the readings that a refusal lists."),
]
SplitColumn = Annotated[
    str | None,
    Option(
        "--split-column",
        metavar="NAME[=VALUE]",
        help="A table's column of splits, or the value in it to hold out; or none.",
    ),
]
ImageColumn = Annotated[
    str | None, Option("--image-column", metavar="NAME", help="A table's column of paths or ids.")
]
LabelColumn = Annotated[
    str | None, Option("--label-column", metavar="NAME", help="A table's column of labels.")
]
GroupColumn = Annotated[
    str | None,
    Option(
        "--group-column",
        metavar="NAME",
        help="A table's column of patients, parts or videos; or none.",
    ),
]
ImageFolder = Annotated[
    Path | None, Option("--image-folder", metavar="FOLDER", help="Where a table's images lie.")
]
MultiLabel = Annotated[bool, Option("--multi-label", help="An image has any number of tags.")]
Cache = Annotated[
    Path | None,
    Option(
        "--cache",
        metavar="FOLDER",
        help="Keep features here, for any bank to use again: 16 kB an image, or 0.4 MB an "
        "inspected frame. It is never pruned.",
    ),
]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="Go on without images that cannot be read.")
]
Every = Annotated[
    float | None,
    Option("--every", metavar="SECONDS", help="Read videos too, and take a frame this often."),
]
MinAccuracy = Annotated[
    float | None,
    Option(
        "--min-accuracy",
        metavar="P",
        help="Accept only answers whose label is right this often, such as 0.95.",
    ),
]
MaxMiss = Annotated[
    float | None,
    Option(
        "--max-miss",
        metavar="P",
        help="Accept a part as good only so that at most this share of defects passes.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str | None, Option("--device", help=f"cpu, cuda, cuda:N or mps. {_HARDWARE}")]
Precision = Annotated[
    str | None,
    Option(
        "--precision",
        help=f"fp32, bf16 or fp16. {_HARDWARE} Or int8, faster on a CPU and nearly as exact.",
    ),
]
BatchSize = Annotated[
    int | None,
    Option(
        "--batch-size",
        min=1,
        metavar="N",
        help="Images in one pass. It halves if memory runs out. "
        "[default: 8 on a CPU, 32 on MPS, 128 on CUDA]",
    ),
]


def import_torch() -> None:
    """Import torch hidden from the garbage collector, whose scans cost a quarter of start-up."""
    if "torch" not in sys.modules:
        gc.disable()
        try:
            import torch  # noqa: F401
        finally:
            gc.freeze()
            gc.enable()


def open_bank(
    path: Path,
    device: str | None,
    precision: str | None,
    batch_size: int | None,
    cache: Path | None = None,
) -> "Bank":
    import_torch()
    from diki.bank import Bank

    bank = Bank.open(path, device=device, precision=precision, batch_size=batch_size, cache=cache)
    show_device(bank.device)
    return bank
