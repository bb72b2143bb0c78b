"""What is asked of a set of tasks: no hint, one task's name, or any list of labels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from diki.backbone.model import Backbone
from diki.data.images import Preprocessing
from diki.data.labels import DEFAULT_TEMPLATE, check_template, distinct_labels, label_key, prompt
from diki.errors import listed
from diki.model.task import Task


@dataclass(frozen=True)
class Overlap:
    """The labels that a task and a question share."""

    classes: Tensor  # their positions in the task
    labels: Tensor  # and in the question
    others: Tensor  # true for each of the question's labels that the task did not teach


class Question:
    """Everything that answering needs and that does not depend on the image, worked out once.

    Threads share it, so a value is stored only once it is complete.
    """

    def __init__(
        self,
        backbone: Backbone,
        tasks: Mapping[str, Task],
        *,
        named: bool = False,
        labels: Sequence[str] | None = None,
        template: str | None = None,
        frozen_view: Preprocessing | None = None,
    ):
        """With `named`, `tasks` holds the one task. Without `labels`, all taught ones compete.

        `frozen_view` is how zero-shot sees an image: by default as the model's own processor has
        it among labels. Otherwise zero-shot has no say, and the first task's view spares a pass.
        """
        if template is not None:
            check_template(template)
        self.backbone = backbone
        self.tasks = dict(sorted(tasks.items()))
        self.named = named
        self.multi_label = any(task.classes.multi_label for task in tasks.values())
        self.gives_labels = labels is not None
        views = [task.preprocessing for task in self.tasks.values()]
        self.frozen_view = frozen_view or (
            backbone.preprocessing if self.gives_labels else views[0]
        )
        views = [view for task in self.tasks.values() for view in task.views]
        self.views = tuple(dict.fromkeys([self.frozen_view, *views]))
        self._template = template
        self._teachers: dict[str, Task] = {}  # the first task that taught each label
        for task in self.tasks.values():
            for key in task.classes.positions:
                self._teachers.setdefault(key, task)
        if labels is None:
            labels = [t.classes.names[t.classes.positions[k]] for k, t in self._teachers.items()]
        self.labels = distinct_labels(labels) if self.gives_labels else tuple(labels)
        self._keys = [label_key(label) for label in self.labels]
        self.untaught = torch.tensor([key not in self._teachers for key in self._keys])
        self.overlaps = self._overlaps()
        self.good_labels = {  # those that some task gives only to an image that it passes
            label
            for name, overlap in self.overlaps.items()
            for own, label in zip(overlap.classes.tolist(), overlap.labels.tolist(), strict=True)
            if own == self.tasks[name].good
        }
        # The tasks that can score some label, in tiers within which closeness compares.
        able = [n for n, task in self.tasks.items() if n in self.overlaps or task.scores_any_label]
        ranks = sorted({self.tasks[name].gate.precedence for name in able})
        self.tiers = [[n for n in able if self.tasks[n].gate.precedence == rank] for rank in ranks]
        self._leads: dict[str, float] = {}
        self._scorers: dict[str, Task] = {}

    def view(self, name: str | None) -> Preprocessing:
        """How that task, or else zero-shot, sees an image."""
        return self.frozen_view if name is None else self.tasks[name].preprocessing

    @cached_property
    def texts(self) -> Tensor:
        """Frozen features of the labels. A taught label's come from its task, if they fit."""
        found = {
            at: task.classes.texts[task.classes.positions[key]]
            for at, key in enumerate(self._keys)
            if (task := self._teachers.get(key)) and self._template in (None, task.classes.template)
        }
        if new := [at for at in range(len(self.labels)) if at not in found]:
            encoded = self.backbone.encode_texts([self._prompt(at) for at in new])
            found.update(zip(new, encoded, strict=True))
        return torch.stack([found[at] for at in range(len(self.labels))])

    @cached_property
    def indistinct(self) -> str | None:
        """A warning of labels that come out as the same tokens, unless tasks tell them apart."""
        if not self.untaught.any():
            return None
        prompts = [self._prompt(at) for at in range(len(self.labels))]
        by_tokens = defaultdict(list)
        for at, ids in enumerate(self.backbone.tokenize(prompts).ids.tolist()):
            by_tokens[tuple(ids)].append(at)
        alike = [its for its in by_tokens.values() if len(its) > 1 and self.untaught[its].any()]
        if not alike:
            return None
        named = "; ".join(listed([self.labels[at] for at in its], 5) for its in alike[:3])
        return (
            f"The model reads these labels as the same text, and cannot tell them apart: {named}. "
            "It may drop signs, foreign scripts and the end of a long prompt. Use plain words."
        )

    def zero_shot(self, embeddings: Tensor) -> Tensor:
        """The frozen model's logits."""
        return self.backbone.scale * embeddings @ self.texts.T

    def spelling(self, at: int, *names: str | None) -> str:
        """Spell a label as it was asked for, or else as the first of those tasks to know it."""
        for name in () if self.gives_labels else filter(None, names):
            classes = self.tasks[name].classes
            if self._keys[at] in classes.positions:
                return classes.names[classes.positions[self._keys[at]]]
        return self.labels[at]

    def placed(self, name: str, by_class: Tensor) -> Tensor:
        """Move a task's values for its classes to the labels. The other labels get 0."""
        overlap = self.overlaps[name]
        placed = by_class.new_zeros(*by_class.shape[:-1], len(self.labels))
        placed[..., overlap.labels] = by_class[..., overlap.classes]
        return placed

    def usual_lead(self, name: str) -> float:
        """How far other labels lead the task's in zero-shot, even on its gate's anchors."""
        if name not in self._leads:
            task, overlap, lead = self.tasks[name], self.overlaps.get(name), 0.0
            if overlap and overlap.others.any():
                own = task.gate.anchors.embedding[torch.isin(task.gate.targets, overlap.classes)]
                logits = self.zero_shot(own.float())
                leads = logits[:, overlap.others].amax(1) - logits[:, overlap.labels].amax(1)
                lead = (
                    max(float(leads.quantile(task.rules.lead_quantile)), 0.0) if len(own) else 0.0
                )
            self._leads[name] = lead
        return self._leads[name]

    def scorer(self, name: str) -> Task:
        """The task, with the given labels in place of its classes if it can score any label."""
        task = self.tasks[name]
        if self.gives_labels and task.scores_any_label and name not in self._scorers:
            prompts = [self._prompt(at, task) for at in range(len(self.labels))]
            self._scorers[name] = task.for_prompts(self.backbone, prompts, self.texts)
        return self._scorers.get(name, task)

    def _prompt(self, at: int, preferred: Task | None = None) -> str:
        key = self._keys[at]
        for task in filter(None, (preferred, self._teachers.get(key))):
            if key in task.classes.positions:
                description = task.classes.descriptions[task.classes.positions[key]]
                return prompt(self._template or task.classes.template, description)
        return prompt(self._template or DEFAULT_TEMPLATE, self.labels[at])

    def _overlaps(self) -> dict[str, Overlap]:
        asked = {key: at for at, key in enumerate(self._keys)}
        overlaps = {}
        for name, task in self.tasks.items():
            positions = task.classes.positions.items()
            if pairs := [(own, asked[key]) for key, own in positions if key in asked]:
                classes, labels = torch.tensor(pairs).T
                others = torch.ones(len(asked), dtype=torch.bool).index_fill(0, labels, False)
                overlaps[name] = Overlap(classes, labels, others)
        return overlaps
