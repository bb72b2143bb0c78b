"""What a task made of an update's images before it learned them, as a check on their labels."""

from typing import NamedTuple

import torch
from torch import Tensor

from diki.data.labels import label_key
from diki.model.examples import Examples
from diki.model.learn import probabilities_for
from diki.model.pictures import Pictures
from diki.model.task import Task
from diki.model.trust import interval
from diki.model.update import Updated

_BY_CHANCE = 0.01


class Disagreement(NamedTuple):
    compared: int = 0
    disagreed: int = 0
    warnings: tuple[str, ...] = ()


def disagreement(task: Task, updated: Updated, pictures: Pictures) -> Disagreement:
    """Ask the task as it was about the given images. A class that is new to it is no test."""
    examples = updated.examples
    became = _became(task, examples, updated.changes.renamed)
    wanted = examples.targets
    if wanted.ndim == 1:
        wanted = wanted[:, None] == became.any(0).nonzero()[:, 0]
    else:
        wanted = wanted[:, became.any(0)]
    is_test = torch.isin(examples.digests, torch.tensor(updated.given, dtype=torch.long))
    is_test &= wanted.any(1) | (examples.classes.multi_label and bool(became.any()))
    rows, found = probabilities_for(task, examples.take(is_test), pictures)
    if not len(rows):
        return Disagreement()
    chosen = found >= 0.5
    if not (task.classes.multi_label or task.classes.only_one):
        chosen = found.argmax(1, keepdim=True) == torch.arange(len(task.classes))
    answers = (chosen.float() @ became.float() > 0)[:, became.any(0)]
    differs = (answers != wanted[is_test][rows]).any(1)
    is_new = ~torch.isin(examples.digests[is_test][rows], task.digests)
    return Disagreement(len(rows), int(differs.sum()), _report(task, differs[is_new]))


def _became(task: Task, after: Examples, renamed: dict[str, str]) -> Tensor:
    """Mark the class that each earlier one has become: (earlier classes, present classes)."""
    names = (renamed.get(name, name) for name in task.classes.names)
    positions = [after.classes.positions.get(label_key(name), -1) for name in names]
    return torch.tensor(positions)[:, None] == torch.arange(len(after.classes))


def _report(task: Task, differs: Tensor) -> tuple[str, ...]:
    """Warn if the task's own mistakes cannot explain so many. Corrections are not among them."""
    if not differs.any() or not (record := task.record) or (accuracy := record.accuracy) is None:
        return ()
    from scipy.stats import binom

    most_wrong = 1 - interval(accuracy, record.groups)[0]
    if binom.sf(int(differs.sum()) - 1, len(differs), most_wrong) >= _BY_CHANCE:
        return ()
    return (
        f"The task disagreed with {int(differs.sum())} of the {len(differs)} new images' labels, "
        f"though it got {accuracy:.0%} of its own examples right. Unless these are hard cases, "
        "check them with `diki audit`, or take the update back with `diki undo`.",
    )
