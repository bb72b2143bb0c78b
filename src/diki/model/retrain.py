"""Training a stored task again. It keeps no pixels, so its pictures must first be found.

A picture is known by its pixels, wherever it lies: in a set that the user gives, in the bank under
its id, or in a place that it was learned from.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from diki.data.labelled import LabelledSet
from diki.data.origins import example_id
from diki.data.video import is_on_disk
from diki.errors import MissingPicturesError
from diki.model.examples import Examples
from diki.model.groups import find_groups
from diki.model.learn import fit_and_train
from diki.model.pictures import Pictures
from diki.model.training import Effort
from diki.model.tuned import Tuning, with_branch, without_branch
from diki.model.update import Updated, with_digests
from diki.results import Changes, Training

BRANCH_CHOICES = ("drop", "keep")


class Revised(NamedTuple):
    """A task's examples after a call, and what to report of it."""

    examples: Examples
    warnings: list[str]
    training: Training | None = None
    changes: Changes | None = None
    forgotten: Collection[int] = ()
    compared: int = 0
    disagreed: int = 0
    said: str = ""  # what changed, if it was neither the examples nor a training

    def __str__(self) -> str:
        """Say what changed, for the task's history."""
        said = [str(self.changes)] if self.changes else []
        said += [f"Training: {self.training.outcome}."] if self.training else []
        return " ".join(said) or self.said


class Retraining:
    """One call's training. It keeps the result, so a task that changed meanwhile costs little."""

    def __init__(
        self,
        pictures: Pictures,
        folders: Sequence[Path],
        effort: Effort,
        data: LabelledSet | None = None,
    ):
        """`folders` are those of the bank in which a picture's file is named by its id."""
        self._pictures, self._folders, self._effort, self._data = pictures, folders, effort, data
        self._given: set[int | None] = set()
        self._tuning: Tuning | None = None
        self._training: Training | None = None

    def _has_result_for(self, examples: Examples) -> bool:
        """A branch that trained on an image that has gone since must not be stored."""
        trained_on = set(self._tuning.digests.tolist()) if self._tuning else set()
        return self._training is not None and trained_on <= set(examples.digests.tolist())

    def applied(self, examples: Examples, may_train: bool) -> Revised | None:
        """Give the examples a new branch, or none. Without `may_train`, None means that it must."""
        if not (may_train or self._has_result_for(examples)):
            return None
        pictures, depth = self._pictures, self._pictures.backbone.depth
        effort = self._effort.over(examples.tuning.effort) if examples.tuning else self._effort
        examples = without_branch(self._at_hand(examples), "diki-plus")
        if not examples.has_head_parts(depth):
            examples = replace(examples, features=pictures.frozen(examples.digests))
        if not self._has_result_for(examples):
            fitted = fit_and_train(
                pictures, *find_groups(examples, examples.head_shares(depth)), effort
            )
            self._tuning, self._training = fitted.examples.tuning, fitted.training
        if self._tuning:
            examples = with_branch(examples, self._tuning, pictures)
        others = len(self._given - {None, *examples.digests.tolist()})
        warning = (
            f"{others} of the given images are not among the task's, and were not used. Add them "
            "with `diki update`, and train again."
        )
        return Revised(examples, [warning] if others else [], self._training)

    def after(self, updated: Updated, choice: str | None, may_train: bool) -> Revised | None:
        """Finish an update. A branch that trained on a forgotten image goes, unless it is kept.

        With no `choice`, a new one is trained, which takes the pictures.
        """
        examples, changes, warnings, unforgotten, forgotten, _ = updated
        result = Revised(examples, warnings, changes=changes, forgotten=forgotten)
        if unforgotten and choice == "drop":
            return result._replace(examples=without_branch(examples))
        if unforgotten and choice is None:
            try:
                revised = self.applied(examples, may_train)
            except MissingPicturesError as error:
                raise MissingPicturesError(
                    f"The task's branch trained on {unforgotten} of the images to forget, so it "
                    "must be trained again.",
                    error.missing,
                    "Give them as DATA. Or add --branch drop, which leaves the frozen head, or "
                    "--branch keep, which leaves a trace of the images in it.",
                ) from None
            return revised and result._replace(examples=revised.examples, training=revised.training)
        if changes.removed or unforgotten:
            return result._replace(warnings=[*warnings, *_report_traces(examples)])
        return result

    def _at_hand(self, examples: Examples) -> Examples:
        """Read every example's picture, or name those that cannot be found."""
        pictures, view = self._pictures, examples.preprocessing
        if self._data and not self._given:
            found = pictures.decode(self._data.images, range(len(self._data)), view)
            self._given = {each.digest for each in found.values()}
        in_bank, origins = defaultdict(list), examples.origins_by_digest()
        for file in (file for folder in self._folders for file in folder.glob("*")):
            in_bank[file.stem].append(str(file))
        places = {
            each: [*in_bank[example_id(each)], *(it.path for it in origins.get(each, ()))]
            for each in (*origins, *examples.other_digests.tolist())
        }
        while files := [its.pop(0) for each, its in places.items() if its and each not in pictures]:
            files = [file for file in files if is_on_disk(file)]
            pictures.decode(files, range(len(files)), view)

        examples = with_digests(examples, pictures, pictures.features_like)
        is_missing = torch.tensor([each not in pictures for each in examples.digests.tolist()])
        missing = examples.take(is_missing).shown()
        if missing:
            raise MissingPicturesError(
                "Training needs the picture of every example.",
                missing,
                "Give a labelled set that holds them, or forget them with `diki update --forget`.",
            )
        return examples


def _report_traces(examples: Examples) -> list[str]:
    if not (tuning := examples.tuning):
        return []
    gone = len(tuning.digests) - len(tuning.trained_on(examples.digests.tolist()))
    warning = (
        f"The branch trained on {gone} images that the task no longer has. It stays as it is, with "
        "their hashes. To be rid of that too, run `diki train`."
    )
    return [warning] if gone else []
