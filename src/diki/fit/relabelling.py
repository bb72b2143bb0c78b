"""What becomes of a task's classes in an update: which are dropped, renamed, merged or new."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from diki.data.labels import distinct_labels, label_key, tidy_label
from diki.errors import DikiError, UsageError, listed


class MergedClass(NamedTuple):
    """One class after an update."""

    name: str
    sources: list[str]  # the `label_key` of each class whose images it gets


class Relabelling:
    """Names are those from before the update, and all renames happen at once, so two can swap."""

    def __init__(self, rename: Mapping[str, str], drop: str | Iterable[str] | None):
        drop = [] if drop is None else [drop] if isinstance(drop, str) else list(drop)
        distinct_labels([*rename, *rename.values(), *drop])  # refuses what is no label
        self._asked = [*rename, *drop]
        self._dropped = {label_key(name) for name in drop}
        self._renamed: dict[str, str] = {}
        for old, new in rename.items():
            if label_key(old) in self._dropped:
                raise UsageError(f"The class {old!r} is both renamed and dropped. Choose one.")
            if self._renamed.setdefault(label_key(old), tidy_label(new)) != tidy_label(new):
                raise UsageError(f"The class {old!r} is given two new names. Choose one.")

    def __bool__(self) -> bool:
        return bool(self._asked)

    def check(self, classes: Sequence[str]) -> None:
        known = {label_key(name) for name in classes}
        if unknown := [name for name in self._asked if label_key(name) not in known]:
            raise DikiError(
                f"The task has no class {listed(unknown)}, so nothing was changed. "
                f"Its classes are {listed(classes)}."
            )

    def drops(self, name: str) -> bool:
        return label_key(name) in self._dropped

    def renames(self, name: str) -> bool:
        return label_key(name) in self._renamed

    def merged(self, classes: Sequence[str]) -> list[MergedClass]:
        """What `classes` become, in order of name. One that is merged into keeps its name."""
        names: dict[str, str] = {}
        sources = defaultdict(list)
        for old in sorted(classes, key=self.renames):
            new = self._renamed.get(label_key(old), old)
            names.setdefault(label_key(new), new)
            sources[label_key(new)].append(label_key(old))
        distinct_labels(names.values())  # refuses too many
        return [MergedClass(names[key], sources[key]) for key in sorted(names)]
