"""The last steps that changed a task, each kept as what would reverse it.

Two steps that have no picture in common, and of which neither adds, renames or removes a class
that the other names, can be undone in either order. Any other step is undone only after the later
ones that rest on it, so it finds things as it left them.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace

from diki.data.labels import label_key
from diki.errors import ConflictError, NotFoundError
from diki.serve.teach.catalogue import Catalogue, Entry, Picture

Place = str | None  # a class's name, or None for the inbox

STEPS = 30
HELD_BYTES = 256 * 2**20


@dataclass
class Step:
    text: str
    verb: str = ""  # if there is one, it and the number of pictures go before the text
    moved: list[tuple[str, Place, Place]] = field(default_factory=list)  # id, from, to
    added: list[tuple[str, Place]] = field(default_factory=list)
    deleted: list[tuple[str, Place]] = field(default_factory=list)
    new_classes: list[str] = field(default_factory=list)
    old_classes: dict[str, str] = field(default_factory=dict)  # with their descriptions
    renamed: tuple[str, str] | None = None  # or merged, if there is an old class
    confirmed: list[str] = field(default_factory=list)
    good: tuple[Place, Place] | None = None  # the good class before and after, if that changed
    is_undo: bool = False  # it is the deletion that undid an upload, and so holds up no other undo

    @property
    def pictures(self) -> int:
        return len(self.moved) + len(self.added) + len(self.deleted) + len(self.confirmed)

    @property
    def ids(self) -> set[str]:
        placed = {each for each, _ in (*self.added, *self.deleted)}
        return {*placed, *self.confirmed, *(each for each, _, _ in self.moved)}

    @property
    def changed_classes(self) -> set[str]:
        """The `label_key` of each class that the step was there to add, rename or remove."""
        added = [] if self.verb else self.new_classes
        return {*map(label_key, self.old_classes or self.renamed or added)}

    @property
    def named_classes(self) -> set[str]:
        places = {place for its in (*self.moved, *self.added, *self.deleted) for place in its[1:]}
        places.update(self.new_classes, self.old_classes, self.renamed or (), self.good or ())
        return {label_key(place) for place in places if place}

    def rests_on(self, earlier: "Step") -> bool:
        return not self.is_undo and bool(
            self.ids & earlier.ids
            or self.named_classes & earlier.changed_classes
            or self.changed_classes & earlier.named_classes
            or (self.good and earlier.good)
        )

    def take_in(self, earlier: "Step") -> None:
        """Merge in an earlier step. A picture in both goes from its first place to its last."""
        moves = [*earlier.moved, *self.moved]
        first = {each: at for each, at, _ in reversed(moves)}
        last = {each: to for each, _, to in moves}
        added = {each: last.get(each, to) for each, to in (*earlier.added, *self.added)}
        self.added = list(added.items())
        self.moved = [(each, first[each], to) for each, to in last.items() if each not in added]
        self.new_classes[:0] = earlier.new_classes
        self.text = self.text if self.text == earlier.text else ""

    def __str__(self) -> str:
        count = f"{self.pictures:,} picture" + "s" * (self.pictures != 1)
        return f"{self.verb} {count} {self.text}".strip() if self.verb else self.text


def can_hold(pictures: Iterable[Picture]) -> bool:
    return sum(picture.file_size for picture in pictures) <= HELD_BYTES


class History:
    """The steps that can be undone. Deleted pictures stay in memory only, never on the disk."""

    def __init__(self, catalogue: Catalogue):
        self._catalogue = catalogue
        self._held: dict[int, list[Entry]] = {}
        self._undone: set[int] = set()
        with catalogue.parsing():
            saved = catalogue.table("steps").items()
            self._steps = {number: Step(**json.loads(text)) for number, text in sorted(saved)}
        for number in [number for number, step in self._steps.items() if step.deleted]:
            self.remove(number)

    def steps(self, after: int = 0) -> dict[int, Step]:
        with self._catalogue.lock:
            return {number: step for number, step in self._steps.items() if number > after}

    def record(self, step: Step, joining: int | None = None) -> int:
        """Record a step. A piece of an upload joins the others, unless it rests on a later step."""
        with self._transaction():
            if joining in self._undone:
                raise ConflictError("The upload that these belong to has been undone.")
            earlier, since = self._steps.get(joining or 0), self.steps(after=joining or 0)
            if (
                earlier
                and earlier.verb == step.verb
                and not any(map(step.rests_on, since.values()))
            ):
                step.take_in(earlier)
            else:
                joining = None
            self._put(number := joining or self._catalogue.next_step(), step)
            for old in list(self._steps)[:-STEPS]:
                self.remove(old)
        return number

    def resting_on(self, number: int) -> dict[int, Step]:
        """List the later steps that rest on this one, or on one that does."""
        found = {number: self.get(number)[0]}
        for later, step in self.steps(after=number).items():
            if any(map(step.rests_on, found.values())):
                found[later] = step
        del found[number]
        return found

    def became(self, name: str, after: int = 0) -> str:
        """Follow a class through renames and merges, if the last step to name it was one."""
        for number, step in reversed(self.steps(after).items()):
            if label_key(name) in step.named_classes:
                old, new = step.renamed or (name, name)
                is_gone = label_key(old) == label_key(name) != label_key(new)
                return self.became(new, number) if is_gone else name
        return name

    def undone(self, number: int) -> None:
        """Remove a step that has been reversed."""
        with self._transaction():
            self.remove(number)
            self._catalogue.if_failed(lambda: self._undone.discard(number))
            self._undone.add(number)

    def hand_on(self, name: str, after: int) -> bool:
        """Leave a class that an undone step made to the next step that uses it, if there is one."""
        for number, step in self.steps(after).items():
            if not step.is_undo and label_key(name) in step.named_classes:
                self._put(number, replace(step, new_classes=[*step.new_classes, name]))
                return True
        return False

    def rename_held(self, old: str, new: str, after: int) -> None:
        """Have undone uploads follow their class, when the rename before them is undone too."""
        for number, step in self.steps(after).items():
            places = [(each, new if at == old else at) for each, at in step.deleted]
            if places != step.deleted:
                self._put(number, replace(step, deleted=places))

    def hold(self, number: int, entries: list[Entry]) -> None:
        """Keep deleted pictures for undo. The oldest deletions make room, and become final."""
        with self._transaction():
            self._held[number] = entries
            while not can_hold(entry.picture for its in self._held.values() for entry in its):
                self.remove(min(self._held))

    def get(self, number: int) -> tuple[Step, list[Entry]]:
        if number not in self._steps:
            raise NotFoundError("That step has been undone already, or is too old to undo.")
        return self._steps[number], self._held.get(number, [])

    def remove(self, number: int) -> None:
        with self._transaction():
            self._catalogue.remove("steps", [number])
            self._steps.pop(number, None)
            self._held.pop(number, None)

    def clear(self) -> None:
        for number in self.steps():
            self.remove(number)

    def _put(self, number: int, step: Step) -> None:
        with self._transaction():
            self._catalogue.put("steps", {number: json.dumps(asdict(step))})
            self._steps[number] = step

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Open a catalogue transaction that also rolls back the steps in memory if it fails."""
        with self._catalogue.transaction():
            steps, held = dict(self._steps), dict(self._held)

            def restore() -> None:
                self._steps, self._held = steps, held

            self._catalogue.if_failed(restore)
            yield
