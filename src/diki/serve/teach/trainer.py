"""Training a task's branch in a thread, while the task goes on answering and learning."""

import logging
import threading
from contextlib import suppress
from dataclasses import dataclass, replace

from diki.bank import Bank
from diki.errors import ConflictError, DikiError, UsageError
from diki.model.retrain import Revised
from diki.model.tuned import without_branch
from diki.results import Training
from diki.serve.teach.contents import CurrentContents
from diki.serve.teach.learner import Learner, asking_for_pictures
from diki.serve.teach.snapshot import Snapshot

logger = logging.getLogger("diki")
_POLL_SECONDS = 0.2
_FLAG = "training"  # set until training ends or is cancelled, so that a restart begins it again


@dataclass(frozen=True)
class Status:
    state: str = "idle"  # or "running", "cancelling", "cancelled", "finished", "failed"
    stage: str | None = None
    done: int = 0
    total: int = 0
    error: str | None = None
    result: Training | None = None
    outdated: bool = False  # the task has changed since the training ended


class _Interrupted(Exception):
    pass


class Trainer:
    def __init__(
        self, current: CurrentContents, learner: Learner, bank: Bank, turn: threading.Lock
    ):
        """Tasks that share `turn` train one after another."""
        self._current, self._learner, self._bank, self._turn = current, learner, bank, turn
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self.status = Status()
        self._ended_at: tuple[int, ...] = ()  # the version of the task's file

    def resume(self) -> None:
        if self._current.catalogue.has_flag(_FLAG):
            self._begin()

    def start(self) -> None:
        with self._current.catalogue.lock:
            if self._thread and self._thread.is_alive():
                raise ConflictError("The branch is already being trained.")
            self._current.teachable()
            self._current.catalogue.set_flag(_FLAG, True)
            self._begin()

    def cancel(self) -> None:
        """Cancel the training, which ends within a step. The task stays as it is."""
        self._current.catalogue.set_flag(_FLAG, False)
        self._stop.set()

    def stop(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join()

    def remove_branch(self) -> None:
        def change(stored: Snapshot) -> Revised | None:
            if stored.examples and stored.examples.tuning:
                return Revised(without_branch(stored.examples), [], said="Removed the branch.")
            return stored.unchanged

        self._current.teachable()
        with self._learner.solving:
            self._current.file.revise(change)
        self.status = Status() if self.status.state == "finished" else self.status

    def report(self) -> Status:
        status = self.status
        if status.state == "running":
            return replace(status, state="cancelling") if self._stop.is_set() else status
        is_outdated = status.state != "idle" and self._ended_at != self._current.file.read().version
        return replace(status, outdated=is_outdated)

    @property
    def is_worth_offering(self) -> bool:
        status = self.status
        return status.state != "running" and not (status.result and status.result.trained_accuracy)

    def _begin(self) -> None:
        self._stop.clear()
        self.status = Status("running", "Waiting")
        self._thread = threading.Thread(target=self._run, name="diki-training")
        self._thread.start()

    def _run(self) -> None:
        try:
            while not self._turn.acquire(timeout=_POLL_SECONDS):
                self._progress("Waiting", 0, 0)
            try:
                status = Status("finished", result=self._train())
            finally:
                self._turn.release()
        except _Interrupted:
            self._end(Status("cancelled"))
            return
        except Exception as error:  # no caller is there to get it
            if not isinstance(error, DikiError):
                logger.exception("The training of a branch failed.")
            status = Status("failed", error=str(error))
        with suppress(DikiError):  # a full disk, which the status already names
            self._current.catalogue.set_flag(_FLAG, False)
        self._end(status)

    def _end(self, status: Status) -> None:
        with suppress(DikiError):
            self._ended_at = self._current.file.read().version
        self.status = status

    def _train(self) -> Training | None:
        """Wait until the labels given so far are learned, and then train as `diki train` does."""
        while self._learner.behind() and not self._stop.wait(_POLL_SECONDS):
            pass
        self._learner.solve()
        examples = self._current.teachable().stored.examples
        if examples is None or len(examples.classes) < 2:
            raise UsageError("A branch needs two classes with pictures. Add those first.")
        with asking_for_pictures():
            return self._bank.train(self._current.file.name, progress=self._progress).training

    def _progress(self, stage: str, done: int, total: int) -> None:
        if self._stop.is_set():
            raise _Interrupted
        self.status = Status("running", stage, done, total)
