"""Our methods, through the code that `Bank` runs: `learn_task`, the task file, and `answer`."""

import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from diki.backbone.model import Backbone
from diki.backbone.tower import Branch, Tower
from diki.bench.cache import set_key
from diki.bench.images import Images
from diki.bench.methods.augmentation import crop_and_flip
from diki.bench.methods.base import Candidates, Method, Setup, TrainingTask
from diki.errors import UsageError
from diki.model.answers import answer
from diki.model.learn import learn_task
from diki.model.pictures import Pictures
from diki.model.question import Question
from diki.model.task import Task
from diki.model.training import Settings, check_positive
from diki.store.task_file import read_task, task_content


@dataclass(frozen=True)
class StudySettings(Settings):
    """What the studies vary, and a user cannot."""

    length: int = 8
    key_bound: float = 1.0
    value_bound: float = 0.0
    sigmoid: bool = False
    augment: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, "length")

    def new_branch(self, tower: Tower, generator: torch.Generator) -> Branch:
        branch = Branch.new(
            tower,
            self.depth,
            generator,
            length=self.length,
            key_bound=self.key_bound,
            value_bound=self.value_bound,
        )
        return replace(branch, sigmoid=self.sigmoid)

    def augmented(self, pixels: Tensor, rows: Tensor, step: int) -> Tensor:
        if not self.augment:
            return pixels
        seeds = [(self.seed * 2**32 + step) * 2**32 + row for row in rows.tolist()]
        return crop_and_flip(pixels, seeds, least_area=0.7, flip=True)


class _Question(Question):
    """The protocol words every prompt, for taught and untaught labels alike."""

    def __init__(self, backbone: Backbone, tasks: Mapping[str, Task], candidates: Candidates):
        super().__init__(backbone, tasks, labels=candidates.labels, template=candidates.template)
        self._prompts = candidates.prompts

    def _prompt(self, at: int, preferred: Task | None = None) -> str:
        return self._prompts[at]


class Banked(Method):
    """Variants that differ only in how they answer share their learned tasks, by the cache."""

    @dataclass(frozen=True)
    class Options:
        """None keeps the method's default."""

        epochs: int | None = None
        learning_rate: float | None = None
        images_per_step: int | None = None
        length: int | None = None
        longest_step: float | None = None
        depth: int | None = None
        size: int | None = None
        key_bound: float | None = None
        value_bound: float | None = None
        sigmoid: bool | None = None
        augment: bool | None = None

    method: ClassVar[str]

    def __init__(self, setup: Setup, options: Any):
        super().__init__(setup, options)
        if not self.backbone.has_text:
            raise UsageError(
                f"The benchmark also asks {self.method} about untaught tasks, and "
                f"{self.backbone.checkpoint.name} reads no text. Choose SigLIP or CLIP."
            )
        self._loaded: dict[str, Task] = {}

    def learn(self, task: TrainingTask) -> None:
        changes = {
            field.name: getattr(self.options, field.name) for field in fields(Banked.Options)
        }
        setup = self.setup
        settings = StudySettings.of(self.method, template=task.template, seed=setup.seed, **changes)

        def learned() -> bytes:
            fitted = learn_task(
                Pictures(setup.encoder, setup.progress),
                task.train,
                task.val,
                settings,
                preprocessing=self.backbone.preprocessing,
            )
            return b"".join(task_content(fitted.task, None, self.backbone).pieces)

        self.frozen_features(task)  # the run is charged for these apart from the learning
        key = [asdict(settings), task.prompts, task.images.key, task.val and set_key(task.val)]
        content = setup.cache.remembered(key, learned)
        self.save(
            len(self.taught), {"file": torch.frombuffer(bytearray(content), dtype=torch.uint8)}
        )

    def task_at(self, stage: int) -> Task:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "task.safetensors"
            file.write_bytes(self.state[f"{stage}.file"].numpy().tobytes())
            return read_task(file, self.backbone)

    @property
    def tasks(self) -> dict[str, Task]:
        for stage, task in enumerate(self.taught):
            if task.name not in self._loaded:
                self._loaded[task.name] = self.task_at(stage)
        return self._loaded

    def question(self, candidates: Candidates) -> Question:
        return _Question(self.backbone, self.tasks, candidates)

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        answers = answer(self.question(candidates), lambda _: images)
        return torch.stack([found.probabilities for found in answers])
