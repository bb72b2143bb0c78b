"""Training a task's branch in a thread, while the task goes on answering and learning."""

import logging
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from diki.encode.encoder import Encoder
from diki.errors import ConflictError, DikiError, UsageError
from diki.fit.rebranching import NewBranch, without_branch
from diki.task.examples import Examples, example_id
from diki.teach.contents import Contents, CurrentContents
from diki.teach.learner import Learner
from diki.teach.task_file import Snapshot

logger = logging.getLogger("diki")
_FLAG = "training"  # set until it ends or is cancelled, so that a restart begins it again


@dataclass(frozen=True)
class Status:
    state: str = "idle"  # or "running", "cancelling", "cancelled", "finished", "failed"
    stage: str | None = None
    done: int = 0
    total: int = 0
    error: str | None = None


class _Interrupted(Exception):
    pass


class Training:
    def __init__(
        self, current: CurrentContents, learner: Learner, encoder: Encoder, turn: threading.Lock
    ):
        """Tasks that share `turn` train one after another."""
        self._current, self._learner, self._encoder, self._turn = current, learner, encoder, turn
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self.status = Status()

    def resume(self) -> None:
        if self._current.catalogue.has_flag(_FLAG):
            self._begin()

    def start(self) -> None:
        with self._current.catalogue.lock:
            if self._thread and self._thread.is_alive():
                raise ConflictError("The branch is already being trained.")
            _check_pictures(self._current.teachable())
            self._current.catalogue.set_flag(_FLAG, True)
            self._begin()

    def cancel(self) -> None:
        """It ends within a step, and the task stays as it is."""
        self._current.catalogue.set_flag(_FLAG, False)
        self._stop.set()

    def stop(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join()

    def remove_branch(self) -> None:
        def change(stored: Snapshot) -> Examples | None:
            examples = stored.examples
            return without_branch(examples) if examples and examples.tuning else examples

        self._current.teachable()
        with self._learner.solving:
            self._current.file.revise(change)
        self.status = Status() if self.status.state == "finished" else self.status

    def report(self) -> Status:
        is_cancelling = self.status.state == "running" and self._stop.is_set()
        return replace(self.status, state="cancelling") if is_cancelling else self.status

    def _begin(self) -> None:
        self._stop.clear()
        self.status = Status("running", "Waiting")
        self._thread = threading.Thread(target=self._run, name="diki-training")
        self._thread.start()

    def _run(self) -> None:
        try:
            while not self._turn.acquire(timeout=0.2):
                self._progress("Waiting", 0, 0)
            try:
                self._train()
            finally:
                self._turn.release()
            status = Status("finished")
        except _Interrupted:
            self.status = Status("cancelled")
            return
        except Exception as error:  # no caller is there to get it
            logger.error("The branch failed: %s", error, exc_info=not isinstance(error, DikiError))
            status = Status("failed", error=str(error))
        with suppress(DikiError):  # a full disk, which the status already names
            self._current.catalogue.set_flag(_FLAG, False)
        self.status = status

    def _train(self) -> None:
        def file_of(digest: int) -> str:
            return self._current().file(example_id(digest)) or ""

        def change(stored: Snapshot) -> Examples | None:
            self._progress("Finishing", 0, 0)
            return stored.examples and branch.given_to(stored.examples)

        self._learner.solve()
        examples = _check_pictures(self._current.teachable())
        branch = NewBranch(self._encoder, examples, file_of, self._progress)
        change(self._current.file.read())  # the slow part, which keeps no correction waiting
        with self._learner.solving:
            self._learner.solve()
            self._current.file.revise(change)

    def _progress(self, stage: str, done: int, total: int) -> None:
        if self._stop.is_set():
            raise _Interrupted
        self.status = Status("running", stage, done, total)


def without_pictures(contents: Contents) -> int:
    """How many examples have no file that a branch could be trained on."""
    kept = [each for each in contents.stored.rows if each in contents.places]
    return sum(not (file and Path(file).is_file()) for file in map(contents.file, kept))


def _check_pictures(contents: Contents) -> Examples:
    if contents.stored.examples is None or len(contents.stored.examples.classes) < 2:
        raise UsageError("A branch needs two classes with pictures. Add those first.")
    if missing := without_pictures(contents):
        raise UsageError(
            f"A branch is trained on pictures, and {missing:,} of this task's examples have none "
            "here. Drop their files on the inbox, where they are recognised, or delete them."
        )
    return contents.stored.examples
