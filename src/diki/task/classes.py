"""A task's labels, and the prompts that stand for them."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from diki.data.labels import label_key, prompt


@dataclass(frozen=True, eq=False)
class Classes:
    names: tuple[str, ...]
    descriptions: tuple[str, ...]  # what stands for each class in its prompt
    template: str
    texts: Tensor  # the frozen model's unit features of the prompts

    def __len__(self) -> int:
        return len(self.names)

    @property
    def prompts(self) -> list[str]:
        return [prompt(self.template, description) for description in self.descriptions]

    @cached_property
    def positions(self) -> dict[str, int]:
        """By `label_key`."""
        return {label_key(name): position for position, name in enumerate(self.names)}
