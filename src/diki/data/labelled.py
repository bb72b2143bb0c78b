"""Images with their class names, wherever they came from."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from diki.data.images import ImageSource
from diki.data.labels import distinct_labels, label_key, prompt, tidy_label
from diki.errors import DikiError, UsageError


class LazyImages(Sequence[ImageSource]):
    """Images that are fetched one at a time, when they are asked for."""

    def __init__(self, fetch: Callable[[int], ImageSource], rows: Sequence[int]):
        self._fetch = fetch
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyImages(self._fetch, self._rows[index])
        return self._fetch(self._rows[index])


@dataclass(frozen=True)
class LabelledSet:
    source: str  # how messages refer to the set
    images: Sequence[ImageSource]
    targets: Sequence[int]  # each image's position in `classes`
    classes: tuple[str, ...]  # a class may have no images
    descriptions: Mapping[str, str] = field(default_factory=dict)  # by `label_key`

    @classmethod
    def of(
        cls,
        source: str,
        images: Sequence[ImageSource],
        labels: Sequence[str],
        *,
        empty: Iterable[str] = (),
    ) -> "LabelledSet":
        """Classes in order of name. Labels that match are one class."""
        spellings = {label: tidy_label(label) for label in labels}
        try:
            names = distinct_labels([*spellings.values(), *empty])
        except UsageError as error:
            raise DikiError(f"{source}: {error}") from error
        classes = tuple(sorted(names, key=label_key))
        positions = {label_key(name): position for position, name in enumerate(classes)}
        targets = {label: positions[label_key(label)] for label in spellings}
        return cls(source, images, [targets[label] for label in labels], classes)

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def empty_classes(self) -> list[str]:
        present = set(self.targets)
        return [name for position, name in enumerate(self.classes) if position not in present]

    def prompts(self, template: str) -> list[str]:
        return [prompt(template, self.description(name)) for name in self.classes]

    def description(self, name: str) -> str:
        return self.descriptions.get(label_key(name), name)

    def take(self, rows: Sequence[int]) -> "LabelledSet":
        images = LazyImages(self.images.__getitem__, rows)
        return replace(self, images=images, targets=[self.targets[row] for row in rows])

    def sample(self, shots: int, seed: int) -> "LabelledSet":
        """At most `shots` images of each class."""
        by_class = defaultdict(list)
        for row, target in enumerate(self.targets):
            by_class[target].append(row)
        draw = random.Random(seed)
        kept = [draw.sample(rows, min(shots, len(rows))) for rows in by_class.values()]
        return self.take(sorted(row for rows in kept for row in rows))

    def with_classes(self, classes: Sequence[str]) -> "LabelledSet":
        """The images of the given classes, matched by name and numbered in that order."""
        positions = {label_key(name): position for position, name in enumerate(classes)}
        moved = [positions.get(label_key(name), -1) for name in self.classes]
        kept = self.take([row for row, target in enumerate(self.targets) if moved[target] >= 0])
        return replace(kept, targets=[moved[t] for t in kept.targets], classes=tuple(classes))
