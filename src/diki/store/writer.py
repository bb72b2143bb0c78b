"""Storing a task: a new one, or a change to one that other writers may be changing too."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from diki import parallel
from diki.backbone.model import Backbone
from diki.backbone.record import BackboneRecord
from diki.data.origins import Origins, example_id
from diki.errors import DamagedBankError, DikiError
from diki.model.examples import Classes
from diki.model.forget import Names, names_of
from diki.model.pictures import Pictures
from diki.model.retrain import Revised
from diki.model.task import Fitted, Task, fit_task
from diki.model.trust import Accuracy
from diki.results import Changes, Training
from diki.store.folder import BankFolder, TaskContent, stamp_of
from diki.store.history import Note
from diki.store.kept import Copies
from diki.store.task_file import StoredTask, read_stored, task_content

# Given the task and whether it may train, a change gives the new examples, or None if it must.
Change = Callable[[StoredTask, bool], Revised | None]
Rename = Callable[[Classes], tuple[Classes, Changes] | None]


class Written(NamedTuple):
    """A task that was stored, and what to report of it."""

    task: Task
    accuracy: Accuracy | None
    warnings: list[str]
    training: Training | None = None
    changes: Changes | None = None
    facts: Mapping[str, Any] = MappingProxyType({})  # further fields of the report

    @classmethod
    def of(cls, fitted: Fitted) -> "Written":
        warnings, detection = fitted.warnings, fitted.detection
        return cls(fitted.task, fitted.accuracy, warnings, fitted.training, facts=detection)


class Writer:
    def __init__(self, folder: BankFolder, backbone: Backbone):
        self._folder, self._backbone = folder, backbone
        self._record = BackboneRecord.of(backbone.checkpoint)

    def add(
        self, name: str, fitted: Fitted, pictures: Pictures, *, keep: bool, replace: bool
    ) -> Written:
        """Store a new task, and with `keep` the copies of its pictures."""
        fitted, content = self._with_content(fitted, pictures, keep)
        note = _note(f"Learned with {fitted.task.method}.", fitted)
        parallel.once(
            lambda: self._folder.write(name, content, self._record, note, replace=replace)
        )
        return Written.of(fitted)

    def put(
        self, name: str, revised: Revised, pictures: Pictures | None = None, by_hand: bool = False
    ) -> Fitted:
        """Fit a task to the examples, and store it. Call it under the folder's lock."""
        with self._backbone.hardware.explaining_memory():
            fitted = fit_task(revised.examples, self._backbone)
        fitted, content = self._with_content(fitted, pictures)
        note = _note(str(revised), fitted)._replace(by_hand=by_hand, forgotten=revised.forgotten)
        self._folder.put(name, content, self._record, note)
        return fitted

    def revise(
        self, name: str, change: Change, pictures: Pictures, rename: Rename | None = None
    ) -> Written:
        """Change a task's examples and fit it again, or else `rename` one that cannot be fitted.

        The slow part keeps no other writer waiting. If one was quicker, `change` is applied to its
        result. That is quick unless it must train again, which it may not do under the lock.
        """
        folder, backbone = self._folder, self._backbone

        def attempt(may_train: bool) -> tuple[Task, Revised | None]:
            stored = read_stored(folder.file(name), backbone)
            _ = stored.with_features  # refuses a task that keeps no examples
            with backbone.hardware.explaining_memory():
                return stored.task, None if stored.refit_refusal else change(stored, may_train)

        while True:
            stamp = stamp_of(folder.file(name))
            before, revised = attempt(True)
            with folder.locked():
                if revised is None and (written := self._renamed(name, rename)):
                    return written
                if stamp != stamp_of(folder.file(name)):
                    before, revised = attempt(False)
                if revised:
                    return self._revised(name, before, revised, pictures)

    def earlier_names(self, name: str) -> Names:
        """List the pictures that a task's earlier versions hold, with their names."""
        names: dict[int, Origins] = {}
        for file in self._folder.history(name).earlier():
            with suppress(DamagedBankError, FileNotFoundError):  # such a version goes in any case
                for digest, its in names_of(read_stored(file, self._backbone).examples).items():
                    names[digest] = (*names.get(digest, ()), *its)
        return names

    def _revised(self, name: str, before: Task, revised: Revised, pictures: Pictures) -> Written:
        history = self._folder.history(name)
        versions = history.files().keys()
        written = Written.of(self.put(name, revised, pictures))
        facts = {
            "previous_version": before.version,
            "previous_accuracy": before.record and before.record.accuracy,
            "compared": revised.compared,
            "disagreed": revised.disagreed,
            "versions_deleted": len(versions - history.files().keys()) * bool(revised.forgotten),
        }
        return written._replace(
            warnings=[*revised.warnings, *written.warnings],
            training=revised.training,
            changes=revised.changes,
            facts={**written.facts, **facts},
        )

    def _renamed(self, name: str, rename: Rename | None) -> Written | None:
        """Rename the classes of a task that cannot be fitted. Give None for one that can."""
        stored = read_stored(self._folder.file(name), self._backbone)
        if not stored.refit_refusal:
            return None
        if stored.is_copy or not (renamed := rename(stored.task.classes) if rename else None):
            raise DikiError(f"{stored.refit_refusal} Nothing was changed.")
        classes, changes = renamed
        after = replace(stored.task, classes=classes)
        content = task_content(after, stored.examples, self._backbone)
        self._folder.put(name, content, self._record, Note(str(changes), images=after.images))
        after = replace(after, version=content.version)
        facts = {"previous_version": stored.task.version}
        return Written(after, None, [], changes=changes, facts=facts)

    def _with_content(
        self, fitted: Fitted, pictures: Pictures | None, keep: bool | None = None
    ) -> tuple[Fitted, TaskContent]:
        """Make the task's file, which gives the task its version."""
        digests = {example_id(each): each for each in fitted.examples.digests.tolist()}

        def pixels(identity: str) -> np.ndarray | None:
            if pictures is None or digests[identity] not in pictures:
                return None
            return pictures.image(digests[identity]).pixels

        content = task_content(fitted.task, fitted.examples, self._backbone)
        fitted = replace(fitted, task=replace(fitted.task, version=content.version))
        return fitted, content._replace(copies=Copies(digests.keys(), pixels, keep))


def _note(change: str, fitted: Fitted) -> Note:
    return Note(change, fitted.accuracy.learned if fitted.accuracy else None, fitted.task.images)
