"""Storing a task: a new one, or a change to one that other writers may be changing too."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from diki import parallel
from diki.backbone.model import Backbone
from diki.backbone.record import BackboneRecord
from diki.errors import DikiError
from diki.model.examples import Classes, Examples, example_id
from diki.model.pictures import Pictures
from diki.model.retrain import Revised
from diki.model.task import Fitted, Task, fit_task
from diki.model.trust import Accuracy
from diki.results import Changes, Training
from diki.store.folder import BankFolder, TaskContent, version_of
from diki.store.kept import Copies
from diki.store.task_file import StoredTask, read_stored, task_content

# Given the examples and whether it may train, a change gives the new ones, or None if it must.
Change = Callable[[Examples, bool], Revised | None]
Rename = Callable[[Classes], tuple[Classes, Changes] | None]


class Written(NamedTuple):
    """A task that was stored, and what to report of it."""

    task: Task
    accuracy: Accuracy | None
    warnings: list[str]
    training: Training | None = None
    changes: Changes | None = None
    detection: Mapping[str, Any] = MappingProxyType({})

    @classmethod
    def of(cls, fitted: Fitted) -> "Written":
        warnings, detection = fitted.warnings, fitted.detection
        return cls(fitted.task, fitted.accuracy, warnings, fitted.training, detection=detection)


class Writer:
    def __init__(self, folder: BankFolder, backbone: Backbone):
        self._folder, self._backbone = folder, backbone
        self._record = BackboneRecord.of(backbone.checkpoint)

    def add(
        self, name: str, fitted: Fitted, pictures: Pictures, *, keep: bool, replace: bool
    ) -> Written:
        """Store a new task, and with `keep` the copies of its pictures."""
        content = self._content(fitted, pictures, keep)
        parallel.once(lambda: self._folder.write(name, content, self._record, replace=replace))
        return Written.of(fitted)

    def put(self, name: str, examples: Examples, pictures: Pictures | None = None) -> Fitted:
        """Fit a task to the examples, and store it. Call it under the folder's lock."""
        with self._backbone.hardware.explaining_memory():
            fitted = fit_task(examples, self._backbone)
        self._folder.put(name, self._content(fitted, pictures), self._record)
        return fitted

    def revise(
        self, name: str, change: Change, pictures: Pictures, rename: Rename | None = None
    ) -> Written:
        """Change a task's examples and fit it again, or else `rename` one that cannot be fitted.

        The slow part keeps no other writer waiting. If one was quicker, `change` is applied to its
        result. That is quick unless it must train again, which it may not do under the lock.
        """
        folder, backbone = self._folder, self._backbone

        def attempt(stored: StoredTask, may_train: bool) -> Revised | None:
            examples = stored.with_features
            with backbone.hardware.explaining_memory():
                return None if stored.refit_refusal else change(examples, may_train)

        while True:
            version = version_of(file := folder.file(name))
            revised = attempt(read_stored(file, backbone), True)
            with folder.locked():
                if revised is None or version != version_of(folder.file(name)):
                    if (stored := read_stored(folder.file(name), backbone)).refit_refusal:
                        return self._renamed(name, stored, rename)
                    revised = attempt(stored, False)
                    del stored  # a large task fits in memory twice, and need not fit three times
                if revised:
                    written = Written.of(self.put(name, revised.examples, pictures))
                    return written._replace(
                        warnings=[*revised.warnings, *written.warnings],
                        training=revised.training,
                        changes=revised.changes,
                    )

    def _renamed(self, name: str, stored: StoredTask, rename: Rename | None) -> Written:
        if not (renamed := rename(stored.task.classes) if rename else None):
            raise DikiError(f"{stored.refit_refusal} Nothing was changed.")
        classes, changes = renamed
        after = replace(stored.task, classes=classes)
        self._folder.put(name, task_content(after, stored.examples, self._backbone), self._record)
        return Written(after, None, [], changes=changes)

    def _content(
        self, fitted: Fitted, pictures: Pictures | None, keep: bool | None = None
    ) -> TaskContent:
        digests = {example_id(each): each for each in fitted.examples.digests.tolist()}

        def pixels(identity: str) -> np.ndarray | None:
            if pictures is None or digests[identity] not in pictures:
                return None
            return pictures.image(digests[identity]).pixels

        content = task_content(fitted.task, fitted.examples, self._backbone)
        return content._replace(copies=Copies(digests.keys(), pixels, keep))
