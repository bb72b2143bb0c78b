"""What a bank returns. `to_dict` gives the keys that the command line and the server print.

On a backbone that reads no text, whatever speaks of zero-shot is None.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any

from diki.errors import listed

if TYPE_CHECKING:
    from numpy import ndarray
    from PIL.Image import Image

_IF_SET = ("error", "multi_label", "changes", "tags", "training", "comparison")
_OF_DEFECTS = ("good", "auroc", "false_alarms", "caught")  # given if there is a good class


@dataclass(frozen=True)
class _Result:
    def to_dict(self) -> dict[str, Any]:
        found = {key: value for key, value in asdict(self).items() if value or key not in _IF_SET}
        return {key: it for key, it in found.items() if found.get("good") or key not in _OF_DEFECTS}


@dataclass(frozen=True)
class LabelScore:
    label: str
    score: float


@dataclass(frozen=True)
class Prediction(_Result):
    """The answer for one image. For an unreadable one, only `image` and `error` are set."""

    image: str | None  # None for an image in memory
    task: str | None = None  # None when the frozen model answered
    label: str | None = None  # None for an image that a task of one class rejects
    score: float | None = None
    familiar: bool | None = None
    top: tuple[LabelScore, ...] = ()
    error: str | None = None
    novelty: float | None = None  # 0 for the task's median example; 5% of them lie beyond 1
    accepted: bool | None = None  # whether the answer meets `min_accuracy` and `max_miss`, if given
    labels: tuple[str, ...] | None = None  # from a multi-label task, the likeliest first
    warning: str | None = None  # why to doubt the answer, or why none is accepted; also logged
    region: tuple[int, int, int, int] | None = None  # the strangest place: left, top, right, bottom
    time: float | None = None  # in seconds, for a frame of a video
    version: str | None = None  # of the task that answered

    @property
    def is_unknown(self) -> bool:
        """Say whether a task answered without knowing the image, so that its label is a guess."""
        return self.error is None and (self.label is None or bool(self.task and not self.familiar))

    def to_dict(self) -> dict[str, Any]:
        if self.error is not None:
            return {"image": self.image, "error": self.error}
        keys = {key: getattr(self, key) for key in ("image", "task", "label", "score", "familiar")}
        keys |= {"top": [asdict(entry) for entry in self.top], "novelty": self.novelty}
        if self.accepted is not None:
            keys["accepted"] = self.accepted
        if self.labels is not None:
            keys["labels"] = list(self.labels)
        keys["region"] = self.region and list(self.region)
        if self.time is not None:
            keys["time"] = self.time
        return keys | {"version": self.version}


@dataclass(frozen=True)
class Suggestion(Prediction):
    """An image worth labelling, with the task's guess."""

    index: int = 0  # its place among the images given


@dataclass(frozen=True)
class Neighbour:
    """One of a task's examples that is like some image."""

    image: str | None  # the path that it was learned under
    id: str
    label: str  # tags are joined by semicolons
    similarity: float  # a cosine, in the space of the task's head


@dataclass(frozen=True)
class Suspect(_Result):
    """An example that the task's other examples would label otherwise."""

    image: str | None
    id: str
    label: str  # tags are joined by semicolons, here and in `suggested`
    suggested: str
    score: float  # from 0 to 1; above 1/2, the suggestion is the likelier


@dataclass(frozen=True)
class TaskInfo(_Result):
    """One task of a bank. For a file that cannot be used, `error` says why."""

    name: str
    method: str | None
    classes: list[str]
    images: int | None
    error: str | None = None
    multi_label: bool = False
    version: str | None = None


@dataclass(frozen=True)
class Version(_Result):
    """One write of a task."""

    version: str  # a hash of all that the task then answered by
    date: str  # in ISO 8601, UTC
    change: str
    accuracy: float | None = None  # as that write reported it
    images: int | None = None
    previous: str | None = None  # the version that an undo of this one leads to
    by_hand: bool = False  # it was written by the teaching page
    current: bool = False


@dataclass(frozen=True)
class TableReport:
    file: str
    columns: dict[str, str]  # which gave the images, the labels, the splits and the groups
    unread: list[str]  # the other columns


@dataclass(frozen=True)
class SplitReport:
    images: int
    classes: dict[str, int]  # how many images each has
    groups: int  # those that the data names; near-copies are found only in learning


@dataclass(frozen=True)
class DataReport(_Result):
    """How a labelled set is read."""

    format: str
    tables: list[TableReport]
    splits: dict[str, SplitReport]  # train, val and test, or else the one key "all"
    left_out: dict[str, list[str]]  # files, by the reason
    missing: list[str]  # listed, but not on disk
    warnings: list[str]


@dataclass(frozen=True)
class Changes:
    """What an update did. The first three fields count images."""

    added: int
    relabelled: int
    removed: int  # forgotten, or dropped with their class
    new_classes: list[str]
    removed_classes: list[str]  # dropped, or left with no image
    renamed: dict[str, str]  # from old name to new; a merge too

    def __str__(self) -> str:
        counts = {"Added": self.added, "Relabelled": self.relabelled, "Removed": self.removed}
        said = [f"{verb} {n} image{'s' * (n != 1)}." for verb, n in counts.items() if n]
        for kind, names in (("New", self.new_classes), ("Removed", self.removed_classes)):
            said += [f"{kind} classes: {listed(names)}."] if names else []
        said += [f"{old!r} is now {new!r}." for old, new in self.renamed.items()]
        return " ".join(said) or "Its images and labels are as before."


@dataclass(frozen=True)
class TagResult:
    images: int  # how many have the tag
    precision: float
    recall: float
    average_precision: float


@dataclass(frozen=True)
class TagScores:
    """How a multi-label task did. Its `accuracy` counts an image only if every tag is right."""

    mean_average_precision: float
    zero_shot_mean_average_precision: float | None
    micro_f1: float
    per_tag: dict[str, TagResult]


@dataclass(frozen=True)
class Recall:
    """How often one class was found."""

    label: str
    recall: float
    found: int
    images: int


def recall_fields(recalls: Sequence[Recall]) -> dict[str, Any]:
    """Compute the fields of a report that keep a rare class from hiding in the accuracy."""
    return {
        "balanced_accuracy": fmean(each.recall for each in recalls) if recalls else None,
        "recall": {each.label: each.recall for each in recalls},
        "worst": min(recalls, key=lambda each: (each.recall, -each.images), default=None),
    }


@dataclass(frozen=True)
class Training:
    """Whether `diki-plus` trained a branch, and what that gave on the left-out examples."""

    outcome: str  # "helped", "no gain", "not needed" or "too few images"; only the first keeps it
    frozen_accuracy: float | None = None
    trained_accuracy: float | None = None  # None if nothing was trained
    augmentations: tuple[str, ...] = ()  # the changes to its pictures that proved safe


@dataclass(frozen=True)
class LearnReport(_Result):
    """The report of `learn`, `update` or `train`.

    The accuracies are on the held-out images, and None if there were too few to hold out.
    """

    task: str
    method: str
    classes: list[str]
    images: int
    held_out: int
    accuracy: float | None
    zero_shot_accuracy: float | None
    seconds: float
    warnings: list[str]
    changes: Changes | None = None  # from an update
    accuracy_interval: tuple[float, float] | None = None  # at 95%
    groups: int = 0  # among the held-out images; each counts once
    without_branch: int = 0  # held-out images that the branch could not leave out
    tags: TagScores | None = None
    device: str = "cpu"  # the device that did the work
    balanced_accuracy: float | None = None  # the mean of `recall`
    recall: dict[str, float] = field(default_factory=dict)  # of each class that was judged
    worst: Recall | None = None
    frozen_accuracy: float | None = None  # that of the frozen head alone
    training: Training | None = None  # unless this call left the branch as it was
    good: str | None = None  # the class that frames are compared with, if the task inspects
    auroc: float | None = None  # these three are of left-out frames, as in `Evaluation`
    false_alarms: float | None = None
    caught: dict[str, float] = field(default_factory=dict)
    version: str = ""
    previous_version: str | None = None  # the rest is from an update or a training
    previous_accuracy: float | None = None  # on the left-out examples, as it was before
    compared: int = 0  # given images whose labels the task knew beforehand
    disagreed: int = 0  # those of them to which it gave another label
    versions_deleted: int = 0  # since they held a forgotten image


@dataclass(frozen=True)
class ClassResult:
    images: int
    accuracy: float
    zero_shot_accuracy: float | None
    predicted: dict[str, int]  # this class's row of the confusion matrix, without its zeros


@dataclass(frozen=True)
class Coverage:
    """The accuracy among the most confident answers."""

    share: float  # of all answers
    accuracy: float
    confidence: float  # the least among them


@dataclass(frozen=True)
class Confusion:
    label: str
    predicted: str
    images: int


@dataclass(frozen=True)
class Difference:
    """An image that one of two versions gets right, and the other wrong."""

    image: str | None
    label: str
    before: str
    after: str


@dataclass(frozen=True)
class Comparison:
    """The version in use against an earlier one, on the images that count for both."""

    task: str
    version: str
    against: str
    images: int
    accuracy: float
    against_accuracy: float
    mended: list[Difference]
    broken: list[Difference]
    p_value: float  # the chance of so lopsided a result, were the two equally good
    significant: bool  # that chance is below 1 in 20


@dataclass(frozen=True)
class Evaluation(_Result):
    images: int
    accuracy: float
    zero_shot_accuracy: float | None  # None for a multi-label task
    familiar_share: float
    per_class: dict[str, ClassResult]
    missing_classes: list[str]  # taught, but not in the data
    empty_classes: list[str]  # in the data, with no images
    extra_classes: list[str]  # in the data, but never taught; their images are not counted
    training_images: int  # taught images or copies; each counts by its left-out answer, if any
    warnings: list[str]
    accuracy_interval: tuple[float, float] = (0.0, 1.0)  # at 95%
    coverage: list[Coverage] = field(default_factory=list)
    confused: list[Confusion] = field(default_factory=list)  # the most frequent first
    tags: TagScores | None = None
    balanced_accuracy: float | None = None  # the mean of `recall`
    recall: dict[str, float] = field(default_factory=dict)  # of each class that was judged
    worst: Recall | None = None
    good: str | None = None  # the task's lone or good class; every other is a kind of defect
    auroc: float | None = None  # of novelty, for defective frames against good ones
    false_alarms: float | None = None  # the share of good frames that is flagged
    caught: dict[str, float] = field(default_factory=dict)  # the share flagged, for each kind
    comparison: Comparison | None = None


@dataclass(frozen=True)
class ExportReport(_Result):
    """The report of `export`.

    Agreement and accuracies are None without images to check on. Accuracies omit taught images.
    """

    task: str
    file: str
    size: int  # in bytes
    int8: bool
    classes: list[str]
    images: int = 0
    agreement: float | None = None  # the share of images that export and bank label alike
    accuracy: float | None = None
    bank_accuracy: float | None = None
    warnings: list[str] = field(default_factory=list)
    version: str = ""
    reveals: str = ""  # what whoever has the file can tell of the task's images


@dataclass(frozen=True)
class TaskSummary:
    """What one task, or else the frozen model, said of many images."""

    task: str | None
    version: str | None
    images: int
    labels: dict[str, int]  # the commonest first, and without the unknown images
    unknown: int
    unusual: int  # those with a novelty above 1
    expected_share: float | None  # of unusual ones, among images like the task's examples
    drifted: bool  # they are more than chance explains


@dataclass(frozen=True)
class Summary(_Result):
    """The answers of one `predict`, counted."""

    images: int
    unreadable: int
    resumed: int  # those whose rows an earlier run had written
    tasks: list[TaskSummary]


@dataclass(frozen=True, eq=False)
class Explanation:
    """Why an image got its label. Maps score each patch of `picture` by how much it counted."""

    prediction: Prediction
    zero_shot: LabelScore | None  # the frozen model's answer, among the same labels
    picture: "Image"  # as the task that answered sees it
    frozen_map: "ndarray | None"
    bank_map: "ndarray"
    neighbours: tuple[Neighbour, ...] = ()  # the nearest examples of the task that answered
    marked: "Image" = field(kw_only=True)  # the picture under `bank_map`, with any region
