"""A labelled set: images with their class names, wherever they came from."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from diki.data.images import ImageSource
from diki.data.labels import distinct_labels, label_key, prompt, tidy_label
from diki.errors import DikiError, UsageError


class LazyImages(Sequence[ImageSource]):
    """Images that are fetched one at a time, when they are asked for."""

    def __init__(self, fetch: Callable[[Any], ImageSource], rows: Sequence[Any]):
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
    labels: Sequence[tuple[int, ...]]  # each image's positions in `classes`
    classes: tuple[str, ...]  # a class may have no images
    descriptions: Mapping[str, str] = field(default_factory=dict)  # by `label_key`
    groups: Sequence[str] = ()  # the patient, part or video of each image, if the user gave any
    multi_label: bool = False  # or else each image has exactly one label
    folder: str | None = None  # the absolute path of its folder or zip; empty if it has none

    @classmethod
    def of(
        cls,
        source: str,
        images: Sequence[ImageSource],
        labels: Sequence[Sequence[str]],
        *,
        empty: Iterable[str] = (),
        groups: Sequence[str] = (),
        multi_label: bool = False,
    ) -> "LabelledSet":
        """Make a set from label names. Matching labels are one class, and classes sort by name."""
        spellings = {label: tidy_label(label) for its in labels for label in its}
        try:
            names = distinct_labels([*spellings.values(), *empty])
        except UsageError as error:
            raise DikiError(f"{source}: {error}") from error
        classes = tuple(sorted(names, key=label_key))
        positions = {label_key(name): position for position, name in enumerate(classes)}
        numbers = {label: positions[label_key(label)] for label in spellings}
        numbered = [tuple(sorted({numbers[label] for label in its})) for its in labels]
        return cls(source, images, numbered, classes, groups=groups, multi_label=multi_label)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def targets(self) -> list[int]:
        """Each image's one class."""
        return [target for (target,) in self.labels]

    def group(self, row: int) -> str:
        return self.groups[row] if self.groups else ""

    @property
    def empty_classes(self) -> list[str]:
        present = {label for its in self.labels for label in its}
        return [name for position, name in enumerate(self.classes) if position not in present]

    def prompts(self, template: str) -> list[str]:
        return [prompt(template, self.description(name)) for name in self.classes]

    def description(self, name: str) -> str:
        return self.descriptions.get(label_key(name), name)

    def take(self, rows: Sequence[int]) -> "LabelledSet":
        return replace(
            self,
            images=LazyImages(self.images.__getitem__, rows),
            labels=[self.labels[row] for row in rows],
            groups=[self.group(row) for row in rows],
        )

    def sample(self, shots: int, seed: int) -> "LabelledSet":
        """Draw at most `shots` images for each class. Those drawn for a tag bring other tags."""
        by_class = defaultdict(list)
        for row, labels in enumerate(self.labels):
            for label in labels or (None,):
                by_class[label].append(row)
        draw = random.Random(seed)
        kept = [draw.sample(rows, min(shots, len(rows))) for rows in by_class.values()]
        return self.take(sorted({row for rows in kept for row in rows}))

    def with_classes(self, classes: Sequence[str]) -> "LabelledSet":
        """Keep the images of the given classes, matched by name, and number those in that order."""
        positions = {label_key(name): position for position, name in enumerate(classes)}
        moved = [positions.get(label_key(name), -1) for name in self.classes]
        labels = [tuple(moved[at] for at in its if moved[at] >= 0) for its in self.labels]
        rows = [row for row, its in enumerate(labels) if its or self.multi_label]
        return replace(self, labels=labels, classes=tuple(classes)).take(rows)
