"""What is asked of a set of tasks: no hint, one task's name, or any list of labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from diki.backbone.model import Backbone
from diki.data.labels import DEFAULT_TEMPLATE, check_template, distinct_labels, label_key, prompt
from diki.learning.paper import gated_texts
from diki.learning.task import PaperTask, PlusTask, Task

_LEAD_QUANTILE = 0.95


@dataclass(frozen=True)
class Overlap:
    """The labels that a task and a question share."""

    classes: Tensor  # their positions in the task
    labels: Tensor  # and in the question
    others: Tensor  # true for each of the question's labels that the task did not teach


class Question:
    """Everything that answering needs and that does not depend on the image, worked out once."""

    def __init__(
        self,
        backbone: Backbone,
        tasks: Mapping[str, Task],
        *,
        named: bool = False,
        labels: Sequence[str] | None = None,
        template: str | None = None,
    ):
        """With `named`, `tasks` holds the one task. Without `labels`, all taught ones compete."""
        if template is not None:
            check_template(template)
        self.backbone = backbone
        self.tasks = dict(sorted(tasks.items()))
        self.named = named
        self.open = labels is not None  # whether the frozen model may answer
        self._template = template
        self._taught: dict[str, tuple[Task, int]] = {}
        for task in self.tasks.values():
            for key, position in task.lesson.positions.items():
                self._taught.setdefault(key, (task, position))
        if labels is None:
            self.labels = tuple(task.lesson.classes[at] for task, at in self._taught.values())
        else:
            self.labels = distinct_labels(labels)
        self._keys = [label_key(label) for label in self.labels]
        self.untaught = torch.tensor([key not in self._taught for key in self._keys])
        self.overlaps = self._overlaps()
        self._handicaps: dict[str, float] = {}
        self._gated: dict[str, Tensor] = {}

    @cached_property
    def texts(self) -> Tensor:
        """Frozen features of the labels. A taught label's come from its task, if they fit."""
        stored = {
            at: task.lesson.texts[position]
            for at, (task, position) in self._taught_labels.items()
            if self._template in (None, task.lesson.template)
        }
        new = [at for at in range(len(self.labels)) if at not in stored]
        if new:
            encoded = self.backbone.encode_texts([self._prompt(at) for at in new])
            stored.update(zip(new, encoded, strict=True))
        return torch.stack([stored[at] for at in range(len(self.labels))])

    def zero_shot(self, embeddings: Tensor) -> Tensor:
        """The frozen model's logits."""
        return self.backbone.scale * embeddings @ self.texts.T

    def handicap(self, name: str, task: PlusTask) -> float:
        """How far other labels lead the task's in zero-shot, even on the task's own images."""
        if name not in self._handicaps:
            overlap = self.overlaps[name]
            own = task.gate.anchors.embedding[torch.isin(task.gate.anchor_targets, overlap.classes)]
            self._handicaps[name] = 0.0
            if len(own) and overlap.others.any():
                logits = self.zero_shot(own)
                leads = logits[:, overlap.others].amax(1) - logits[:, overlap.labels].amax(1)
                self._handicaps[name] = max(float(leads.quantile(_LEAD_QUANTILE)), 0.0)
        return self._handicaps[name]

    def gated_texts(self, name: str, task: PaperTask) -> Tensor:
        """Every label through the task's text branch, at each gate value."""
        if name not in self._gated:
            gated = torch.empty(len(task.gated_texts), *self.texts.shape)
            new = torch.ones(len(self.labels), dtype=torch.bool)
            if name in self.overlaps and self._template in (None, task.lesson.template):
                overlap = self.overlaps[name]
                gated[:, overlap.labels] = task.gated_texts[:, overlap.classes]
                new[overlap.labels] = False
            if prompts := [self._prompt(at) for at in new.nonzero()[:, 0].tolist()]:
                gated[:, new] = gated_texts(
                    self.backbone, task.text_branch, prompts, self.texts[new]
                )
            self._gated[name] = gated
        return self._gated[name]

    @cached_property
    def _taught_labels(self) -> dict[int, tuple[Task, int]]:
        return {at: self._taught[key] for at, key in enumerate(self._keys) if key in self._taught}

    def _prompt(self, at: int) -> str:
        if at not in self._taught_labels:
            return prompt(self._template or DEFAULT_TEMPLATE, self.labels[at])
        task, position = self._taught_labels[at]
        return prompt(self._template or task.lesson.template, task.lesson.descriptions[position])

    def _overlaps(self) -> dict[str, Overlap]:
        asked = {key: at for at, key in enumerate(self._keys)}
        overlaps = {}
        for name, task in self.tasks.items():
            pairs = [
                (own, asked[key]) for key, own in task.lesson.positions.items() if key in asked
            ]
            if pairs:
                classes, labels = torch.tensor(pairs).T
                others = torch.ones(len(asked), dtype=torch.bool).index_fill(0, labels, False)
                overlaps[name] = Overlap(classes, labels, others)
        return overlaps
