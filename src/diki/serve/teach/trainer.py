"""Training a task's branch in a thread, while the task goes on answering and learning."""

import logging
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from diki.backbone.encoder import Encoder
from diki.data.images import Decoded
from diki.errors import ConflictError, DikiError, UnreadableImageError, UsageError
from diki.model.examples import LEAST_TO_HOLD_OUT, Examples, example_id
from diki.model.pictures import Pictures
from diki.model.training import Settings
from diki.model.tuned import Tuning, tune, with_branch, without_branch
from diki.serve.teach.contents import CurrentContents
from diki.serve.teach.learner import Learner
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
            while not self._turn.acquire(timeout=_POLL_SECONDS):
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
            if not isinstance(error, DikiError):
                logger.exception("The training of a branch failed.")
            status = Status("failed", error=str(error))
        with suppress(DikiError):  # a full disk, which the status already names
            self._current.catalogue.set_flag(_FLAG, False)
        self.status = status

    def _train(self) -> None:
        """Train a branch and store it. Examples that were added meanwhile go through it last."""
        pictures = Pictures(self._encoder, self._progress)

        def offer(examples: Examples) -> None:
            for digest in examples.digests.tolist():
                pictures.offer(digest, partial(self._read, example_id(digest)))

        def change(stored: Snapshot) -> Examples | None:
            self._progress("Finishing", 0, 0)
            if not (examples := stored.examples):
                return examples
            offer(examples)
            if not examples.has_head_parts(pictures.backbone.depth):
                examples = replace(examples, features=pictures.frozen(examples.digests))  # migrated
            before = [positions.get(key) for key in examples.classes.positions]
            moved = tuning.for_classes(examples.classes, before, pictures.backbone.scale)
            return with_branch(examples, moved, pictures)

        while self._learner.behind() and not self._stop.wait(_POLL_SECONDS):
            pass
        self._learner.solve()
        trained = self._current.teachable().stored.examples
        if trained is None or len(trained.classes) < 2:
            raise UsageError("A branch needs two classes with pictures. Add those first.")
        offer(trained)
        tuning, positions = self._tuned(trained, pictures), trained.classes.positions
        with suppress(UnreadableImageError):  # the slow part, before the lock blocks corrections
            change(self._current.file.read())
        with self._learner.solving:
            while True:
                self._learner.solve()
                try:
                    return self._current.file.revise(change)
                except UnreadableImageError:
                    if None not in self._current().pending.values():  # or it was just deleted
                        raise

    def _read(self, identity: str) -> Decoded:
        return self._current().read(identity)

    def _tuned(self, examples: Examples, pictures: Pictures) -> Tuning:
        """Train as `learn` does, on the stored features, and without pictures just deleted."""
        gone = set()
        for done, digest in enumerate(examples.digests.tolist()):
            self._progress("Reading", done, len(examples))
            if pictures.image(digest).error:
                gone.add(digest)
        if missing := len(self._current().places.keys() & map(example_id, gone)):
            raise UsageError(
                f"A branch needs pictures, and the files of {missing:,} of this task's examples "
                "are gone or changed. Drop them on their classes again, or delete those examples."
            )
        examples = examples.take(
            ~torch.isin(examples.digests, torch.tensor([*gone], dtype=torch.long))
        )
        settings = Settings.of("diki-plus", template=examples.classes.template, seed=examples.seed)
        if tuning := tune(pictures, examples, examples.take(slice(0)), settings):
            return tuning
        raise DikiError(
            f"A branch needs two classes, and {LEAST_TO_HOLD_OUT} distinct pictures in one of "
            "them. Add more pictures."
        )

    def _progress(self, stage: str, done: int, total: int) -> None:
        if self._stop.is_set():
            raise _Interrupted
        self.status = Status("running", stage, done, total)
