"""What a bank returns. `to_dict` gives the keys that the command line and the server print."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy import ndarray
    from PIL.Image import Image


@dataclass(frozen=True)
class _Result:
    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class LabelScore:
    label: str
    score: float


@dataclass(frozen=True)
class Prediction(_Result):
    """The answer for one image. For an unreadable one, only `image` and `error` are set."""

    image: str | None  # None for an image in memory
    task: str | None = None  # None when the frozen model answered
    label: str | None = None
    score: float | None = None
    familiar: bool | None = None
    top: tuple[LabelScore, ...] = ()
    error: str | None = None

    def to_dict(self) -> dict[str, Any]:
        if self.error is not None:
            return {"image": self.image, "error": self.error}
        keys = asdict(self) | {"top": [asdict(entry) for entry in self.top]}
        del keys["error"]
        return keys


@dataclass(frozen=True)
class TaskInfo(_Result):
    """One task of a bank. For a file that cannot be used, `error` says why."""

    name: str
    method: str | None
    classes: list[str]
    images: int | None
    error: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "error" or value}


@dataclass(frozen=True)
class Changes:
    """What an update did. The first three count images."""

    added: int
    relabelled: int
    removed: int  # forgotten, or dropped with their class
    new_classes: list[str]
    removed_classes: list[str]  # dropped, or left with no image
    renamed: dict[str, str]  # from old name to new; a merge too


@dataclass(frozen=True)
class LearnReport(_Result):
    """Both accuracies are on the held-out images, and None if there were too few to hold out."""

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

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "changes" or value}


@dataclass(frozen=True)
class ClassResult:
    images: int
    accuracy: float
    zero_shot_accuracy: float
    predicted: dict[str, int]  # this class's row of the confusion matrix, without its zeros


@dataclass(frozen=True)
class Evaluation(_Result):
    images: int
    accuracy: float
    zero_shot_accuracy: float
    familiar_share: float
    per_class: dict[str, ClassResult]
    missing_classes: list[str]  # taught, but not in the data
    empty_classes: list[str]  # in the data, with no images
    extra_classes: list[str]  # in the data, but never taught; their images are not counted
    training_images: int  # counted images that the bank also learned from
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class Explanation:
    """Each map has a value for each patch of `picture`; the higher, the more it counted."""

    prediction: Prediction
    zero_shot: LabelScore  # the frozen model's answer, among the same labels
    picture: "Image"  # as the backbone sees it
    frozen_map: "ndarray"
    bank_map: "ndarray"
