"""A task joins the components: a gate, a head of members, novelty, a track record, and inspection.

`fit_task` makes one of examples, and both `learn` and `update` end there. The result depends on
which examples there are, and not on their order or on how often each was given. That is why
teaching in steps gives the task that teaching at once gives.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diki.backbone.adapters import Adapters
from diki.backbone.encoder import Features, Part, gate_shares
from diki.backbone.model import Backbone
from diki.backbone.record import BackboneRecord
from diki.backbone.tower import Branch
from diki.data.images import Preprocessing
from diki.errors import listed
from diki.model.examples import LEAST_TO_HOLD_OUT, Classes, Examples, check_count
from diki.model.gate import GaussianGate, Match, NeighbourGate, draw_anchors
from diki.model.groups import Grouping, count_by_class, find_groups
from diki.model.head import (
    Head,
    LeftOutAnswers,
    OneClassHead,
    fit_head,
    head_of,
    judged_classes,
)
from diki.model.inspection import (
    Inspected,
    Inspection,
    detection_of,
    fit_inspection,
    survey,
)
from diki.model.member import TextMember
from diki.model.novelty import Novelty, Shapes, fit_novelty
from diki.model.ridge import DAMPING, PENALTY, RidgeMember
from diki.model.trust import Accuracy, TrackRecord
from diki.results import Training

_ENOUGH_TO_TELL = 10  # held-out images
_TOO_FEW_FRAMES = (
    "Small defects are not looked for yet: that takes the patches of two good frames at least. "
    "Add good frames with `diki update`."
)


@dataclass(frozen=True)
class Rules:
    """The constants by which `routing` weighs a task against other tasks and labels."""

    tie_margin: float = 0.1  # a second task this close to the nearest goes into a tiebreak
    penalty: float = PENALTY  # these two are those of the tiebreak's ridge
    damping: float = DAMPING
    zero_shot_margin: float = 0.2  # this far below the gate's threshold, zero-shot knows better
    lead_quantile: float = 0.95  # of the task's own images, on which other labels may lead
    most_other_odds: float = 0.99  # that an untaught label gets against the task's answer


@dataclass(frozen=True, eq=False)
class Task:
    """What it computes for an image has no branch on a value, since `export` traces it."""

    method: str
    classes: Classes
    preprocessing: Preprocessing
    images: int
    digests: Tensor  # of the images that it learned from
    shapes: Shapes | None
    gate: NeighbourGate | GaussianGate
    head: Head
    novelty: Novelty
    record: TrackRecord | None
    rules: Rules = field(default_factory=Rules)
    inspection: Inspection | None = None
    version: str = ""  # of the file that it was read from

    @property
    def good(self) -> int | None:
        """The class that an image gets only if the task passes it: its lone one, or a good one."""
        return self.inspection.good if self.inspection else 0 if self.classes.only_one else None

    @property
    def good_name(self) -> str | None:
        return None if self.good is None else self.classes.names[self.good]

    @property
    def views(self) -> list[Preprocessing]:
        """How it sees an image: as a square and, if it inspects, as a frame."""
        frame = [self.inspection.patches.reader.view(self.preprocessing)] if self.inspection else []
        return [self.preprocessing, *frame]

    @property
    def small_model(self) -> BackboneRecord | None:
        """The second model that it needs, if any."""
        if self.inspection:
            return self.inspection.patches.reader.model
        return self.branch.model if isinstance(self.branch, Adapters) else None

    @property
    def parts(self) -> set[Part]:
        """The parts of an image's features that the task reads."""
        return {*self.gate.shares, *(part for member in self.head.members for part in member.parts)}

    @property
    def branch(self) -> Branch | Adapters | None:
        return next(filter(None, (member.branch for member in self.head.members)), None)

    @property
    def ridge_member(self) -> RidgeMember | None:
        """The member that is a ridge on frozen features, if the task has one."""
        first = self.head.members[0]
        return first if isinstance(first, RidgeMember) else None

    @property
    def scores_any_label(self) -> bool:
        return all(isinstance(member, TextMember) for member in self.head.members)

    def match(self, features: Features) -> Match:
        """Put frozen features through the gate. With one class, novelty sets the margin."""
        match = self.gate(features, self.classes.texts)
        if isinstance(self.head, OneClassHead):
            return match._replace(margin=self.head.fade_margin * (1 - self.novelties(features)))
        return match

    def answer(self, features: Features, margins: Tensor) -> tuple[Tensor, Tensor]:
        """Give the probabilities and the novelty of images whose `match` has those margins."""
        head = self.head
        if isinstance(head, OneClassHead):
            return head.probabilities(margins, margins), 1 - margins / head.fade_margin
        scores = head.scores(features)
        return head.probabilities(head.combined(scores), margins), self.novelty(features, scores[0])

    def inspect(self, features: Features, margins: Tensor, patches: Tensor) -> Inspected:
        """Answer for one frame, in place of `answer`, if the task has an `inspection`."""
        assert self.inspection
        seen, head = self.inspection.patches(patches.float()), self.head
        scores = head.combined(head.scores(Features({**features.parts, **seen.spot.parts})))
        by_class, variance = head.probabilities(scores, margins), self.novelty.variance(features)
        return self.inspection(seen, variance, scores, by_class, margins >= 0)

    def novelties(self, features: Features) -> Tensor:
        """Give the novelty of the whole picture, which takes no branch and no patches."""
        scores = self.ridge_member(features) if self.ridge_member else torch.zeros(1, 1)
        return self.novelty(features, scores * self.head.class_boost)

    def for_prompts(self, backbone: Backbone, prompts: Sequence[str], texts: Tensor) -> "Task":
        """Put other prompts in place of the classes of a task that `scores_any_label`.

        An image outside its gate then gets zero-shot's scores, and not flattened ones.
        """
        members = tuple(
            member.for_prompts(backbone, self.classes.prompts, prompts, texts)
            for member in self.head.members
            if isinstance(member, TextMember)
        )
        boost = torch.ones(len(prompts))
        head = replace(self.head, members=members, class_boost=boost, lead_if_unknown=1.0)
        return replace(self, head=head)


class LeftOutAnswer(NamedTuple):
    probabilities: Tensor
    familiar: bool
    novelty: float | None  # if the task inspects


@dataclass(frozen=True)
class Fitted:
    """A new task, with how well it did on images that it was not fitted to."""

    task: Task
    examples: Examples  # to store with it
    accuracy: Accuracy | None  # None if there were too few images to tell
    notes: tuple[str, ...]  # warnings from along the way
    left_out: LeftOutAnswers | None = None
    anchors: Tensor | None = None  # the rows of the examples that the gate keeps
    frozen_head: Head | None = None  # that of the frozen member alone, if there are others
    training: Training | None = None  # if this fit came with a choice of whether to train
    novelties: Tensor | None = None  # of the `left_out` examples, if the task inspects

    def left_out_answers(self) -> dict[int, LeftOutAnswer]:
        """Give the answer for each left-out example, by its digest."""
        gate, examples, left_out = self.task.gate, self.examples, self.left_out
        if left_out is None or self.anchors is None or not isinstance(gate, NeighbourGate):
            return {}
        familiar = gate.left_out_closeness(examples, left_out.rows, self.anchors) >= gate.threshold
        novelties: list[float | None] = [None] * len(familiar)
        if self.novelties is not None:
            novelties, is_good = self.novelties.tolist(), self.novelties <= 1
            familiar = is_good if examples.classes.only_one else is_good | familiar
        answers = map(LeftOutAnswer, left_out.probabilities, familiar.tolist(), novelties)
        return dict(zip(examples.digests[left_out.rows].tolist(), answers, strict=True))

    @property
    def detection(self) -> dict[str, Any]:
        """The report's fields on left-out defects, if the task inspects and was taught some."""
        classes, good = self.task.classes, self.task.good
        if self.left_out is None or self.novelties is None or classes.only_one:
            return {}
        targets = self.examples.targets[self.left_out.rows].tolist()
        kinds = [None if target == good else classes.names[target] for target in targets]
        return detection_of(self.novelties.tolist(), (self.novelties > 1).tolist(), kinds)

    @property
    def warnings(self) -> list[str]:
        classes, accuracy = self.task.classes, self.accuracy
        pictures = count_by_class(self.examples.targets, self.examples.picture_ids).tolist()
        if accuracy is None and not classes.only_one:
            return [*self.notes, _why_unmeasured(max(pictures))]
        warnings = [*self.notes]
        if classes.only_one and not self.task.inspection:
            warnings.append(
                f"The task has one class, {classes.names[0]!r}, so its answer is novelty: above 1, "
                "an image is unknown. To measure it, evaluate with other images."
            )
        counted = zip(classes.names, pictures, strict=True)
        if few := [name for name, count in counted if count < LEAST_TO_HOLD_OUT]:
            warnings.append(
                f"These classes have fewer than {LEAST_TO_HOLD_OUT} distinct images, and will be "
                f"the least reliable: {listed(few)}."
            )
        if accuracy and accuracy.zero_shot is not None and accuracy.learned <= accuracy.zero_shot:
            warnings.append(_no_gain(accuracy.images, accuracy.learned, accuracy.zero_shot))
        return warnings


def fit_task(examples: Examples, backbone: Backbone, grouping: Grouping | None = None) -> Fitted:
    """Fit a task of `ridge` or `diki-plus`. Give `grouping` if `find_groups` has run already."""
    check_count(len(examples))
    if grouping is None:
        examples, grouping = find_groups(examples, examples.head_shares(backbone.depth))
    examples = examples.take(grouping.order)
    distinct, classes = examples.take(slice(grouping.distinct)), examples.classes

    surveyed = survey(distinct, examples.head_shares(backbone.depth))
    head, left_out = fit_head(surveyed.examples if surveyed else distinct, backbone)
    anchors = draw_anchors(distinct, gate_shares(backbone.depth))
    inspection: Inspection | None
    novelties: Tensor | None
    if surveyed:
        inspection, answers, novelties, notes = fit_inspection(surveyed, head, left_out)
        novelty = surveyed.novelty
    else:
        inspection, answers, novelties = None, head.left_out_answers(left_out), None
        novelty = fit_novelty(distinct, head, anchors, left_out.only(left_out.sampled))
        notes = (_TOO_FEW_FRAMES,) if examples.frames else ()
    notes = (*grouping.warnings, *notes)
    trained = [examples.tuning.digests] if examples.tuning else []
    digests = torch.cat([examples.digests, examples.other_digests, *trained])
    task = Task(
        method=examples.method,
        classes=classes,
        preprocessing=examples.preprocessing,
        images=len(examples),
        digests=digests[digests >= 0].unique(),
        shapes=Shapes.of(examples.sizes),
        gate=NeighbourGate.fit(distinct, gate_shares(backbone.depth), anchors),
        head=head,
        novelty=novelty,
        record=TrackRecord.fit(distinct, answers),
        inspection=inspection,
    )
    if classes.only_one and not inspection:
        return Fitted(task, examples, None, notes)
    pictures = count_by_class(distinct.targets, distinct.picture_ids)
    accuracy, frozen = None, None
    if len(head.members) > 1:
        frozen = head_of(head.members[:1], head.class_boost, distinct, left_out)
    if pictures.max() >= LEAST_TO_HOLD_OUT and answers.sampled.any() and not classes.only_one:
        accuracy = alone = Accuracy.of_left_out(distinct, answers)
        if frozen:
            alone = Accuracy.of_left_out(distinct, frozen.left_out_answers(left_out))
        accuracy = accuracy._replace(frozen=alone.learned)
        if lone := [*compress(classes.names, ~judged_classes(distinct) & (pictures > 1))]:
            notes += (
                "The accuracy leaves out these classes, and --min-accuracy accepts none of them, "
                f"since each lies in one group: {listed(lone)}.",
            )
    return Fitted(task, examples, accuracy, notes, answers, anchors, frozen, novelties=novelties)


def _why_unmeasured(most_pictures: int) -> str:
    if most_pictures >= LEAST_TO_HOLD_OUT:
        return (
            "No group can be held out, so accuracy was not measured. Give each class images from "
            "several groups, or learn with --val."
        )
    return (
        "There are too few images to hold any out, so accuracy was not measured and the gate is "
        f"rough. Give a class at least {LEAST_TO_HOLD_OUT} distinct images, or learn with --val."
    )


def _no_gain(images: int, learned: float, zero_shot: float) -> str:
    found = (
        f"Learning did not help on the {images} held-out images: {learned:.1%}, against "
        f"{zero_shot:.1%} zero-shot."
    )
    if images < _ENOUGH_TO_TELL:
        return f"{found} So few prove little; evaluate the task on more."
    return found if zero_shot >= 0.9 else f"{found} Check the labels, or add images."
