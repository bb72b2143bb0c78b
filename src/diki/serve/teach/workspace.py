"""A bank while it is taught by hand: its tasks, their quota, and the thread that learns."""

import logging
import threading
import time
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from typing import Any

from filelock import FileLock, Timeout

from diki.backbone.encoder import Encoder
from diki.bank import Bank, remember_recent
from diki.data.images import Preprocessing
from diki.data.labels import folded
from diki.defaults import QUOTA_GB
from diki.errors import ConflictError, DamagedBankError, DikiError, NotFoundError, QuotaError
from diki.serve.teach.catalogue import CATALOGUE, Catalogue, Entry, destroy, picture_files
from diki.serve.teach.contents import CurrentContents
from diki.serve.teach.editor import Done, Editor, Meaning
from diki.serve.teach.history import Place
from diki.serve.teach.learner import UNLEARNED, Learner
from diki.serve.teach.snapshot import TaskFile
from diki.serve.teach.trainer import Trainer
from diki.serve.teach.views import TaskViews
from diki.store.folder import BankFolder, checked_name

logger = logging.getLogger("diki")
MAX_PICTURES = 20_000  # in one task, with its inbox
_RETRY_SECONDS = 5
_COVERS = 6


class OpenTask:
    def __init__(self, bank: Bank, name: str, encoder: Encoder, turn: threading.Lock):
        self.name = name
        self.catalogue = Catalogue(
            BankFolder(bank.path).pictures / name, encoder.backbone.preprocessing
        )
        self.contents = CurrentContents(
            self.catalogue, TaskFile(bank, name), encoder.backbone.whole_picture
        )
        self.learner = Learner(self.contents, encoder)
        self.editor = Editor(self.contents, self.learner)
        self.training = Trainer(self.contents, self.learner, bank, turn)
        self.views = TaskViews(self.contents, encoder)
        self.problem: str | None = None  # why the learner cannot go on
        self._opened = time.time_ns()

    def has_work_of_its_own(self) -> bool:
        """Say whether the catalogue makes this a task even without a file. A damaged one does."""
        catalogue = self.catalogue
        with suppress(DamagedBankError):
            return bool(catalogue.pictures or catalogue.has_flag(UNLEARNED) or catalogue.unlisted())
        return True

    def state(self) -> dict[str, Any]:
        """Describe the task without waiting for any learning, so that a page can poll it."""
        contents = self.contents()
        stored = contents.stored
        covers: dict[Place, list[str]] = {name: [] for name in (None, *contents.counts)}
        for identity, place in reversed(contents.places.items()):
            covers[place].append(identity)
        steps = reversed(self.editor.history.steps().items())
        keys = {name: key for key, name in enumerate(self.contents.number_keys(contents), 1)}
        return {
            "name": self.name,
            "version": f"{self._opened:x}-{contents.version}",
            "learned": f"{hash(stored.version) % 2**64:x}" if stored.task else None,
            "refusal": stored.refusal,
            "problem": self.problem,
            "classes": [
                {
                    "name": name,
                    "pictures": count,
                    "latest": covers[name][:_COVERS],
                    "key": keys.get(name),
                }
                for name, count in contents.counts.items()
            ],
            "inbox": len(covers[None]),
            "waiting": len({*contents.pending, *self.learner.unencoded(contents)}),
            "branch": bool(stored.task and stored.task.branch),
            "training": asdict(self.training.report()),
            "steps": [
                {"step": number, "text": str(step), "is_undo": step.is_undo}
                for number, step in steps
            ],
            "good": contents.good,
            "marking": contents.is_marking,
        }


class Workspace:
    """A bank that one process is teaching. Others may still learn, update and remove its tasks."""

    def __init__(self, bank: Bank, quota_gb: float = QUOTA_GB):
        self.bank, self.quota = bank, round(quota_gb * 10**9)
        self._folder = BankFolder(bank.path)
        self._encoder = remember_recent(bank)
        self._open: dict[str, OpenTask] = {}
        self._unopened: set[str] = set()  # tasks whose catalogue is damaged
        self._lock = threading.RLock()  # for the set of tasks, and the quota
        self._working = threading.Lock()  # so that no task is deleted under the learner
        self._turn = threading.Lock()  # one training at a time
        self._wake, self._is_closing = threading.Event(), False

    @contextmanager
    def running(self) -> Iterator["Workspace"]:
        """Lock the workspace, start the learner, and resume whatever was left unfinished."""
        self._folder.check_writable()
        owner = FileLock(self._folder.path / ".diki-teach-lock", blocking=False, thread_local=False)
        try:
            owner.acquire()
        except Timeout:
            raise DikiError(
                f"Another server is already teaching {self._folder.path}. Use its page, or stop it."
            ) from None
        thread = threading.Thread(target=self._learn, name="diki-learner")
        try:
            for folder in sorted(self._folder.pictures.glob("*/")):
                name = unicodedata.normalize("NFC", folder.name)
                try:
                    if (folder / CATALOGUE).exists() or picture_files(folder):
                        self._opened(name).training.resume()
                except DamagedBankError as error:  # the other tasks can still be taught
                    logger.warning("%s", error)
                    self._unopened.add(name)
            thread.start()
            yield self
        finally:
            self._is_closing = True
            self._wake.set()
            for task in self._open.values():
                task.training.stop()
            if thread.is_alive():
                thread.join()
            for task in self._open.values():
                task.catalogue.close()
            owner.release()

    def names(self) -> list[str]:
        own = [name for name, task in list(self._open.items()) if task.has_work_of_its_own()]
        return sorted({*self._folder.files(), *own, *self._unopened}, key=folded)

    def task(self, name: str) -> OpenTask:
        if task := self._open.get(self._known(name)):
            return task
        with self._lock:  # or a task that is being deleted would get a new catalogue
            return self._opened(self._known(name))

    @contextmanager
    def using(self, name: str) -> Iterator[OpenTask]:
        """Give a task. Whatever fails because it is deleted meanwhile is reported as that."""
        task = self.task(name)
        try:
            yield task
        except Exception:
            with self._lock:
                if self._open.get(task.name) is task and task.name in self.names():
                    raise
            raise NotFoundError(f"The task {task.name!r} has just been deleted.") from None

    def _known(self, name: str) -> str:
        if (name := unicodedata.normalize("NFC", name)) not in self.names():
            raise NotFoundError(f"There is no task {name!r}. It may have been deleted.")
        return name

    def create(self, name: str) -> OpenTask:
        name = checked_name(name.strip())
        with self._lock:
            for taken in self.names():
                if folded(taken) == folded(name):
                    raise ConflictError(f"There is already a task “{taken}”.")
            for old in [each for each in self._open if folded(each) == folded(name)]:
                with self._working:  # a task that was removed elsewhere has left its history
                    self._open.pop(old).catalogue.destroy()
            task = self._opened(name)
            task.catalogue.set_flag(UNLEARNED, True)
        return task

    def delete(self, name: str) -> None:
        """Delete a task with its pictures, for good."""
        name = self._known(name)
        task = self._open.get(name)
        if task:
            task.training.stop()
        with self._lock, self._working, task.learner.solving if task else nullcontext():
            with self._folder.locked():
                self._folder.delete(name)
            if task := self._open.pop(name, None):
                task.catalogue.close()
            destroy(self._folder.pictures / name)
            self._unopened.discard(name)

    def add(
        self,
        task: OpenTask,
        entries: Sequence[Entry],
        preprocessing: Preprocessing,
        label: Place,
        joining: int | None,
        meaning: Meaning,
    ) -> Done:
        with self._lock:
            self._check_room(task, entries)
            return task.editor.add(entries, preprocessing, label, joining, meaning)

    def undo(self, task: OpenTask, step: int, along: Collection[int], *, for_good: bool) -> Done:
        """Undo a step, after the later ones that rest on it. Those must all be among `along`.

        Deleted pictures come back only if there is still room for them.
        """
        later = task.editor.check_undo(step, along)
        for undone, each in enumerate((*later, step)):
            try:
                _, entries = task.editor.history.get(each)
                with self._lock if entries else nullcontext():
                    self._check_room(task, entries)
                    done = task.editor.undo(each, for_good=for_good)
            except (ConflictError, NotFoundError, QuotaError) as error:
                if not undone:
                    raise
                raise ConflictError(f"{error} Only the last {undone} were undone.") from error
        return replace(done, text=f"{done.text}, with {len(later)} more") if later else done

    def used(self) -> int:
        """Count the bytes of all uploads."""
        pictures = [list(task.catalogue.pictures.values()) for task in list(self._open.values())]
        folders = (self._folder.pictures / name for name in list(self._unopened))
        unlisted = sum(file.stat().st_size for folder in folders for file in picture_files(folder))
        return unlisted + sum(picture.file_size for its in pictures for picture in its)

    def learn(self, task: OpenTask, identities: Sequence[str], *, wait: bool) -> None:
        """Wake the learner. With `wait`, those pictures are learned before this returns."""
        try:
            if wait:
                task.learner.learn(identities)
            if wait and not task.problem:  # one that cannot be marked must not fail every call
                task.learner.mark_good()
        except DikiError as error:
            kind = DamagedBankError if isinstance(error, DamagedBankError) else DikiError
            raise kind(f"{error} The change is kept, and will be tried again.") from error
        finally:
            self._wake.set()

    def finish(self, task: OpenTask) -> None:
        """Make sure that the task's file has every label given, or refuse if encoding lags."""
        if behind := task.learner.behind():
            raise ConflictError(f"{behind:,} pictures are still being learned. Wait for them.")
        self.learn(task, (), wait=True)

    def _check_room(self, task: OpenTask, entries: Sequence[Entry]) -> None:
        contents = task.contents.teachable()
        by_id = {entry.picture.id: entry.picture for entry in entries}
        new = by_id.keys() - contents.places.keys()
        if new and len(contents.places) + len(new) > MAX_PICTURES:
            raise QuotaError(
                f"A task that is taught here holds at most {MAX_PICTURES:,} pictures. Delete some, "
                "or add more with `diki update`."
            )
        kept = {each for each, picture in contents.pictures.items() if picture.file}
        more = sum(picture.file_size for each, picture in by_id.items() if each not in kept)
        if more and self.used() + more > self.quota:
            raise QuotaError(
                f"The bank's pictures would be over their quota of {self.quota / 10**9:g} GB. "
                "Delete some, or start the server with a larger --quota."
            )

    def _opened(self, name: str) -> OpenTask:
        with self._lock:
            if name not in self._open:
                self._open[name] = OpenTask(self.bank, name, self._encoder, self._turn)
                self._unopened.discard(name)
            return self._open[name]

    def _learn(self) -> None:
        with suppress(DikiError):  # the next call that needs the text tower gets the error
            self._encoder.backbone.class_texts(["loading the text tower takes seconds"])
        while not self._is_closing:
            self._wake.clear()
            if not sum(self._work_on(task) for task in list(self._open.values())):
                self._wake.wait(_RETRY_SECONDS)

    def _work_on(self, task: OpenTask) -> bool:
        with self._working:
            try:
                is_busy = self._open.get(task.name) is task and task.learner.work()
            except Exception as error:  # the page shows it, and the other tasks go on
                if task.problem != str(error):
                    unforeseen = not isinstance(error, DikiError)
                    logger.error("Cannot learn %r: %s", task.name, error, exc_info=unforeseen)
                task.problem = str(error)
                return False
        task.problem = None
        return is_busy
