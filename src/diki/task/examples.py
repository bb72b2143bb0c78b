"""What a task of `ridge` or `diki-plus` keeps, and all that it is derived from."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diki.backbone.branch import Branch
from diki.data.labels import DEFAULT_TEMPLATE
from diki.data.origins import Origins
from diki.data.preprocessing import Preprocessing
from diki.data.sketches import SKETCH
from diki.encode.features import Features
from diki.errors import DikiError
from diki.task.classes import Classes

MAX_EXAMPLES = 200_000


@dataclass(frozen=True, eq=False)
class Tuning:
    """What was trained, which cannot be derived again without the pixels."""

    branch: Branch
    texts: Tensor  # each class's tuned text features, times the backbone's logit scale
    digests: Tensor  # of the images that it trained on


@dataclass(frozen=True, eq=False)
class Examples:
    """Row r of each of the fields down to `origins` is one image."""

    features: Features  # in fp16, as they are stored, so that a refit sees what the first fit saw
    targets: Tensor  # its class, or a bool for each tag
    unsaid: Tensor  # true for a tag that came after the image; it has no columns for classes
    digests: Tensor  # hashes of the pixels; negative where those are not known
    sketches: Tensor  # to know it again after it was saved anew; zeros where it has none
    groups: Tensor  # those that are left out together share a number
    given_groups: Tensor  # the `group_number` that the user gave it, or 0
    sizes: Tensor  # its width and height; zeros where those are not known
    origins: tuple[Origins, ...]
    classes: Classes
    preprocessing: Preprocessing
    method: str
    seed: int
    tuning: Tuning | None
    unkept: Tensor  # digests of images that were learned from, and have no row

    @classmethod
    def none(cls, like: Features, preprocessing: Preprocessing) -> "Examples":
        """Those of a task of `ridge` before its first image."""
        rows = torch.empty(0, dtype=torch.long)
        return cls(
            features=like[:0],
            targets=rows,
            unsaid=torch.empty(0, 0, dtype=torch.bool),
            digests=rows,
            sketches=torch.empty(0, SKETCH, dtype=torch.float16),
            groups=rows,
            given_groups=rows,
            sizes=rows.view(0, 2),
            origins=(),
            classes=Classes((), (), DEFAULT_TEMPLATE, like.embedding[:0]),
            preprocessing=preprocessing,
            method="ridge",
            seed=0,
            tuning=None,
            unkept=rows,
        )

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Tensor | slice) -> "Examples":
        """A slice shares their memory."""
        return replace(
            self,
            features=self.features[rows],
            targets=self.targets[rows],
            unsaid=self.unsaid[rows],
            digests=self.digests[rows],
            sketches=self.sketches[rows],
            groups=self.groups[rows],
            given_groups=self.given_groups[rows],
            sizes=self.sizes[rows],
            origins=tuple(self.origins[row] for row in torch.arange(len(self))[rows].tolist()),
        )


def check_count(images: int) -> None:
    if images > MAX_EXAMPLES:
        raise DikiError(
            f"The task would have {images:,} images, and the limit is {MAX_EXAMPLES:,}, so nothing "
            "was written. Give fewer, as `learn --shots` does, or split them into several tasks."
        )


def strata(targets: Tensor) -> Tensor:
    """A class to draw each image by. That of a tagged image stands for its rarest tag."""
    if targets.ndim == 1:
        return targets
    order = targets.sum(0).argsort(stable=True)
    untagged = ~targets.any(1, keepdim=True)
    rarest = torch.cat([targets[:, order], untagged], dim=1).byte().argmax(1)
    return rarest.unique(return_inverse=True)[1]


def in_turns(kinds: Tensor) -> Tensor:
    """The first row of each kind, then the second of each, and so on."""
    grouped = kinds.argsort(stable=True)
    turn = torch.arange(len(kinds)) - torch.searchsorted(kinds[grouped], kinds[grouped])
    return grouped[turn.argsort(stable=True)]


def example_id(digest: int) -> str:
    """How messages and `forget` name an example, with or without its file."""
    return f"{digest % 2**64:016x}"


def example_digest(identity: str) -> int:
    return int.from_bytes(bytes.fromhex(identity), signed=True)
