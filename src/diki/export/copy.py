"""A task's file for sharing: all that answering reads, and nothing else."""

from dataclasses import replace
from pathlib import Path

from diki.backbone.model import Backbone
from diki.errors import DamagedBankError, DikiError
from diki.model.gate import NeighbourGate
from diki.model.member import Member
from diki.model.task import Task
from diki.model.tuned import TunedMember
from diki.results import ExportReport
from diki.store.atomic import write_whole
from diki.store.contents import COPY_OF, read_header
from diki.store.task_file import task_content


def write_copy(name: str, task: Task, backbone: Backbone, file: Path) -> ExportReport:
    _check_replaceable(file)
    head = replace(task.head, members=tuple(map(_without_hashes, task.head.members)))
    bare = replace(task, digests=task.digests[:0], head=head)
    write_whole(file, task_content(bare, None, backbone, copy_of=task.version).pieces)
    return replace(report_on(name, task, file), size=file.stat().st_size)


def report_on(name: str, task: Task, file: Path) -> ExportReport:
    """Start the report of any export, which says what its file gives away."""
    holds = "the mean and the covariance of the examples' features"
    if isinstance(task.gate, NeighbourGate):
        holds = (
            f"the features and labels of {len(task.gate.targets):,} of the {task.images:,} examples"
        )
    if task.inspection:
        holds += ", and patches of good frames"
    reveals = (
        f"It has no pixels, file names or hashes. To answer, it keeps {holds}. From those, someone "
        "can tell roughly what the images show, and whether a given picture was among them."
    )
    classes = list(task.classes.names)
    return ExportReport(name, str(file), 0, False, classes, version=task.version, reveals=reveals)


def _without_hashes(member: Member) -> Member:
    if not isinstance(member, TunedMember):
        return member
    tuning = member.tuning
    return replace(member, tuning=replace(tuning, digests=tuning.digests[:0], seen=tuning.seen[:0]))


def _check_replaceable(file: Path) -> None:
    """Such a name may also be that of a task with its examples, or of a model's weights."""
    try:
        is_free = not file.exists() or COPY_OF in read_header(file)
    except DamagedBankError:
        is_free = False
    if not is_free:
        raise DikiError(
            f"{file} is there already and is no copy for sharing, so nothing was written. Give "
            "another name."
        )
