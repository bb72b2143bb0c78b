"""Our methods, through the code that `Bank` runs: `learn_task`, the task file, and `answer`."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from diki.bench.cache import key_of, set_key
from diki.bench.images import Images
from diki.bench.methods.base import Candidates, Method, Setup, TrainingTask
from diki.learning.answer import answer
from diki.learning.learn import learn_task
from diki.learning.question import Question
from diki.learning.routing import Route
from diki.learning.settings import Settings
from diki.learning.task import Task
from diki.store.folder import BackboneRecord
from diki.store.task_file import read_task, task_bytes


class Banked(Method):
    """Variants that differ only in how they answer share their learned tasks, by the cache."""

    @dataclass(frozen=True)
    class Options:
        """None keeps the method's default."""

        epochs: int | None = None
        learning_rate: float | None = None
        images_per_step: int | None = None
        length: int | None = None
        depth: int | None = None
        key_bound: float | None = None
        value_bound: float | None = None
        sigmoid: bool | None = None
        augment: bool | None = None

    method: ClassVar[str]

    def __init__(self, setup: Setup, options: Any):
        super().__init__(setup, options)
        self._record = BackboneRecord.of(self.backbone.checkpoint)
        self._loaded: dict[str, Task] = {}

    def learn(self, task: TrainingTask) -> None:
        changes = {
            field.name: getattr(self.options, field.name) for field in fields(Banked.Options)
        }
        settings = Settings.of(self.method, template=task.template, seed=self.setup.seed, **changes)
        key = key_of(asdict(settings), task.images.key, task.val and set_key(task.val))
        frozen, learned = self.frozen_features(task), self.setup.cache.read(key)
        if learned is None:
            started = time.perf_counter()
            outcome = learn_task(
                self.backbone,
                task.train,
                task.val,
                settings,
                frozen=frozen,
                progress=self.setup.progress,
            )
            content = task_bytes(outcome.task, self._record, self.backbone.preprocessing)
            learned = {"file": torch.frombuffer(bytearray(content), dtype=torch.uint8)}
            self.setup.cache.write(key, learned, time.perf_counter() - started)
        self.save(len(self.taught), {"file": learned["file"]})

    def task_at(self, stage: int) -> Task:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "task.safetensors"
            file.write_bytes(self.state[f"{stage}.file"].numpy().tobytes())
            return read_task(file, self._record, self.backbone.preprocessing)

    @property
    def tasks(self) -> dict[str, Task]:
        for stage, task in enumerate(self.taught):
            if task.name not in self._loaded:
                self._loaded[task.name] = self.task_at(stage)
        return self._loaded

    def question(self, candidates: Candidates) -> Question:
        labels, template = candidates.labels, candidates.template
        return Question(self.backbone, self.tasks, labels=labels, template=template)

    def routes(self, question: Question, images: Images) -> Sequence[Route] | None:
        """A variant's own choice of task and gate. None leaves it to the bank's."""
        return None

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        question = self.question(candidates)
        answers = answer(question, images, self.routes(question, images))
        return torch.stack([found.probabilities for found in answers])
