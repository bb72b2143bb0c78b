"""A task's file as teaching sees it: read once for each version, whoever wrote that."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from diki.bank import Bank, backbone_of, store_examples
from diki.fit.derive import derive
from diki.fit.edit import rows_of_examples
from diki.fit.outcome import Outcome
from diki.results import Suspect
from diki.review.audit import audit
from diki.store.folder import BankFolder, version_of
from diki.store.reading import read_task, read_whole
from diki.task.base import Task
from diki.task.examples import Examples, example_id

_TAGS = "This task gives a picture several tags. Teach it more with `diki update`."
_NO_EXAMPLES = "This task is of the method diki, which keeps no examples to add to or correct."


@dataclass(eq=False)
class Snapshot:
    """With no file, it has no task. A task that cannot be taught by hand has no examples."""

    version: tuple[int, ...] = ()
    task: Task | None = None
    examples: Examples | None = None
    refusal: str | None = None  # why it cannot be taught by hand
    outcome: Outcome | None = None

    @cached_property
    def rows(self) -> dict[str, int]:
        """Of the examples, by id."""
        digests = self.examples.digests.tolist() if self.examples else []
        return {example_id(digest): row for row, digest in enumerate(digests)}

    @cached_property
    def labels(self) -> dict[str, str]:
        if not self.examples:
            return {}
        names, targets = self.examples.classes.names, self.examples.targets.tolist()
        return {identity: names[targets[row]] for identity, row in self.rows.items()}

    @cached_property
    def labelled(self) -> set[tuple[str, str]]:
        """Each id with a `label_key`. `learn` may have been given one picture under two labels."""
        rows = rows_of_examples(self.examples) if self.examples else []
        return {(example_id(row.digest), key) for row in rows for key in row.labels}

    @cached_property
    def unpaired(self) -> set[str]:
        """Pictures that a task of format 1 learned from, and that may be among its examples."""
        if not self.examples or self.examples.digests.min() >= 0:
            return set()
        return set(map(example_id, self.examples.unkept.tolist()))

    @cached_property
    def branch(self) -> str | None:
        """The fingerprint of the branch that new examples must go through."""
        tuning = self.examples.tuning if self.examples else None
        return tuning.branch.fingerprint() if tuning else None

    @cached_property
    def suspects(self) -> dict[int, Suspect]:
        return audit(self.task, self.examples, None) if self.task and self.examples else {}


class TaskFile:
    def __init__(self, bank: Bank, name: str):
        self.name = name
        self._bank, self._folder, self._backbone = bank, BankFolder(bank.path), backbone_of(bank)
        self._lock = threading.Lock()
        self._snapshot = Snapshot()

    def read(self) -> Snapshot:
        with self._lock, suppress(FileNotFoundError):  # removed since the listing
            if file := self._folder.files().get(self.name):
                if (version := version_of(file)) == self._snapshot.version:
                    return self._snapshot
                task = read_task(file, self._backbone)
                if task.classes.multi_label or task.member is None:
                    refusal = _TAGS if task.classes.multi_label else _NO_EXAMPLES
                    self._snapshot = Snapshot(version, task, refusal=refusal)
                else:
                    task, examples, _, why = read_whole(file, self._backbone)
                    self._snapshot = Snapshot(version, task, None if why else examples, why)
                return self._snapshot
        return Snapshot()

    def for_sharing(self) -> bytes:
        """In the newest format, which holds no path, whatever format it is stored in."""
        content = read_whole(self._folder.file(self.name), self._backbone).content(self._backbone)
        return b"".join(content.pieces)

    def outcome(self) -> Outcome | None:
        """What learning it reported. The file does not keep that, so it may be worked out again."""
        snapshot = self.read()
        if snapshot.outcome is None and snapshot.examples:
            snapshot.outcome = derive(snapshot.examples, self._backbone)
        return snapshot.outcome

    def revise(self, change: Callable[[Snapshot], Examples | None]) -> None:
        """No other process writes in between. With no examples left, the file goes."""
        with self._folder.locked():
            before = self.read()
            if (after := change(before)) is before.examples:
                return
            if after is None:
                self._folder.file(self.name).unlink()
                return
            outcome = store_examples(self._bank, self.name, after)
            self.read().outcome = outcome
