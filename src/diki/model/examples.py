"""A task's classes and examples. All of a task but its branch is fitted from these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from diki.backbone.encoder import Features, Shares, gate_shares, head_shares
from diki.data.images import Preprocessing
from diki.data.labels import DEFAULT_TEMPLATE, label_key, prompt
from diki.data.origins import Origins, example_id
from diki.errors import DikiError
from diki.model.sketches import SKETCH

if TYPE_CHECKING:
    from diki.model.frames import Frames
    from diki.model.tuned import Tuning

MAX_EXAMPLES = 200_000
LEAST_TO_HOLD_OUT = 4  # distinct pictures that a class needs before it can spare one

Labels = Sequence[tuple[int, ...]]  # for each image, the positions of its class or its tags


@dataclass(frozen=True, eq=False)
class Classes:
    """A task's labels, and the prompts that stand for them."""

    names: tuple[str, ...]
    descriptions: tuple[str, ...]  # what stands for each class in its prompt
    template: str
    texts: Tensor  # the frozen model's unit features of the prompts, or zeros if it reads no text
    multi_label: bool = False  # they are tags, of which an image may have any number

    @classmethod
    def named(cls, names: Iterable[str], *, multi_label: bool = False) -> "Classes":
        """Make classes whose prompts are not encoded yet."""
        names = tuple(names)
        return cls(names, names, DEFAULT_TEMPLATE, torch.empty(len(names), 0), multi_label)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def only_one(self) -> bool:
        """A task of one class has no other label to give, so novelty is its answer."""
        return len(self) == 1 and not self.multi_label

    @property
    def has_zero_shot(self) -> bool:
        return bool(self.texts.any())

    @property
    def described(self) -> dict[str, str]:
        return dict(zip(self.names, self.descriptions, strict=True))

    @property
    def prompts(self) -> list[str]:
        return [prompt(self.template, description) for description in self.descriptions]

    @cached_property
    def positions(self) -> dict[str, int]:
        """Each class's position, by the `label_key` of its name."""
        return {label_key(name): position for position, name in enumerate(self.names)}

    def targets(self, labels: Labels) -> Tensor:
        """Turn labels into a class for each image, or a row with a bool for each tag."""
        positions = [label for its in labels for label in its]
        if not self.multi_label:
            return torch.tensor(positions, dtype=torch.long)
        targets = torch.zeros(len(labels), len(self), dtype=torch.bool)
        targets[[row for row, its in enumerate(labels) for _ in its], positions] = True
        return targets

    def chosen(self, probabilities: Tensor) -> Tensor:
        """Pick the answer for each image, in the form of `targets`."""
        return probabilities >= 0.5 if self.multi_label else probabilities.argmax(-1)

    def confidence(self, probabilities: Tensor) -> Tensor:
        """The probability that the whole of each answer is right."""
        if self.multi_label:
            return probabilities.maximum(1 - probabilities).prod(-1)
        return probabilities.amax(-1)

    def text(self, target: Tensor) -> str:
        """Spell out one image's target. Tags are joined by semicolons."""
        positions = target.nonzero()[:, 0].tolist() if target.ndim else [int(target)]
        return ";".join(self.names[position] for position in positions)


@dataclass(frozen=True, eq=False)
class Examples:
    """Labelled images without their pixels. Row r of each field down to `origins` is one image.

    Decoding makes them with no features. `Pictures` adds those, and `find_groups` the groups.
    """

    features: Features  # in fp16, as they are stored, so that a refit sees what the first fit saw
    targets: Tensor  # its class, or a bool for each tag
    unchecked: Tensor  # true for a tag that came after the image; no columns if there are no tags
    digests: Tensor  # a hash of its pixels; negative where that is not known
    sketches: Tensor  # to know it again after it was saved anew; zeros where it has none
    sizes: Tensor  # its width and height; zeros where those are not known
    given_groups: Tensor  # the `group_number` that the user gave it, or 0
    groups: Tensor  # images that are left out together share a number, from `find_groups`
    picture_ids: Tensor  # and so do the copies of one picture
    origins: tuple[Origins, ...]
    classes: Classes
    preprocessing: Preprocessing
    other_digests: Tensor  # of images that the task learned from, and that have no row or no digest
    missing: int = 0  # images that a migrated task was fitted to, and did not keep
    method: str = "ridge"
    seed: int = 0
    tuning: "Tuning | None" = None  # the branch, which cannot be made again without the pixels
    frames: "Frames | None" = None  # nor can the patches of a task that inspects

    @classmethod
    def of(
        cls, classes: Classes, preprocessing: Preprocessing, labels: Labels, **known: Any
    ) -> "Examples":
        """Make examples with those labels and the `known` fields. The other fields are blank."""
        count, zeros = len(labels), partial(torch.zeros, len(labels), dtype=torch.long)
        blank = cls(
            features=Features({}),
            targets=classes.targets(labels),
            unchecked=torch.zeros(count, len(classes) * classes.multi_label, dtype=torch.bool),
            digests=zeros(),
            sketches=torch.zeros(count, SKETCH, dtype=torch.float16),
            sizes=zeros(2),
            given_groups=zeros(),
            groups=torch.arange(count),
            picture_ids=torch.arange(count),
            origins=((),) * count,
            classes=classes,
            preprocessing=preprocessing,
            other_digests=torch.empty(0, dtype=torch.long),
        )
        return replace(blank, **known)

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Tensor | slice) -> "Examples":
        """Pick some rows. A slice shares the memory of these examples."""
        names = [each.name for each in fields(self)]
        columns = {name: getattr(self, name)[rows] for name in names[: names.index("origins")]}
        origins = tuple(self.origins[row] for row in torch.arange(len(self))[rows].tolist())
        return replace(self, origins=origins, **columns)

    @cached_property
    def labels(self) -> Labels:
        if self.targets.ndim == 1:
            return [(target,) for target in self.targets.tolist()]
        return [tuple(row.nonzero()[0].tolist()) for row in self.targets.numpy()]

    @cached_property
    def strata(self) -> Tensor:
        """A class to draw each image by. That of a tagged image stands for its rarest tag."""
        if self.targets.ndim == 1:
            return self.targets
        order = self.targets.sum(0).argsort(stable=True)
        untagged = ~self.targets.any(1, keepdim=True)
        rarest = torch.cat([self.targets[:, order], untagged], dim=1).byte().argmax(1)
        return rarest.unique(return_inverse=True)[1]

    def origins_by_digest(self) -> dict[int, Origins]:
        """Gather the origins of each picture, which may have several rows."""
        found: dict[int, Origins] = {}
        for each, its in zip(self.digests.tolist(), self.origins, strict=True):
            found[each] = tuple(dict.fromkeys((*found.get(each, ()), *its)))
        return found

    def shown(self) -> list[str]:
        """Name each picture for a message: by its latest path, or else by its id."""
        names = self.origins_by_digest().items()
        return [its[0].path if its else example_id(each) for each, its in names]

    def has_head_parts(self, depth: int) -> bool:
        """A migrated task may have kept only the parts of its gate."""
        return head_shares(depth).keys() <= self.features.parts.keys()

    def head_shares(self, depth: int) -> Shares:
        """The parts that a head on these examples reads."""
        return head_shares(depth) if self.has_head_parts(depth) else gate_shares(depth)


def check_count(images: int) -> None:
    if images > MAX_EXAMPLES:
        raise DikiError(
            f"The task would have {images:,} images, and the limit is {MAX_EXAMPLES:,}, so nothing "
            "was written. Give fewer, as `learn --shots` does, or split them into several tasks."
        )


def round_robin(kinds: Tensor) -> Tensor:
    """Order rows so that the first of each kind comes first, then the second of each, and so on."""
    grouped = kinds.argsort(stable=True)
    turn = torch.arange(len(kinds)) - torch.searchsorted(kinds[grouped], kinds[grouped])
    return grouped[turn.argsort(stable=True)]
