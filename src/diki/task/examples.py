"""What a task of `ridge` or `diki-plus` keeps, and all that it is derived from."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diki.backbone.branch import Branch
from diki.data.labels import DEFAULT_TEMPLATE
from diki.encode.features import Features
from diki.task.classes import Classes

MAX_EXAMPLES = 20_000


@dataclass(frozen=True, eq=False)
class Tuning:
    """What was trained, which cannot be derived again without the pixels."""

    branch: Branch
    texts: Tensor  # each class's tuned text features, times the backbone's logit scale
    digests: Tensor  # of the images that it trained on


@dataclass(frozen=True, eq=False)
class Examples:
    """Row r of each of the first seven fields is one image."""

    features: Features  # in fp16, as they are stored, so that a refit sees what the first fit saw
    targets: Tensor  # its class, or a bool for each tag
    digests: Tensor  # hashes of the pixels; negative where those are not known
    groups: Tensor  # those that are left out together share a number
    given_groups: Tensor  # the `group_number` that the user gave it, or 0
    sizes: Tensor  # its width and height; zeros where those are not known
    names: tuple[tuple[str, ...], ...]  # the paths that it came under, the latest first
    classes: Classes
    method: str
    seed: int
    tuning: Tuning | None
    unkept: Tensor  # digests of images that were learned from, and have no row

    @classmethod
    def none(cls, like: Features) -> "Examples":
        """Those of a task of `ridge` before its first image."""
        rows = torch.empty(0, dtype=torch.long)
        classes = Classes((), (), DEFAULT_TEMPLATE, like.embedding[:0])
        sizes = rows.view(0, 2)
        return cls(like[:0], rows, rows, rows, rows, sizes, (), classes, "ridge", 0, None, rows)

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Tensor) -> "Examples":
        return replace(
            self,
            features=self.features[rows],
            targets=self.targets[rows],
            digests=self.digests[rows],
            groups=self.groups[rows],
            given_groups=self.given_groups[rows],
            sizes=self.sizes[rows],
            names=tuple(self.names[row] for row in rows.tolist()),
        )

    def trimmed(self) -> "Examples":
        """At most `MAX_EXAMPLES`, evenly by class."""
        kept = in_turns(strata(self.targets))[:MAX_EXAMPLES]
        unkept = torch.cat([self.unkept, self.digests]).unique()
        unkept = unkept[(unkept >= 0) & ~torch.isin(unkept, self.digests[kept])]
        return replace(self.take(kept), unkept=unkept)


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
