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
    texts: Tensor  # the frozen model's unit features of the prompts, or zeros if it reads no text
    multi_label: bool = False  # they are tags, of which an image may have any number

    def __len__(self) -> int:
        return len(self.names)

    @property
    def only_one(self) -> bool:
        """Then there is no other label to give, and so no accuracy: novelty is the answer."""
        return len(self) == 1 and not self.multi_label

    @property
    def has_zero_shot(self) -> bool:
        return bool(self.texts.any())

    @property
    def described(self) -> dict[str, str]:
        """Each name's description."""
        return dict(zip(self.names, self.descriptions, strict=True))

    @property
    def prompts(self) -> list[str]:
        return [prompt(self.template, description) for description in self.descriptions]

    def chosen(self, probabilities: Tensor) -> Tensor:
        """The answer for each image, in the form of `Examples.targets`."""
        return probabilities >= 0.5 if self.multi_label else probabilities.argmax(-1)

    def confidence(self, probabilities: Tensor) -> Tensor:
        """The probability that the whole of each answer is right."""
        if self.multi_label:
            return probabilities.maximum(1 - probabilities).prod(-1)
        return probabilities.amax(-1)

    @cached_property
    def positions(self) -> dict[str, int]:
        """By `label_key`."""
        return {label_key(name): position for position, name in enumerate(self.names)}
