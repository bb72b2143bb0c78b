"""What the image tower makes of some images, as named parts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Part(NamedTuple):
    """One vector an image: the tower's output, or a statistic of the tokens after `block`."""

    kind: str  # "embedding", "adapted", "mean" or "deviation"
    block: int = 0

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.block}" if self.block else self.kind


EMBEDDING = Part("embedding")  # the frozen model's output, which meets text
ADAPTED = Part("adapted")  # the same through a task's branch
Shares = Mapping[Part, float]  # how much of the variance each part gets; they sum to 1


def two_thirds(depth: int) -> int:
    """The block where the default branch ends and tokens are first read: 8 of 12."""
    return max(2 * depth // 3, 1)


def head_shares(depth: int) -> Shares:
    """Tokens from inside the tower keep detail that captions never name."""
    middle, late = two_thirds(depth), math.ceil(5 * depth / 6)
    inner = {Part("mean", middle), Part("deviation", middle), Part("mean", late)}
    return {EMBEDDING: 1 / 2} | dict.fromkeys(sorted(inner), 1 / 2 / len(inner))


def gate_shares(depth: int) -> Shares:
    """Gates are compared with each other, so changing these would unsettle stored tasks."""
    return {EMBEDDING: 2 / 3, Part("mean", two_thirds(depth)): 1 / 3}


@dataclass(frozen=True)
class Features:
    """Each part is (images, width), with rows of unit length, on the CPU."""

    parts: Mapping[Part, Tensor]

    @property
    def embedding(self) -> Tensor:
        return self.parts[EMBEDDING]

    def __len__(self) -> int:
        return len(self.embedding)

    def __getitem__(self, rows: Tensor | slice | list[int]) -> "Features":
        return Features({part: values[rows] for part, values in self.parts.items()})

    def only(self, parts: Iterable[Part]) -> "Features":
        return Features({part: self.parts[part] for part in parts})

    def with_adapted(self, embeddings: Tensor) -> "Features":
        return Features({**self.parts, ADAPTED: embeddings})

    def to(self, dtype: torch.dtype) -> "Features":
        return Features({part: values.to(dtype) for part, values in self.parts.items()})

    def matrix(self, parts: Iterable[Part]) -> Tensor:
        """Those parts side by side, in fp32."""
        return torch.cat([self.parts[part] for part in parts], dim=1).float()

    @property
    def widths(self) -> dict[Part, int]:
        return {part: values.shape[1] for part, values in self.parts.items()}

    @staticmethod
    def of_matrix(matrix: Tensor, widths: Mapping[Part, int]) -> "Features":
        """The reverse of `matrix`, in that tensor's precision."""
        return Features(dict(zip(widths, matrix.split([*widths.values()], dim=1), strict=True)))

    @staticmethod
    def join(pieces: Sequence["Features"]) -> "Features":
        """One below another."""
        parts = pieces[0].parts
        return Features({part: torch.cat([each.parts[part] for each in pieces]) for part in parts})
