"""A task's file as teaching sees it. Each version is read once, whoever wrote it."""

import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from diki.backbone.encoder import Encoder
from diki.backbone.model import Backbone
from diki.bank import Bank, backbone_of
from diki.data.origins import example_id
from diki.model.examples import Examples
from diki.model.frames import with_frames
from diki.model.pictures import Pictures
from diki.model.retrain import Revised
from diki.model.task import Fitted, Task, fit_task
from diki.results import Suspect, Version
from diki.review.audit import audit
from diki.store.folder import BankFolder, stamp_of
from diki.store.task_file import read_stored, read_task, task_content
from diki.store.writer import Writer

_TAGS = "This task gives a picture several tags. Teach it more with `diki update`."
_NO_EXAMPLES = "This task is of the method diki, which keeps no examples to add to or correct."


@dataclass(eq=False)
class Snapshot:
    """A version of a task's file. `task` is None without a file; `examples`, if unteachable."""

    version: tuple[int, ...] = ()
    task: Task | None = None
    examples: Examples | None = None
    refusal: str | None = None  # why it cannot be taught by hand
    fitted: Fitted | None = None
    _suspects: dict[int, Suspect] | None = None

    @cached_property
    def rows(self) -> dict[str, int]:
        """Each example's row, by its id."""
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
        """Pairs of id and `label_key`. `learn` may have been given a picture under two labels."""
        if not self.examples:
            return set()
        keys = [*self.examples.classes.positions]
        pairs = zip(self.examples.digests.tolist(), self.examples.targets.tolist(), strict=True)
        return {(example_id(digest), keys[target]) for digest, target in pairs}

    @cached_property
    def unpaired(self) -> set[str]:
        """The pictures that the task learned from, and that may be examples with no digest."""
        if not self.examples or self.examples.digests.min() >= 0:
            return set()
        return set(map(example_id, self.examples.other_digests.tolist()))

    @cached_property
    def branch(self) -> str | None:
        """The fingerprint of the branch that new examples must go through."""
        tuning = self.examples.tuning if self.examples else None
        return tuning.branch.fingerprint() if tuning else None

    @property
    def good(self) -> str | None:
        examples = self.examples
        if examples and examples.frames:
            return examples.classes.names[examples.frames.good]
        return self.task.good_name if self.task and self.task.inspection else None

    @property
    def unchanged(self) -> Revised | None:
        return Revised(self.examples, []) if self.examples else None

    def fit(self, backbone: Backbone) -> Fitted | None:
        """Give the result of fitting the task. The file lacks it, so this may fit again."""
        if self.fitted is None and self.examples:
            self.fitted = fit_task(self.examples, backbone)
        return self.fitted

    def suspects(self, backbone: Backbone) -> dict[int, Suspect]:
        if self._suspects is None and self.task and self.examples:
            self._suspects = audit(self.task, self.examples, backbone, None)
        return self._suspects or {}


class TaskFile:
    def __init__(self, bank: Bank, name: str):
        self.name = name
        self._folder, self._backbone = BankFolder(bank.path), backbone_of(bank)
        self._lock = threading.Lock()
        self._snapshot = Snapshot()

    def read(self) -> Snapshot:
        with self._lock, suppress(FileNotFoundError):  # removed since the listing
            if file := self._folder.files().get(self.name):
                if (version := stamp_of(file)) == self._snapshot.version:
                    return self._snapshot
                task = read_task(file, self._backbone)
                if task.classes.multi_label or task.ridge_member is None:
                    refusal = _TAGS if task.classes.multi_label else _NO_EXAMPLES
                    self._snapshot = Snapshot(version, task, refusal=refusal)
                else:
                    stored = read_stored(file, self._backbone)
                    examples = None if stored.refit_refusal else stored.examples
                    self._snapshot = Snapshot(version, stored.task, examples, stored.refit_refusal)
                return self._snapshot
        return Snapshot()

    def whole(self) -> bytes:
        """Write the task anew with its examples, so that it holds no path of this machine."""
        stored = read_stored(file := self._folder.file(self.name), self._backbone)
        if stored.is_copy:
            return file.read_bytes()
        return b"".join(task_content(stored.task, stored.examples, self._backbone).pieces)

    def versions(self) -> list[Version]:
        return self._folder.history(self.name).versions() if self.read().task else []

    def revise(
        self, change: Callable[[Snapshot], Revised | None], deleted: Collection[int] = ()
    ) -> None:
        """Apply `change` to the file under the bank's lock. It gives None if no example is left.

        The images that are `deleted` by the time that it returns also leave the task's history.
        """
        with self._folder.locked():
            before = self.read()
            after = change(before)
            if after and after.examples is not before.examples:
                examples = with_frames(after.examples, Pictures(Encoder(self._backbone)))
                after = after._replace(examples=examples, forgotten=deleted)
                fitted = Writer(self._folder, self._backbone).put(self.name, after, by_hand=True)
                self.read().fitted = fitted
            elif after is None and before.examples:
                self._folder.empty(self.name, deleted)
            else:
                self._folder.forget(self.name, deleted)
